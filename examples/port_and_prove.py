"""Convert a PyTorch checkpoint to JAX, if both frameworks give the same outputs and gradients.

Usage: python examples/port_and_prove.py SOURCE OUTPUT_DIRECTORY

SOURCE is a checkpoint's path or Hugging Face Hub id. This script needs the `torch` extra.
"""

import sys

import mivolo_jax as mj

source, output_directory = sys.argv[1:]
comparison = mj.compare(source, gradients=True)
print(comparison)
if not comparison.passed:
    sys.exit(1)
mj.load(source).save(output_directory)
