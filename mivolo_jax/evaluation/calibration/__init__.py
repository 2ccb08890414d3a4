"""Split-conformal age intervals: fitting them, and the `mivolo calibrate` workflow."""
