"""Listing and reading inputs, and writing results."""
