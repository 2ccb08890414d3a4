"""`mj.evaluate`, which `mivolo eval` calls: scoring a model and writing the report."""

import dataclasses
import numbers
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.readers.user_records import as_dataset
from mivolo_jax.data.records import Dataset
from mivolo_jax.decode import get_class_names
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation import run
from mivolo_jax.evaluation.detection import add_detected_boxes, resolve_detector
from mivolo_jax.evaluation.groups import GroupColumn, Grouping, parse_grouping
from mivolo_jax.evaluation.provenance import build_provenance, describe_model
from mivolo_jax.evaluation.report.writer import OUTPUT_FILE_NAMES, write_report
from mivolo_jax.evaluation.samples import Samples
from mivolo_jax.evaluation.summary import summarize_views
from mivolo_jax.evaluation.thresholds import parse_age_threshold
from mivolo_jax.files import PathLike, check_outputs_differ_from_inputs
from mivolo_jax.inference.detectors.base import Detector
from mivolo_jax.inference.model import Model, load


def evaluate(
    model: Any,
    data: PathLike | Sequence[Any],
    output_directory: PathLike | None = None,
    *,
    dataset: str = "csv",
    annotations: PathLike | None = None,
    split: str = "",
    views: str | Sequence[str] = (),
    group_by: str | Sequence[str] = (),
    cs: int | Sequence[int] = (),
    threshold: int | None = None,
    challenge: float | None = None,
    detector: Detector | PathLike | None = None,
    confidence: float | None = None,
    batch_size: int | None = None,
    trim: bool | None = None,
    spectrum: str | None = None,
    allow_missing: bool = False,
    male: int | None = None,
    female: int | None = None,
    pictures: bool = False,
    dtype: Any = None,
    implementation: str = "auto",
    weights: str | None = None,
) -> dict[str, Any]:
    """Score a model on labelled data, as `mivolo eval` does.

    Args:
        model: A `Model`, or any source that `mj.load` takes, such as "starter", the small
            pretrained face model that ships in the package.
        data: The image directory, or a sequence of records in the format that `mj.train` takes.
        output_directory: The directory for metrics.json, predictions.csv, skipped.csv, report.html
            and samples.npz. If None, nothing is written.
        dataset: The layout of the directory, such as "csv", "utkface" or "prepared".
        annotations: The annotation file or its directory, if it is not in `data`.
        split: The split name, such as "test" or "all".
        views: The sets of model inputs to score separately, such as ["face", "body", "both"]. By
            default, every view that the model and the data support.
        group_by: The groupings by which the metrics are also reported: a column ("race"), crossed
            columns ("race,gender"), bin edges ("age:13,18,25") or a bin width ("age/10").
        cs: Error thresholds k in years, each of which adds a cumulative score: the percentage of
            ages that are within k years of their label. The score for k = 5 is always reported.
        threshold: A true age in years, such as 18. Adds `age_false_positive_rate`, the percentage
            of younger people whose predicted age is at least `challenge`, and
            `age_false_negative_rate`, the percentage of people aged `threshold` or more whose
            predicted age is below `challenge`.
        challenge: The minimum predicted age, in years, at which a person passes the age check. By
            default, `threshold`.
        detector: For uncropped images: a name or a path that `mj.load_detector` takes, or any
            callable from an RGB image to `Detections`. The face nearest the centre is scored.
        confidence: The minimum detection score, if `detector` is a name or a path.
        batch_size: The number of records loaded at a time. By default, `model.batch_size`.
        trim: Whether to remove erased borders from body crops. By default, as in training.
        spectrum: "visible" or "thermal": the images' spectrum, or which image of a pair to use.
        allow_missing: Whether to skip missing and unreadable images instead of raising an error.
        male: The code for male, if gender labels are integers.
        female: The code for female. By default, whichever of 0 and 1 is not `male`.
        pictures: Whether report.html has thumbnails of the samples with the largest errors.
        dtype: The compute dtype, as in `mj.load`. Omit it if `model` is a `Model`.
        implementation: "auto", "xla" or "triton", as in `mj.load`. Omit it if `model` is a `Model`.
        weights: "averaged" or "raw", as in `mj.load`. Omit it if `model` is a `Model`.

    Returns:
        The contents of metrics.json: a dict for each view name, with the sample `count`, each
        metric, `intervals`, `groups`, `inputs`, `skipped`, `model`, `data`, `options` and
        `version`.

    Raises:
        UserError: If an argument or the data is invalid, or no sample can be scored.
    """
    age_threshold = parse_age_threshold(threshold, challenge)
    view_names = _to_unique_list(views)
    cs_thresholds = [_check_positive_integer(years, "cs") for years in _to_unique_list(cs)]
    if batch_size is not None:
        batch_size = _check_positive_integer(batch_size, "batch_size")
    if output_directory is not None and os.path.isfile(output_directory):
        raise UserError(f"The output path {output_directory} is a file. Pass a directory.")

    model, model_description = _load_model(
        model, dtype=dtype, implementation=implementation, weights=weights
    )
    spec = model.spec
    labelled_data = _read_data(
        data,
        dataset,
        annotations,
        split,
        allow_missing=allow_missing,
        traits=[target.name for target in spec.outputs],
        gender_codes=GenderCodes(male, female),
    )
    if output_directory is not None:
        output_paths = [Path(output_directory, name) for name in OUTPUT_FILE_NAMES]
        check_outputs_differ_from_inputs(output_paths, labelled_data.sources)
    run.check_arguments(model, labelled_data, view_names, spectrum)  # fail before detection runs
    groupings = [parse_grouping(text, labelled_data.records) for text in _to_unique_list(group_by)]
    if age_threshold:
        age_threshold.check_model_and_dataset(spec, labelled_data)
    loaded_detector, detector_options = resolve_detector(detector, confidence, model.dtype)
    if loaded_detector is not None:
        labelled_data = add_detected_boxes(labelled_data, loaded_detector, allow_missing)

    evaluation = run.evaluate(
        model,
        labelled_data,
        view_names,
        batch_size=batch_size,
        cs_thresholds=sorted({5, *cs_thresholds}),
        trim=trim,
        spectrum=spectrum,
        allow_missing=allow_missing,
    )
    reported_groupings = groupings
    if labelled_data.name == "adience":  # the benchmark is reported by fold
        reported_groupings = [Grouping((GroupColumn("fold"),)), *groupings]
    samples_by_view = {}
    for view, result in evaluation.views.items():
        samples = Samples.from_view_result(view, result, get_class_names(spec), reported_groupings)
        if age_threshold:
            samples.scores |= age_threshold.compute_scores(
                samples.records, samples.predicted_values["age"]
            )
        samples_by_view[view] = samples

    options = {
        "dtype": np.dtype(model.dtype).name,
        "weights": weights,
        "rules": spec.rules,  # the name of the cropping rules
        "trim": spec.trim if trim is None else bool(trim),
        "views": view_names,
        "group_by": _to_unique_list(group_by),
        "cs": cs_thresholds,
        "batch_size": batch_size,
        "spectrum": spectrum,
        "allow_missing": bool(allow_missing),
        "male": male,
        "female": female,
        **detector_options,
        **(dataclasses.asdict(age_threshold) if age_threshold else {}),
    }
    data_path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    provenance = build_provenance(model_description, evaluation, data_path, options)
    # Each view repeats the provenance, because every top-level key of metrics.json must be a view.
    summary = {
        view: {**metrics, **provenance}
        for view, metrics in summarize_views(evaluation, samples_by_view, age_threshold).items()
    }
    if output_directory is not None:
        write_report(
            Path(output_directory),
            evaluation,
            samples_by_view,
            summary,
            provenance,
            groupings,
            include_thumbnails=pictures,
        )
    return summary


