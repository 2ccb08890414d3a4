"""Converting results to JSON records and to flat table rows, one per person."""

from collections.abc import Iterable, Mapping
from typing import Any

from mivolo_jax.errors import UserError
from mivolo_jax.inference.person import PREDICTION_ATTRIBUTES, TOP_CLASS_COUNT
from mivolo_jax.inference.results import Result
from mivolo_jax.spec import Spec

_BOX_COLUMNS = {
    "face_box": ("face_x0", "face_y0", "face_x1", "face_y1"),
    "body_box": ("body_x0", "body_y0", "body_x1", "body_y1"),
}
# The columns that each list-valued attribute of `Person` is split into.
_LIST_COLUMNS = _BOX_COLUMNS | {"age_interval": ("age_low", "age_high")}
_SCORE_COLUMNS = ("face_score", "body_score")
_UNCALIBRATED_ATTRIBUTES = tuple(name for name in PREDICTION_ATTRIBUTES if name != "age_interval")


def rows(results: Result | Iterable[Result]) -> list[dict[str, Any]]:
    """Convert results to the CSV rows of `mivolo predict`, for example for `pandas.DataFrame`.

    Args:
        results: One `Result` from `Estimator.predict`, or any iterable of them.

    Returns:
        One flat dict per person. All have the same keys, with None for a missing value. An image
        without people gives no row.
    """
    if not isinstance(results, Iterable):
        results = [results]
    flat_rows: list[dict[str, Any]] = []
    specs: list[Spec] = []
    has_frame_index = has_video = False
    for result in results:
        if not isinstance(result, Result):
            raise UserError(
                f"results must contain mj.Result objects, not a {type(result).__name__}. Call "
                "mj.rows(estimator.predict(inputs))."
            )
        flat_rows += map(flatten_record, build_records(result))
        has_frame_index |= result.frame is not None
        has_video |= result.time is not None
        if result._spec not in specs:
            specs.append(result._spec)
    has_scores = any("face_score" in row for row in flat_rows)
    columns = []
    for spec in specs:
        columns += list_columns(spec, has_frame_index, has_video, has_scores)
    return [dict.fromkeys(columns) | row for row in flat_rows]


def _list_prediction_attributes(spec: Spec) -> tuple[str, ...]:
    if spec.task == "classes":
        return ()
    return PREDICTION_ATTRIBUTES if spec.calibration else _UNCALIBRATED_ATTRIBUTES


def build_records(result: Result) -> list[dict[str, Any]]:
    """Return one JSON-serializable record per person in `result`."""
    records = []
    attributes = (*_list_prediction_attributes(result._spec), *_BOX_COLUMNS)
    for person in result.people:
        record: dict[str, Any] = {"image": result.source}
        if result.frame is not None:
            record["frame"] = result.frame
        if result.time is not None:
            record |= {"time": round(result.time, 3), "track": person.track}
        has_scores = person.face_score is not None or person.body_score is not None
        score_names = _SCORE_COLUMNS if has_scores else ()
        for name in attributes + score_names:
            record[name] = getattr(person, name)
        record |= person.traits  # the predicted attributes other than age and gender
        records.append(record)
    return records


def list_columns(spec: Spec, has_frame_index: bool, has_video: bool, has_scores: bool) -> list[str]:
    """List the keys that `flatten_record` can produce for a model's results.

    Args:
        spec: The model's spec, which determines the prediction columns.
        has_frame_index: Whether to include "frame", the page index in a multi-page image.
        has_video: Whether to include "frame", "time" and "track".
        has_scores: Whether to include "face_score" and "body_score".

    Returns:
        The column names, in CSV order.
    """
    columns = ["image"]
    if has_video:
        columns += ["frame", "time", "track"]
    elif has_frame_index:
        columns.append("frame")
    if spec.task == "classes":
        for rank in range(1, TOP_CLASS_COUNT + 1):
            columns += [f"label_{rank}", f"probability_{rank}"]
    else:
        for name in _list_prediction_attributes(spec):
            columns += _LIST_COLUMNS.get(name, [name])
        for target in spec.outputs:
            columns.append(target.name)
            if target.classes:
                columns.append(f"{target.name}_probability")
    for box_columns in _BOX_COLUMNS.values():
        columns += box_columns
    if has_scores:
        columns += _SCORE_COLUMNS
    return list(dict.fromkeys(columns))


def flatten_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return `record` with each list (boxes, age interval, "classes") split into columns."""
    row = dict(record)
    for name, columns in _LIST_COLUMNS.items():
        if values := row.pop(name, None):
            row.update(zip(columns, values, strict=False))
    for rank, entry in enumerate(row.pop("classes", ()), 1):
        row |= {f"{key}_{rank}": value for key, value in entry.items()}
    return row
