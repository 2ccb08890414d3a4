"""Running a `Model` over a data set, with every record evaluated once per view.

A *view* is the set of model inputs that an evaluation uses, such as "face", "body" or "both".
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from mivolo_jax.data import examples, spectra
from mivolo_jax.data.loading import sampler
from mivolo_jax.data.loading.loader import Batch, Loader
from mivolo_jax.data.records import Dataset, count_skip_reasons
from mivolo_jax.data.views import Views
from mivolo_jax.errors import UserError
from mivolo_jax.evaluation.scoring import Evaluation, Scorer
from mivolo_jax.inference.model import Model
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.runtime import get_devices, get_inference_worker_count

# Up to this many records, loading in this process is faster than starting worker processes.
_MAX_RECORDS_WITHOUT_WORKERS = 1000


def evaluate(
    model: Model,
    dataset: Dataset,
    views: Sequence[str] = (),
    *,
    batch_size: int | None = None,
    cs_thresholds: Sequence[int] = (5,),
    trim: bool | None = None,
    spectrum: str | None = None,
    allow_missing: bool = False,
) -> Evaluation:
    """Evaluate a model on a data set.

    Args:
        model: A model with a prediction head.
        dataset: The labelled records.
        views: The views to evaluate, such as "face", "body" and "both". By default, every view for
            which the data set has the inputs.
        batch_size: The number of records loaded at a time. Defaults to `model.batch_size`.
        cs_thresholds: The error thresholds of the cumulative scores, in years. 5 gives `age_cs5`.
        trim: Whether to trim erased borders from body crops. Defaults to `model.spec.trim`.
        spectrum: "visible" or "thermal": the images' spectrum, or which image of a pair to use.
        allow_missing: Whether to skip unreadable images instead of raising an error.

    Returns:
        The per-sample predictions and scores of each view.

    Raises:
        UserError: If a view is unsupported, an image is unreadable, or no sample can be scored.
    """
    spec = model.spec
    check_arguments(model, dataset, views, spectrum)
    dataset = spectra.select_spectrum(dataset, spec, spectrum)
    model_inputs = Views.of(spec, spectrum, trim=trim)
    selected_views = _select_views(model_inputs, dataset, views)
    if not selected_views:
        raise UserError(
            f"None of the model's inputs ({', '.join(spec.views)}) is present in "
            f"{_describe_dataset(dataset)}."
        )

    throughput_meter = ThroughputMeter(expected_image_count=len(dataset))

    def compute_logits(crops: list[np.ndarray]) -> np.ndarray:
        with throughput_meter.device_timer.measure_job():
            return np.asarray(model(*crops).logits)

    transform = examples.LabelledTransform(
        spec, class_indices=examples.get_class_indices(spec, dataset), views=model_inputs
    )
    batch_plan = sampler.plan_sequential_batches(
        range(len(dataset)), batch_size or model.batch_size
    )
    worker_count = _choose_worker_count(dataset, model)
    with (
        throughput_meter,
        contextlib.closing(
            Loader(transform, worker_count, busy_timer=throughput_meter.input_timer)
        ) as loader,
        loader.prefetch_batches(dataset, batch_plan) as batches,
    ):
        monitored_batches = _monitor_batches(batches, throughput_meter, allow_missing)
        scorer = Scorer(spec, dataset, cs_thresholds)
        evaluation = scorer(monitored_batches, compute_logits, selected_views, concurrent=True)
        _check_has_scores(evaluation)
    return evaluation


def check_arguments(
    model: Model, dataset: Dataset, views: Sequence[str], spectrum: str | None
) -> None:
    """Run the checks of `evaluate` that need neither the images nor their boxes."""
    if model.spec.task == "embedding":
        raise UserError(
            "The model outputs only embeddings, so it has no head to evaluate. Train a head with "
            "`mivolo heads`."
        )
    if not len(dataset):
        raise UserError(f"There are no images to evaluate in {_describe_dataset(dataset)}.")
    _select_views(Views.of(model.spec, spectrum), dataset, views)


def _select_views(
    model_inputs: Views, dataset: Dataset, requested_views: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Map each view to evaluate to the names of the model inputs that it uses."""
    supported_views: dict[str, tuple[str, ...]] = {name: (name,) for name in model_inputs.names}
    if len(model_inputs.names) > 1:
        combined_view = "both" if "body" in model_inputs.names else "fused"
        supported_views[combined_view] = model_inputs.names
    for view in requested_views:
        if view not in supported_views:
            raise UserError(
                f"views contains {view!r}, which this model does not support. Choose from: "
                f"{', '.join(supported_views)}."
            )
    if requested_views:
        return {view: supported_views[view] for view in requested_views}
    if len(supported_views) == 1:
        return supported_views
    present_inputs = _find_present_inputs(dataset, model_inputs.main_view)
    return {
        view: input_names
        for view, input_names in supported_views.items()
        if present_inputs.issuperset(input_names)
    }


def _find_present_inputs(dataset: Dataset, main_input: str) -> set[str]:
    """Return the names of the model inputs that at least one record provides."""
    # For a data set that is not in memory, check only the first record, to avoid reading them all.
    records = dataset.records if dataset.has_record_list else [dataset.records[0]]
    present_inputs = set()
    for record in records:
        if record.image and (record.face or not record.body):  # with no box, the image is the face
            present_inputs.add(main_input)
        if record.body:
            present_inputs.add("body")
        if record.thermal:
            present_inputs.add("thermal")
    return present_inputs


def _choose_worker_count(dataset: Dataset, model: Model) -> int:
    if len(dataset) <= _MAX_RECORDS_WITHOUT_WORKERS:
        return 0
    return get_inference_worker_count(len(get_devices(model.dtype)))


def _monitor_batches(
    batches: Iterator[Batch], throughput_meter: ThroughputMeter, allow_missing: bool
) -> Iterator[Batch]:
    """Yield `batches`, and add their sizes to `throughput_meter`.

    Raises:
        UserError: If an image is unreadable and `allow_missing` is False.
    """
    for batch in batches:
        if batch.read_errors and not allow_missing:
            error_message = next(iter(batch.read_errors.values()))
            raise UserError(
                f"{error_message} To skip unreadable images, pass --allow-missing (in Python, "
                "allow_missing=True)."
            )
        yield batch
        throughput_meter.add_images(len(batch.indices))


def _check_has_scores(evaluation: Evaluation) -> None:
    results = evaluation.views.values()
    source_name = _describe_dataset(evaluation.dataset)
    if not any(result.records for result in results):
        reasons = count_skip_reasons([row for result in results for row in result.skipped])
        raise UserError(
            f"No sample of {source_name} can be used ({', '.join(reasons)}). Check that its boxes "
            "are in the pixel coordinates of these images."
        )
    if all(np.isnan(scores).all() for result in results for scores in result.scores.values()):
        output_names = ", ".join(target.name for target in evaluation.spec.outputs)
        raise UserError(
            f"No usable sample of {source_name} has a label for any of the model's outputs "
            f"({output_names})."
        )


def _describe_dataset(dataset: Dataset) -> str:
    return ", ".join(dataset.sources) or "the data set"
