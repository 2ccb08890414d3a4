"""Selecting frames, and tracking people across them."""
