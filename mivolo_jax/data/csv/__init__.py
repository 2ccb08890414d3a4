"""Delimited annotation files: parsing, the `csv` layout and box columns."""
