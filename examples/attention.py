"""Plot MiVOLO's attention over the face and the body.

Usage: python examples/attention.py OUTPUT.png [MODEL]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import mivolo_jax as mj
from mivolo_jax.data.views import Views

output_path = sys.argv[1]
model = mj.load(sys.argv[2]) if len(sys.argv) > 2 else mj.load()
if "body" not in model.spec.views:
    sys.exit(f"MODEL has views {model.spec.views}. Pass a model with face and body views.")

image = mj.read_image(Path(__file__).with_name("astronaut.jpg"))
face_box = (178, 62, 268, 175)
body_box = (20, 14, 366, 511)
# Crop the face and the body as for detected boxes, and resize them to the model's input size.
views = Views.of(model.spec, rules="detections")
crops = views.fit(views.cut(image, thermal=None, person_boxes=(face_box, body_box), others=()))
# `names=[]` selects no layer outputs, so the result has only the attention maps.
attention_maps = model.activations(
    crops["face"][None], crops["body"][None], names=[], attention=True
)

# The class token's attention to each patch token, averaged over the two class blocks and their
# heads. Each map is [batch, heads, tokens], and token 0 is the class token itself.
class_attention = [
    attention_maps[f"trunk/class_block_{index}/attention/map"][0, :, 1:] for index in range(2)
]
grid_size = model.spec.preprocessing.size // 16  # a patch token covers 16 x 16 pixels
patch_weights = np.mean(class_attention, axis=(0, 1)).reshape(grid_size, grid_size)
# The face-body fusion works on a finer grid, with 2 x 2 positions per patch token.
token_weights = patch_weights.repeat(2, axis=0).repeat(2, axis=1)

figure = Figure(figsize=(8, 4.3), layout="constrained")
# In the fusion's cross-attention, the queries of each view (face or body) attend to the keys of
# the other view.
view_pairs = [("face", "body"), ("body", "face")]
for axes, (key_view, query_view) in zip(figure.subplots(1, 2), view_pairs, strict=True):
    # Sum the attention to each key position (Y, X) over the weighted query positions (H, W).
    heatmap = np.einsum("HW,HWYX->YX", token_weights, attention_maps[f"fusion/{query_view}_map"][0])
    extent = axes.imshow(crops[key_view]).get_extent()
    axes.imshow(heatmap, cmap="inferno", alpha=0.5, interpolation="bilinear", extent=extent)
    axes.set_title(key_view)
    axes.set_axis_off()
figure.savefig(output_path)
