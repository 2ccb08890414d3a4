"""Face and body detectors."""
