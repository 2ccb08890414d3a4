"""Plot a saliency map: the gradient of the predicted age with respect to each pixel.

Usage: python examples/saliency.py OUTPUT.png
"""

import sys
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import mivolo_jax as mj

output_path = sys.argv[1]
model = mj.load("starter")  # the small pretrained face model that ships in the package
input_size = model.spec.preprocessing.size
image = mj.read_image(Path(__file__).with_name("astronaut.jpg"))
face = Image.fromarray(image[40:200, 143:303])  # the face region
pixels = np.asarray(face.resize((input_size, input_size)), np.float32) / 255


def sum_ages(faces):
    """Return the sum of the predicted ages of `faces`, [n, size, size, 3] in [0, 1]."""
    return model.estimate(faces, pixel_range=(0, 1))["age"].sum()


# A single gradient is noisy, so average over randomly perturbed inputs (SmoothGrad).
copy_count, noise_std = 16, 0.05
noisy_faces = pixels + noise_std * jax.random.normal(jax.random.key(0), (copy_count, *pixels.shape))
saliency = np.abs(jax.grad(sum_ages)(noisy_faces)).mean(axis=(0, 3))  # over copies and channels
heatmap = Image.fromarray(np.uint8(255 * saliency / saliency.max())).convert("RGB")

panels = [face.resize((256, 256)), heatmap.resize((256, 256))]
Image.fromarray(np.hstack(panels)).save(output_path)
