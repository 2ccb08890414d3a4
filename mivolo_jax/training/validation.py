"""Computing validation metrics during a run, and summarizing them at its end."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from ml_collections import ConfigDict

from mivolo_jax.checkpoint.runs import BestCheckpoint
from mivolo_jax.convert.modules import Variables
from mivolo_jax.data.records import Dataset
from mivolo_jax.evaluation.scoring import Scorer
from mivolo_jax.inference.batching import pad_rows
from mivolo_jax.integrity import compute_json_checksum
from mivolo_jax.metrics import compute_means, sum_scores
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.spec import Spec
from mivolo_jax.training.config import get_target_columns
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.distributed.interrupts import StopRequest
from mivolo_jax.training.distributed.sharding import MeshParallel
from mivolo_jax.training.inputs.input_pipeline import InputPipeline
from mivolo_jax.training.program import TrainingProgram


@dataclass(frozen=True)
class Validator:
    """Scores variables on the validation set, using all hosts' devices.

    Validation uses the sharded train state directly. `inference.runner.Runner` would need a second,
    full copy of the weights on every device, which FSDP exists to avoid.

    Attributes:
        dataset: The validation set.
        fingerprint: Identifies the content of `dataset`.
        scorer: Computes per-sample scores from logits.
        views: The names of the model's inputs.
        input_pipeline: Loads the batches.
        strategy: Transfers the batches to the devices.
        evaluation_step: The compiled step, from `strategy.compile_evaluation_step`.
    """

    dataset: Dataset
    fingerprint: str
    scorer: Scorer
    views: tuple[str, ...]
    input_pipeline: InputPipeline
    strategy: MeshParallel
    evaluation_step: Callable

    def compute_metrics(self, variables: Variables, stop_request: StopRequest) -> dict[str, float]:
        """Return the metrics of `variables` on the whole validation set, by name.

        All hosts must call this.

        Raises:
            CoordinatedStop: If `stop_request` is set on any host.
        """
        rows_per_host = self.input_pipeline.validation_rows_per_host

        def compute_logits(inputs: list[np.ndarray]) -> np.ndarray:
            padded_inputs = [pad_rows(crops, [rows_per_host]) for crops in inputs]
            batch = dict(zip(self.views, padded_inputs, strict=True))
            padded_logits = self.evaluation_step(variables, self.strategy.shard_batch(batch))
            return padded_logits[: len(inputs[0])]

        batches = self.input_pipeline.iterate_sequential_batches(
            self.dataset, range(len(self.dataset)), rows_per_host, stop_request
        )
        # The scorer can evaluate several named subsets of the views. Validation uses all views.
        result = self.scorer(batches, compute_logits, {"all": self.views}).views["all"]
        local_sums = {name: total.tolist() for name, total in sum_scores(result.scores).items()}
        messages = collectives.all_gather_strings(json.dumps(local_sums))
        sums_by_host = [json.loads(message) for message in messages]
        return compute_means(
            {name: np.sum([sums[name] for sums in sums_by_host], 0) for name in local_sums}
        )


def make_validator(
    config: ConfigDict,
    program: TrainingProgram,
    dataset: Dataset | None,
    input_pipeline: InputPipeline,
    implementations: KernelChoices,
) -> Validator | None:
    """Return a run's validator, or None if it has no validation set.

    Args:
        config: The run's config.
        program: Provides the evaluation step and the scorer.
        dataset: The validation set, or None.
        input_pipeline: Loads the batches.
        implementations: The implementation of each fused operation.
    """
    if dataset is None or program.task.scorer is None:
        return None
    return Validator(
        dataset=dataset,
        fingerprint=_compute_validation_fingerprint(config, dataset),
        scorer=program.task.scorer,
        views=program.spec.views,
        input_pipeline=input_pipeline,
        strategy=program.strategy,
        evaluation_step=program.strategy.compile_evaluation_step(
            program.step_functions.evaluation_step,
            implementations.filter_by_mode(is_training=False),
        ),
    )


def _compute_validation_fingerprint(config: ConfigDict, dataset: Dataset) -> str:
    """Return the data set's fingerprint, extended with the content of any in-memory images."""
    fingerprint = dataset.compute_fingerprint(get_target_columns(config))
    if not dataset.image_digests:
        return fingerprint
    digests = [dataset.image_digests.get(record.image) for record in dataset.records]
    return f"{fingerprint}, {compute_json_checksum(digests):08x}"


def compute_selection_score(spec: Spec, metrics: Mapping[str, float]) -> float | None:
    """Return the score that selects the best checkpoint, where higher is better.

    The score is the negative MAE or the accuracy of the first output that has an entry in
    `metrics`, trying age first and then `spec.outputs` in order. It is None if no output has one.
    """
    for name in ["age", *(target.name for target in spec.outputs)]:
        if f"{name}_mae" in metrics:
            return -metrics[f"{name}_mae"]
        accuracy_key = "top1" if name == "class" else f"{name}_accuracy"
        if accuracy_key in metrics:
            return metrics[accuracy_key]
    return None


def format_validation_summary(best: BestCheckpoint) -> str:
    """Return a run's last log line: the metrics at step 0, at `best.step` and at the last step."""
    last_step = best.last_validated_step
    clauses = []
    if best.initial_metrics:
        clauses.append(f"start: {_format_metrics(best.initial_metrics)}")
    if 0 < best.step < last_step:
        clauses.append(f"best, step {best.step}: {_format_metrics(best.metrics)}")
    last_label = "end and best" if best.step == last_step else "end"
    clauses.append(f"{last_label}, step {last_step}: {_format_metrics(best.last_metrics)}")
    summary = f"Validation at the {'; '.join(clauses)}."
    if best.step == 0:
        summary += " No checkpoint improved on step 0, so the initial weights are the best."
    return summary


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in metrics.items())
