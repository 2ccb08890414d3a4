"""The PyTorch code that is copied into the directory of an exported age model.

transformers runs these files where JAX and mivolo_jax are not installed. They may import only each
other (as `from .module import name`), the standard library, NumPy, Pillow, PyTorch and
transformers.
"""
