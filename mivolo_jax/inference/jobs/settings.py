"""The settings that determine the results of a job.

A job is all runs of `mivolo predict` that share one --output-directory. Their settings must match.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mivolo_jax import integrity
from mivolo_jax.files import PathLike
from mivolo_jax.inference.detectors.base import Detector, ScoredDetector
from mivolo_jax.inference.model import Model


class JobSettings(NamedTuple):
    """The settings that a resumed run or another shard must match.

    Attributes:
        values: JSON values by option name. A file, such as the model, is represented by its
            checksum, so that moving it does not change the settings.
        file_names: The name of each such file, by option name, for error messages.
    """

    values: dict[str, Any]
    file_names: dict[str, str]

    def list_differences(self, stored_settings: "JobSettings") -> list[str]:
        """Describe each value that differs between `stored_settings` and these settings."""
        return [
            f"{name} was {stored_settings._format_value(name)}, "
            f"and is now {self._format_value(name)}"
            for name in stored_settings.values | self.values
            if stored_settings.values.get(name) != self.values.get(name)
        ]

    def _format_value(self, name: str) -> str:
        value = self.values.get(name)
        if value is None:
            return "unset"
        if isinstance(value, bool):
            return "on" if value else "off"
        if name in self.file_names:
            return f"{self.file_names[name]} (checksum {value})"
        return str(value)


def collect_job_settings(
    model: Model,
    model_name: str,
    detector: Detector | None,
    box_file: PathLike | None,
    options: Mapping[str, Any],
) -> JobSettings:
    """Return the settings of a job.

    Args:
        model: The model. Its `spec`, weights and `dtype` are compared, but not its
            `implementation`.
        model_name: The value of --model.
        detector: The detector, or None.
        box_file: The value of --boxes, or None.
        options: The other settings, as JSON values by option name.
    """
    weights_checksum = integrity.compute_checksum(model.variables)
    model_checksum = integrity.compute_json_checksum([model.spec.to_json(), weights_checksum])
    values: dict[str, Any] = {
        "--model": f"{model_checksum:08x}",
        "--dtype": np.dtype(model.dtype).name,
    }
    file_names = {"--model": model_name}
    path_by_option = {"--boxes": box_file} if box_file else {}
    if isinstance(detector, ScoredDetector):
        path_by_option["--detector"] = detector.path
        values["--confidence"] = detector.confidence
    for name, path in path_by_option.items():
        values[name] = _compute_file_checksum(path)
        file_names[name] = os.path.basename(path)
    # The JSON round trip makes the values compare equal to those that are read from disk.
    return JobSettings(json.loads(json.dumps(values | dict(options))), file_names)


def _compute_file_checksum(path: PathLike) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]
