"""Running one task of `mivolo predict`: one process's shard (partition) of the inputs.

The results go to a single file (--output), or to a resumable `JobDirectory` (--output-directory).
A job is all runs that share that directory, and its parts are the Parquet files that they write.
"""

import logging
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.annotated_paths import AnnotatedPaths
from mivolo_jax.inference.io.inputs import Input, InputFailure, InputOrFailure, get_input
from mivolo_jax.inference.io.listing import InputListing
from mivolo_jax.inference.io.path_set import PathSet
from mivolo_jax.inference.io.writers import OutcomeWriter, RecordOutput, write_predictions
from mivolo_jax.inference.jobs.selection import InputSelector
from mivolo_jax.inference.jobs.settings import JobSettings
from mivolo_jax.inference.jobs.shards import Shard
from mivolo_jax.inference.model import Model
from mivolo_jax.inference.outcomes import FailureLog, Outcome
from mivolo_jax.inference.pipeline import Cropper
from mivolo_jax.inference.predict import predict_inputs
from mivolo_jax.inference.throughput import ThroughputMeter
from mivolo_jax.inference.video.options import VideoOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictionTask:
    """One shard of the inputs, and how to process them.

    Attributes:
        inputs: The files, or the entries of a box file. They can be iterated only once.
        shard: The partition of `inputs` to process.
        model: The model to run.
        cropper: Provides the detector and the cropping rules.
        video_options: The frame selection and the tracking options.
        inputs_are_crops: Whether an image without boxes is a face crop.
        draw_directory: The directory for copies of the inputs with their boxes drawn, or None.
    """

    inputs: InputListing | list[InputOrFailure]
    shard: Shard
    model: Model
    cropper: Cropper
    video_options: VideoOptions
    inputs_are_crops: bool
    draw_directory: Path | None

    def write_records(self, path: Path | None) -> None:
        """Write one record per person to the file `path`, or to standard output if it is None.

        Raises:
            UserError: At the end, if an input failed. If all failed, `path` is unchanged.
        """
        has_scores = self.cropper.detector is not None or (
            isinstance(self.inputs, list)
            and any(get_input(entry).has_scores for entry in self.inputs)
        )
        with (
            ThroughputMeter(self._estimate_image_count(finished_count=0)) as meter,
            RecordOutput(path, self.model.spec, has_scores) as output,
        ):
            input_count, failure_log = self._write_outcomes(
                output, finished_paths=PathSet(), meter=meter
            )
            if path and input_count and failure_log.failure_count == input_count:
                raise UserError(f"Every input failed, as listed above, so {path} is not written.")
        failure_log.raise_if_failed(input_count)

    def write_parts(self, location: str, settings: JobSettings) -> None:
        """Process the inputs that have no rows in a job directory yet, and add their rows to it.

        Args:
            location: The directory, a local path or a URL.
            settings: This run's settings, which must equal those of earlier runs and other shards.

        Raises:
            UserError: At the end, if an input failed in this call. Its row has an "error" value.
            SystemExit: With status 143 after SIGTERM, once the finished inputs are committed.
        """
        # These modules import pyarrow, which is slow to load.
        from mivolo_jax.inference.jobs.directory import JobDirectory
        from mivolo_jax.inference.jobs.part_writer import PartWriter, make_job_schema

        directory = JobDirectory(location, self.shard)
        writer = PartWriter(directory, make_job_schema(self.model.spec))
        failed_parts_pattern = posixpath.join(location, "failed-*.parquet")
        retry_hint = (
            f"To retry failed inputs, delete {failed_parts_pattern} and run the command again."
        )
        with directory.lock_shard(settings):
            finished_paths = directory.read_finished_paths()
            if finished_count := len(finished_paths):
                log.info("Resuming: %s has %s inputs.", location, f"{finished_count:,}")
                if directory.has_failed_parts():
                    log.warning("Some of them have an error row. %s", retry_hint)
            with ThroughputMeter(self._estimate_image_count(finished_count)) as meter:
                with writer.run_committer():
                    input_count, failure_log = self._write_outcomes(writer, finished_paths, meter)
                if not input_count:
                    log.info("No input of shard %s is missing from %s.", self.shard, location)
        failure_log.raise_if_failed(input_count, retry_hint)

    def _estimate_image_count(self, finished_count: int) -> int | None:
        """Return the number of images left for the progress bar, or None if it is unknown."""
        if self.shard.count > 1:
            return None
        image_count = len(self.inputs) if isinstance(self.inputs, list) else self.inputs.image_count
        return (
            image_count - finished_count if image_count and image_count > finished_count else None
        )

    def _write_outcomes(
        self, writer: OutcomeWriter, finished_paths: PathSet, meter: ThroughputMeter
    ) -> tuple[int, FailureLog]:
        """Process the shard's inputs except `finished_paths`. Return their count and failures."""
        annotated_paths = AnnotatedPaths(self.draw_directory) if self.draw_directory else None

        def predict_entries(entries: Iterable[InputOrFailure]) -> Iterator[Outcome]:
            return predict_inputs(
                self.model,
                self.cropper,
                entries,
                self.video_options,
                self.inputs_are_crops,
                keep_images=annotated_paths is not None,
                meter=meter,
            )

        selector = InputSelector(self.shard, finished_paths, annotated_paths)
        entries = selector.select_inputs(self.inputs)
        if self.cropper.detector is None:
            entries = map(_reject_video, entries)
        return write_predictions(entries, predict_entries, writer, annotated_paths)


def _reject_video(entry: InputOrFailure) -> InputOrFailure:
    """Return an `InputFailure` if `entry` is a video, and otherwise `entry`.

    The check is per entry, because streamed inputs cannot be checked before the run.
    """
    if isinstance(entry, InputFailure) or not entry.is_video:
        return entry
    message = f"{entry.path} is a video or an animation, which needs a detector. Pass --detector."
    return InputFailure(Input(entry.path, entry.name), message)