def _load_model(source: Any, **options: Any) -> tuple[Model, dict[str, Any]]:
    """Return a model and its description. Unless `source` is a `Model`, load it with `options`."""
    if not isinstance(source, Model):
        model = load(source, **options)
        return model, describe_model(model, source)
    for name, value in options.items():
        if value not in (None, "auto"):
            raise UserError(f"{name} does not apply to a loaded Model. Pass it to mj.load.")
    return source, describe_model(source, source)


def _read_data(
    data: Any, layout: str, annotations: PathLike | None, split: str, **options: Any
) -> Dataset:
    if isinstance(data, str | os.PathLike):
        return read_dataset(layout, data, annotations, split, **options)
    if layout != "csv" or annotations or split:
        raise UserError(
            "dataset, annotations and split apply only if data is a path, but it is a "
            f"{type(data).__name__}. Omit them."
        )
    return as_dataset(data, options["gender_codes"], "data")


def _to_unique_list(value: Any) -> list[Any]:
    """Return the distinct items of `value`, where a string or a number is one item."""
    if value is None:
        return []
    is_single_item = isinstance(value, str) or not isinstance(value, Iterable)
    return [value] if is_single_item else list(dict.fromkeys(value))


def _check_positive_integer(value: Any, argument_name: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) <= 0:
        raise UserError(f"{argument_name} must be a positive integer, not {value!r}.")
    return int(value)
