"""Running the teacher over a data set, with the records divided among the hosts."""

from collections.abc import Iterator

import jax
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from mivolo_jax import runtime
from mivolo_jax.checkpoint import Weights
from mivolo_jax.data.loading.loader import Batch
from mivolo_jax.data.records import Dataset
from mivolo_jax.inference.batching import pad_rows
from mivolo_jax.inference.runner import Runner
from mivolo_jax.models.fused.choices import KernelChoices
from mivolo_jax.training.distributed.interrupts import StopRequest
from mivolo_jax.training.distributed.sharding import MeshParallel
from mivolo_jax.training.inputs.input_pipeline import InputPipeline


class TeacherRunner:
    """Runs the teacher on each host's rows, and gathers the outputs on all hosts.

    If the run augments with horizontal flips, each output is the mean over both orientations.

    Args:
        config: The run's config.
        weights: The teacher's spec and variables.
        input_pipeline: Loads the teacher's unaugmented inputs.
        stop_request: Polled before each batch.
    """

    def __init__(
        self,
        config: ConfigDict,
        weights: Weights,
        input_pipeline: InputPipeline,
        stop_request: StopRequest,
    ) -> None:
        self._input_pipeline = input_pipeline
        self._stop_request = stop_request
        self._should_average_flips = config.augment.flip > 0
        self._views = weights.spec.views
        # An empty `KernelChoices` selects XLA for every operation, so that the targets do not
        # depend on which GPU kernels `mivolo tune` selected on this host.
        self._runner = Runner(weights.spec, runtime.resolve_dtype(config.dtype), KernelChoices())
        self._variables = jax.device_put(weights.variables)  # so that `Runner` can cache them
        # Halve the batch size, because flipped copies double the rows. Round it down to a multiple
        # of `device_count`, as the all-gather requires.
        device_count = jax.local_device_count()
        self._rows_per_host = self._runner.batch_size // 2 // device_count * device_count
        self._strategy = MeshParallel()
        self._all_gather = jax.jit(
            lambda tree: tree, out_shardings=self._strategy.replicated_sharding
        )

    def iterate_outputs(
        self, dataset: Dataset, indices: range
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the outputs for the records of `dataset` at `indices`, in order.

        All hosts must call this.

        Yields:
            Logits [n, outputs] and embeddings [n, channels] of one global batch, the same on every
            host. The rows of a record without a usable crop are NaN.
        """
        remaining_count = len(indices)
        batches = self._input_pipeline.iterate_sequential_batches(
            dataset, indices, self._rows_per_host, self._stop_request
        )
        with tqdm(
            desc="Computing teacher targets",
            total=remaining_count,
            unit="record",
            disable=jax.process_index() > 0,
            mininterval=1,
        ) as progress_bar:
            for batch in batches:
                outputs = self._compute_local_outputs(batch)
                if jax.process_count() > 1:
                    sharded_outputs = self._strategy.shard_batch(outputs)
                    outputs = jax.device_get(self._all_gather(sharded_outputs))
                logits = outputs["logits"][:remaining_count]
                yield logits, outputs["embedding"][:remaining_count]
                remaining_count -= len(logits)
                progress_bar.update(len(logits))

    def _compute_local_outputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """Return the logits and embeddings of this host's rows, padded to a fixed row count."""
        row_count = len(batch.indices)
        inputs = [batch.arrays[view][:row_count] for view in self._views]
        if self._should_average_flips:
            inputs = [np.concatenate([crops, crops[:, :, ::-1]]) for crops in inputs]
        output = self._runner(self._variables, inputs)
        # "present" is a mask [rows, model inputs] of the usable crops.
        has_crop = batch.arrays["present"][:row_count].any(1, keepdims=True)

        def postprocess_output(values: np.ndarray) -> np.ndarray:
            """Average the flipped copies, set rows without a crop to NaN, and pad the batch."""
            if self._should_average_flips:
                values = (values[:row_count] + values[row_count:]) / 2
            return pad_rows(np.where(has_crop, values, np.nan), [self._rows_per_host])

        return {
            "logits": postprocess_output(np.asarray(output.logits)),
            "embedding": postprocess_output(np.asarray(output.embedding)),
        }
