"""Selecting the inputs that a task, the process for one `Shard`, still has to process."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import IO

from mivolo_jax.inference.io.annotated_paths import AnnotatedPaths
from mivolo_jax.inference.io.archives import STANDARD_INPUT_NAME, is_archive, read_archive
from mivolo_jax.inference.io.inputs import (
    Input,
    InputFailure,
    InputOrFailure,
    expand_frames,
    get_input,
)
from mivolo_jax.inference.io.listing import InputListing
from mivolo_jax.inference.io.path_set import PathSet, normalize_path
from mivolo_jax.inference.jobs.shards import Shard

log = logging.getLogger(__name__)

# With fewer archives than this per shard, assigning whole archives would unbalance the shards.
_MIN_ARCHIVES_PER_SHARD = 4


class InputSelector:
    """Selects a shard's input files, without duplicates or files that are already processed.

    Args:
        shard: The task's shard.
        finished_paths: The files to skip. The selector adds every file that it iterates over.
        annotated_paths: The paths of the annotated images that --draw writes, or None. The selector
            reserves the path of each file that it skips, so that this task does not overwrite
            another task's or run's image.
    """

    def __init__(
        self, shard: Shard, finished_paths: PathSet, annotated_paths: AnnotatedPaths | None
    ) -> None:
        self._shard = shard
        self._seen_paths = finished_paths
        self._annotated_paths = annotated_paths
        self._seen_archives = PathSet()

    def select_inputs(
        self, inputs: InputListing | list[InputOrFailure]
    ) -> Iterator[InputOrFailure]:
        """Lazily yield the selected images, pages and videos, keeping each file's entries adjacent.

        Args:
            inputs: The files, or the entries of the user's file of face and body boxes (--boxes).
        """
        if isinstance(inputs, InputListing):
            return expand_frames(self._select_files(inputs), inputs.allow_videos)
        return self._select_box_file_entries(inputs)

    def _select_box_file_entries(
        self, entries: Iterable[InputOrFailure]
    ) -> Iterator[InputOrFailure]:
        entries_by_path: dict[str, list[InputOrFailure]] = {}
        for entry in entries:
            path = normalize_path(get_input(entry).source, os.getcwd())
            entries_by_path.setdefault(path, []).append(entry)
        for file_entries in entries_by_path.values():
            if self._claim_file(get_input(file_entries[0]), self._shard):
                yield from file_entries

    def _select_files(self, listing: InputListing) -> Iterator[InputOrFailure]:
        is_split_by_archive = listing.archive_count >= _MIN_ARCHIVES_PER_SHARD * self._shard.count
        for entry in listing.iterate_files():
            input_file = get_input(entry)
            archive_file = listing.piped_archive if input_file.path == STANDARD_INPUT_NAME else None
            if not (archive_file or is_archive(input_file.path)):
                if self._claim_file(input_file, self._shard):
                    yield entry
            elif self._seen_archives.add_if_new(input_file.path):
                if not is_split_by_archive:
                    yield from self._select_members(input_file, archive_file, self._shard)
                elif self._shard.contains_archive(input_file.path):
                    # The default `Shard` contains every member.
                    yield from self._select_members(input_file, archive_file, Shard())

    def _select_members(
        self, archive: Input, archive_file: IO[bytes] | None, shard: Shard
    ) -> Iterator[InputOrFailure]:
        def claim_member(member: Input) -> bool:
            return self._claim_file(member, shard)

        for entry in read_archive(archive, claim_member, archive_file):
            if (
                isinstance(entry, InputFailure)
                and entry.input is archive
                and not self._claim_file(archive, shard)
            ):
                # Another task or an earlier run writes the error row for this archive.
                log.warning("%s", entry.message)
            else:
                yield entry

    def _claim_file(self, input_file: Input, shard: Shard) -> bool:
        """Mark `input_file` as seen, and return whether it is new and belongs to `shard`."""
        # Other shards' files are marked too, because another path to the same file could
        # hash to this shard.
        path = input_file.source
        is_selected = self._seen_paths.add_if_new(path) and shard.contains_path(path)
        if self._annotated_paths and not is_selected:
            self._annotated_paths.reserve_path(input_file)
        return is_selected
