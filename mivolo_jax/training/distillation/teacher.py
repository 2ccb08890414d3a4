"""The teacher's targets for each training record: computed once, and cached in the run directory.

Running the teacher at every step would cost one forward pass per sample and epoch, which for a
large teacher is many times the cost of the student's whole train step.
"""

import contextlib
import math

import jax
import numpy as np
from ml_collections import ConfigDict

from mivolo_jax import integrity
from mivolo_jax.checkpoint import Weights
from mivolo_jax.checkpoint.paths import resolve_path
from mivolo_jax.convert.loading import read_weights
from mivolo_jax.data.examples import Example, InputTransform
from mivolo_jax.data.loading.loader import Batch
from mivolo_jax.data.records import Dataset
from mivolo_jax.data.views import Views
from mivolo_jax.decode import decode_logits
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.spec import Spec
from mivolo_jax.training.distillation.losses import EMBEDDING_KEY, get_teacher_key
from mivolo_jax.training.distillation.output_matching import convert_to_targets, match_outputs
from mivolo_jax.training.distillation.projection import Projection
from mivolo_jax.training.distillation.teacher_cache import CACHE_FILE, TeacherTargets
from mivolo_jax.training.distillation.teacher_runner import TeacherRunner
from mivolo_jax.training.distributed import collectives
from mivolo_jax.training.distributed.interrupts import CoordinatedStop, StopRequest
from mivolo_jax.training.inputs.input_pipeline import InputPipeline

_PROJECTION_SAMPLE_SIZE = 2048  # the maximum number of records to which `Projection` is fitted


class Teacher:
    """Provides the distillation targets of `config.distill.teacher`. Every host has one.

    Args:
        config: The run's config.
        run_directory: The directory in which the targets are cached.
        dataset: The training set.
        settings_checksum: From `run.directory.compute_settings_checksum`, to detect a stale cache.
        is_resuming: Whether the run resumes from a trained checkpoint. If so, and the cache is
            complete, the teacher model is not loaded and need not exist.
    """

    def __init__(
        self,
        config: ConfigDict,
        run_directory: PathLike,
        dataset: Dataset,
        settings_checksum: int,
        is_resuming: bool,
    ) -> None:
        self._config = config
        self._dataset = dataset
        self._cache_path = resolve_path(run_directory) / CACHE_FILE
        self._weights: Weights | None = None
        cached_targets = (
            TeacherTargets.read_file(self._cache_path) if self._cache_path.exists() else None
        )
        if is_resuming and cached_targets and cached_targets.record_count == len(dataset):
            self._targets = cached_targets
            return
        self._weights = weights = read_weights(config.distill.teacher)
        source_checksum = integrity.compute_json_checksum(
            [
                settings_checksum,
                weights.spec.to_json(),
                integrity.compute_checksum(weights.variables),
            ]
        )
        if cached_targets and cached_targets.source_checksum == source_checksum:
            self._targets = cached_targets
        else:
            self._targets = TeacherTargets(source_checksum)

    @property
    def spec(self) -> Spec | None:
        """The teacher's spec, or None if the model is not loaded because the cache is complete."""
        return self._weights.spec if self._weights else None

    def list_distilled_outputs(self, student_spec: Spec) -> list[str]:
        """Return the names of the outputs of `student_spec` that have teacher targets."""
        if self.spec:
            return list(match_outputs(self._config, self.spec, student_spec, self._dataset))
        return [
            target.name
            for target in student_spec.outputs
            if get_teacher_key(target.name) in self._targets.arrays
        ]

    def compute_missing_targets(self, student_spec: Spec, stop_request: StopRequest) -> None:
        """Complete the cache of targets for `student_spec`, and unload the teacher.

        All hosts must call this.

        Raises:
            CoordinatedStop: If `stop_request` is set on any host. Completed rows are cached first.
        """
        if self._weights and self._targets.record_count < len(self._dataset):
            try:
                self._run_teacher(self._weights, student_spec, stop_request)
            except CoordinatedStop:
                self._write_cache()
                raise
            self._write_cache()
        self._weights = None

    def get_targets(self, batch: Batch) -> Example:
        """Return the targets for `batch.indices`, by batch key.

        A sample's targets are NaN if it has no crop, because the student then has no input.
        """
        targets = {key: values[batch.indices] for key, values in self._targets.arrays.items()}
        has_crop = batch.arrays["present"].any(1)  # the mask is bool [samples, model inputs]
        for values in targets.values():
            values[~has_crop] = np.nan
        return targets

    def _write_cache(self) -> None:
        with collectives.propagate_errors():
            if jax.process_index() == 0 and self._targets.record_count:
                self._targets.write_file(self._cache_path)

    def _run_teacher(self, weights: Weights, student_spec: Spec, stop_request: StopRequest) -> None:
        config, dataset, targets = self._config, self._dataset, self._targets
        output_mapping = match_outputs(config, weights.spec, student_spec, dataset)
        # The views are the teacher's input crops. The spectrum is "visible" or "thermal".
        views = Views.of(weights.spec, config.data.spectrum or None)
        make_example = InputTransform(views, config.distill.whole_image)
        with contextlib.closing(InputPipeline(config, make_example)) as input_pipeline:
            runner = TeacherRunner(config, weights, input_pipeline, stop_request)
            if config.distill.embedding_weight and not targets.projection:
                stride = math.ceil(len(dataset) / _PROJECTION_SAMPLE_SIZE)
                outputs = runner.iterate_outputs(dataset, range(0, len(dataset), stride))
                embedding_sample = np.concatenate([embeddings for _, embeddings in outputs])
                targets.projection = Projection.fit(embedding_sample, student_spec)
            missing_indices = range(targets.record_count, len(dataset))
            for logits, embeddings in runner.iterate_outputs(dataset, missing_indices):
                rows = convert_to_targets(decode_logits(weights.spec, logits), output_mapping)
                if targets.projection:
                    rows[EMBEDDING_KEY] = targets.projection(embeddings)
                targets.append_rows(rows, capacity=len(dataset))
        for key, values in targets.arrays.items():
            if np.isnan(values).all():
                raise UserError(
                    f"config.distill.teacher={config.distill.teacher} has no prediction for {key} "
                    "on any record. Check that the data has usable crops for the view that this "
                    f"output needs (the teacher's views: {', '.join(views.names)})."
                )
