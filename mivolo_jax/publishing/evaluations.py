"""Reading evaluations for a model card, and verifying that they match the exported weights.

A *view* is the set of model inputs that an evaluation scored, such as "face", "body" or "both".
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from etils import epath

from mivolo_jax import integrity
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike, read_json

# An evaluation's output directory, the path of its metrics.json, or that file's parsed contents.
EvaluationSource = PathLike | Mapping[str, Any]

_METRICS_FILE_NAME = "metrics.json"
_AGE_INTERVAL_METRIC_NAMES = ("age_coverage", "age_interval_width")


@dataclass(frozen=True)
class MetricRow:
    """The metrics of one view, or of one group within it.

    Attributes:
        label: The name of the view or group.
        sample_count: The number of samples.
        values: The metrics by name.
        intervals: The 95% confidence interval (low, high) of each metric.
    """

    label: str
    sample_count: int
    values: dict[str, float]
    intervals: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class EvaluationSummary:
    """The part of a metrics.json that a model card reports.

    Attributes:
        layout: The data set's directory format, such as "utkface" or "csv".
        split: The split's name, or "".
        options: The options of `mivolo eval`, including any paths.
        view_rows: One row per view.
        input_counts: By view, the number of samples of each input type, such as "whole images".
        group_rows: One row per group, keyed by (view, `--group-by` expression).
    """

    layout: str
    split: str
    options: dict[str, Any]
    view_rows: list[MetricRow]
    input_counts: dict[str, dict[str, int]]
    group_rows: dict[tuple[str, str], list[MetricRow]]


def read_evaluation(source: EvaluationSource, weights: Weights) -> EvaluationSummary:
    """Read an evaluation of `weights`.

    Args:
        source: An output directory of `mivolo eval`, its metrics.json, or that file's contents.
        weights: The model that must have been evaluated.

    Raises:
        UserError: If `source` is not an evaluation, or its model has a different checksum or input
            size than `weights`.
    """
    if isinstance(source, Mapping):
        source_name, contents = "An evaluation passed as a dict", source
    else:
        source_name, path = str(source), resolve_path(source)
        if path.is_dir():
            path /= _METRICS_FILE_NAME
        if not path.exists():
            raise UserError(f"{path} does not exist. Pass an output directory of `mivolo eval`.")
        contents = read_json(path)
    try:
        evaluated_models = {
            (view["model"]["checksum"], view["model"]["image_size"]) for view in contents.values()
        }
        summary = _parse_summary(contents, is_calibrated=bool(weights.spec.calibration))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{source_name} has a missing or invalid entry ({error}): it is not an evaluation, or "
            "is from release 0.1.0, which did not record the model. Run `mivolo eval` again."
        ) from error
    checksum = f"{integrity.compute_checksum(weights.variables):08x}"
    size = weights.spec.preprocessing.size
    if mismatched_models := evaluated_models - {(checksum, size)}:
        other_checksum, other_size = mismatched_models.pop()
        raise UserError(
            f"{source_name} was computed with the weights checksum {other_checksum} at "
            f"{other_size} pixels, but the exported model has the checksum {checksum} at {size} "
            "pixels. Evaluate the exported model."
        )
    return summary


def find_evaluations(run_directory: epath.Path, weights: Weights) -> list[EvaluationSummary]:
    """Return the evaluations of `weights` in `run_directory`, or up to two levels below it."""
    summaries = []
    for pattern in ("", "*/", "*/*/"):
        for path in sorted(run_directory.glob(pattern + _METRICS_FILE_NAME)):
            # Skip the evaluations of other weights, and files that are not evaluations.
            with contextlib.suppress(UserError):
                summaries.append(read_evaluation(path, weights))
    return summaries


def _parse_summary(contents: Mapping[str, Any], is_calibrated: bool) -> EvaluationSummary:
    def parse_row(label: str, entry: Mapping[str, Any]) -> MetricRow:
        intervals = {
            name: (float(bounds[0]), float(bounds[1]))
            for name, bounds in entry["intervals"].items()
            # A calibrated copy of a model has the same checksum, so its evaluation is accepted for
            # the uncalibrated model, but its age interval metrics do not apply.
            if is_calibrated or name not in _AGE_INTERVAL_METRIC_NAMES
        }
        values = {name: float(entry[name]) for name in intervals}
        return MetricRow(label, int(entry["count"]), values, intervals)

    first_entry, *_ = contents.values()
    return EvaluationSummary(
        layout=str(first_entry["data"]["layout"]),
        split=str(first_entry["data"]["split"]),
        options=dict(first_entry["options"]),
        view_rows=[parse_row(view, entry) for view, entry in contents.items()],
        input_counts={
            view: {name: int(count) for name, count in entry["inputs"].items()}
            for view, entry in contents.items()
            if "inputs" in entry  # release 0.2.0 did not record input types
        },
        group_rows={
            (view, grouping_name): [
                parse_row(group_name, group) for group_name, group in groups.items()
            ]
            for view, entry in contents.items()
            for grouping_name, groups in entry["groups"].items()
        },
    )
