"""Images, video, boxes and crops, in NumPy, Pillow and OpenCV. This package never imports JAX."""
