"""Exporting a model for distribution: `mj.export`, and the model card."""
