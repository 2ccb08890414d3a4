"""Writing the outcomes (results and failures) of `mivolo predict`.

The outputs are records, one per person, and annotated copies: the inputs with their boxes drawn.
"""

import contextlib
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from mivolo_jax.inference.batching import get_thread_count, prefetch_map
from mivolo_jax.inference.io.annotated_paths import AnnotatedPaths
from mivolo_jax.inference.io.inputs import InputFailure, InputOrFailure, get_input
from mivolo_jax.inference.io.record_files import RecordWriter, open_record_writer
from mivolo_jax.inference.io.rows import build_records, list_columns
from mivolo_jax.inference.outcomes import FailureLog, InputResult, Outcome
from mivolo_jax.inference.results import draw_result
from mivolo_jax.inference.video.tracking import Track
from mivolo_jax.spec import Spec
from mivolo_jax.vision.images import write_image
from mivolo_jax.vision.video import Frame, open_video_writer, parse_camera_index

log = logging.getLogger(__name__)

Predictor = Callable[[Iterable[InputOrFailure]], Iterator[Outcome]]

_TRACK_COLUMNS = ("image", "track", "first_frame", "last_frame", "frames", "age", "gender")


class OutcomeWriter(Protocol):
    """A destination for outcomes."""

    def write_outcome(self, outcome: Outcome) -> None:
        """Write the next `outcome`."""

    def finish_input(self) -> None:
        """Mark the current input file, such as a video, as complete."""


def write_predictions(
    entries: Iterable[InputOrFailure],
    predict_entries: Predictor,
    writer: OutcomeWriter,
    annotated_paths: AnnotatedPaths | None,
) -> tuple[int, FailureLog]:
    """Run a model on `entries`, and write the outcomes in order.

    Args:
        entries: A lazy stream of images, pages and videos.
        predict_entries: Returns the outcomes for a stream of entries, as `predict_inputs` does.
        writer: Receives each outcome. An image's annotated copy is written before that call.
        annotated_paths: Assigns the paths of the annotated copies. If None, no copy is written.

    Returns:
        The number of entries, and the `FailureLog` that has logged and counted the failures.
    """
    input_count = 0
    failure_log = FailureLog()

    def register_entry(entry: InputOrFailure) -> InputOrFailure:
        nonlocal input_count
        input_count += 1
        if annotated_paths:
            annotated_paths.assign_path(get_input(entry))
        return entry

    def write_outcome(outcome: Outcome) -> None:
        if isinstance(outcome, InputFailure):
            failure_log.add_failure(outcome)
        writer.write_outcome(outcome)

    groups = itertools.groupby(
        map(register_entry, entries), lambda entry: get_input(entry).is_video
    )
    for is_video, group in groups:
        if not is_video:
            _write_images(predict_entries(group), write_outcome, annotated_paths)
            writer.finish_input()
            continue
        for video in map(get_input, group):
            annotated_path = annotated_paths.pop_path(video) if annotated_paths else None
            is_camera = parse_camera_index(video.path) is not None
            _write_video(predict_entries([video]), write_outcome, annotated_path, is_camera)
            writer.finish_input()
    return input_count, failure_log


def _write_images(
    outcomes: Iterator[Outcome],
    write_outcome: Callable[[Outcome], None],
    annotated_paths: AnnotatedPaths | None,
) -> None:
    if annotated_paths:

        def draw_outcome(outcome: Outcome) -> Outcome:
            path = annotated_paths.pop_path(outcome.input)
            if isinstance(outcome, InputResult):
                write_image(path, draw_result(outcome.result))
            return outcome

        outcomes = prefetch_map(
            draw_outcome,
            outcomes,
            get_thread_count(),
            prefetch_depth=4,
            get_byte_count=_get_outcome_bytes,
        )
    for outcome in outcomes:
        write_outcome(outcome)
        del outcome  # Release a large image before the next one is decoded.


def _get_outcome_bytes(outcome: Outcome) -> int:
    return outcome.result.nbytes if isinstance(outcome, InputResult) else 0


def _write_video(
    outcomes: Iterator[Outcome],
    write_outcome: Callable[[Outcome], None],
    annotated_path: Path | None,
    is_camera: bool,
) -> None:
    with contextlib.ExitStack() as stack:
        write_frame = None
        if annotated_path:
            write_frame = stack.enter_context(open_video_writer(annotated_path))
        if is_camera:  # Ctrl-C is the normal way to stop a camera.
            stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        for outcome in outcomes:
            write_outcome(outcome)
            if write_frame and isinstance(outcome, InputResult):
                write_frame(Frame(draw_result(outcome.result), outcome.result.time or 0.0))


def get_tracks_path(output_path: Path) -> Path:
    """Return the path of the track summaries that accompany the record file `output_path`."""
    return output_path.with_suffix(f".tracks{output_path.suffix}")


class RecordOutput(contextlib.ExitStack):
    """Writes one record per person and one summary per video track.

    It is a context manager. The files are created atomically when it exits without an error.

    Args:
        path: The record file, or None to write records to standard output and to log summaries.
        spec: The model's spec.
        has_scores: Whether the boxes have detector scores.
    """

    def __init__(self, path: Path | None, spec: Spec, has_scores: bool) -> None:
        super().__init__()
        self._path = path
        self._spec = spec
        self._has_pages = self._has_video = False
        self._write_record = self.enter_context(
            open_record_writer(
                path, lambda: list_columns(spec, self._has_pages, self._has_video, has_scores), spec
            )
        )
        self._write_summary: RecordWriter = lambda summary: log.info("%s", json.dumps(summary))
        self._video_path = ""
        self._pending_tracks: dict[int, Track] = {}

    def write_outcome(self, outcome: Outcome) -> None:
        """Write the records of `outcome`, and the summaries of the tracks that have ended."""
        input_file = outcome.input
        self._has_pages |= input_file.frame is not None
        if input_file.is_video and not self._has_video:
            self._has_video = True
            if self._path:
                tracks_path = get_tracks_path(self._path)
                writer = open_record_writer(tracks_path, lambda: _TRACK_COLUMNS, self._spec)
                self._write_summary = self.enter_context(writer)
        if isinstance(outcome, InputFailure):
            return
        for record in build_records(outcome.result):
            self._write_record(record)
        if input_file.is_video:
            self._video_path = input_file.path
            self._pending_tracks.update(sorted(outcome.result.tracks.items()))
            frame_index = outcome.result.frame or 0
            # Results are buffered, so a track can have ended at a frame that is not yet written.
            self._write_finished_tracks(
                lambda track: track.ended and track.last_frame <= frame_index
            )

    def finish_input(self) -> None:
        """Write the summaries of the last video's remaining tracks."""
        self._write_finished_tracks(lambda track: True)

    def _write_finished_tracks(self, is_finished: Callable[[Track], bool]) -> None:
        """Write the pending tracks' summaries in order, up to the first unfinished track."""
        for track in list(itertools.takewhile(is_finished, self._pending_tracks.values())):
            self._write_summary({"image": self._video_path, **track.summary()})
            del self._pending_tracks[track.number]
