"""Models, estimators, detectors and video."""
