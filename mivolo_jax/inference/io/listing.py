"""The INPUT arguments of `mivolo predict` as a lazy stream of files, in bounded memory.

A list file, given as @LIST or on standard input, has one path per line.
"""

import io
import itertools
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from mivolo_jax.checkpoint.paths import is_remote
from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.archives import STANDARD_INPUT_NAME, has_tar_header, is_archive
from mivolo_jax.inference.io.file_systems import open_binary_file
from mivolo_jax.inference.io.inputs import (
    Input,
    InputFailure,
    InputOrFailure,
    check_source_exists,
    make_directory_input,
    walk_input_directory,
)
from mivolo_jax.inference.io.list_files import read_path_list
from mivolo_jax.vision.images import IMAGE_SUFFIXES
from mivolo_jax.vision.video import is_video, parse_camera_index

_IMAGE_SUFFIXES = tuple(IMAGE_SUFFIXES)
_PATHS_PER_CHUNK = 4096
_TAR_HEADER_BYTES = 512


class _DirectorySnapshot:
    """A directory's file paths, listed in advance so that the command's outputs are not included.

    The paths are stored compressed, because there can be millions.
    """

    def __init__(self, directory: str, allow_videos: bool) -> None:
        self._directory = directory
        self._compressed_chunks = []
        paths = walk_input_directory(directory, allow_videos)
        for chunk in itertools.batched(paths, _PATHS_PER_CHUNK):
            self._compressed_chunks.append(zlib.compress(os.fsencode("\0".join(chunk)), level=1))

    def iterate_paths(self) -> Iterator[str]:
        for chunk in self._compressed_chunks:
            yield from os.fsdecode(zlib.decompress(chunk)).split("\0")

    def __iter__(self) -> Iterator[Input]:
        return (make_directory_input(path, self._directory) for path in self.iterate_paths())


class InputListing:
    """The input files of a command. The constructor validates every argument except a pipe.

    Args:
        arguments: Files, directories, archives, cameras, "@LIST", or "-" for standard input.
        allow_videos: Whether to include the videos in directories, and to accept "camera:N".

    Attributes:
        list_paths: The list files among `arguments`, with "-" for standard input.
        has_listed_video: Whether any path has a video suffix. Paths from a pipe are not checked.
        archive_count: The number of tar archives. Paths from a pipe are not counted.
        piped_archive: Standard input if it contains a tar archive, and otherwise None. That
            archive's `Input` has the path `STANDARD_INPUT_NAME`.

    Raises:
        UserError: If an argument does not exist, or is a directory or a list without files.
    """

    def __init__(self, arguments: Sequence[str], allow_videos: bool) -> None:
        self.allow_videos = allow_videos
        self.list_paths: list[str] = []
        self.has_listed_video = False
        self.archive_count = 0
        self.piped_archive: IO[bytes] | None = None
        self._file_count = 0
        self._is_image_count_unknown = False
        # One iterable per argument. `_named_file_groups` omits the arguments that are list files.
        self._named_file_groups: list[Iterable[Input]] = []
        self._entry_groups: list[Iterable[InputOrFailure]] = []
        for argument in dict.fromkeys(arguments):
            list_path = _parse_list_argument(argument)
            if list_path is None:
                self._add_path(argument)
            elif list_path == "-":
                self._add_standard_input()
            else:
                self._add_list(list_path)

    @property
    def image_count(self) -> int | None:
        """The number of files, or None if there is a pipe, an archive or a video."""
        return None if self._is_image_count_unknown else self._file_count

    def iterate_named_files(self) -> Iterator[Input]:
        """Iterate over all files except those in list files. This can be called repeatedly."""
        return itertools.chain.from_iterable(self._named_file_groups)

    def iterate_files(self) -> Iterator[InputOrFailure]:
        """Iterate once over all files, in order. Archives and multi-page files are not expanded."""
        return itertools.chain.from_iterable(self._entry_groups)

    def _add_path(self, path: str) -> None:
        files: Iterable[Input]
        if os.path.isdir(path):
            files = _DirectorySnapshot(path, self.allow_videos)
            self._count_files(files.iterate_paths())
        else:
            if not (is_remote(path) and is_archive(path)):
                check_source_exists(path, allow_camera=self.allow_videos)
            files = [Input(path, os.path.basename(path))]
            self._count_files([path])
        self._named_file_groups.append(files)
        self._entry_groups.append(files)

    def _add_list(self, list_path: str) -> None:
        self.list_paths.append(list_path)
        if is_remote(list_path) or os.path.isfile(list_path):
            self._count_files(_read_list_file(list_path))
        else:
            self._is_image_count_unknown = True
        self._entry_groups.append(self._convert_listed_paths(_read_list_file(list_path)))

    def _add_standard_input(self) -> None:
        self._is_image_count_unknown = True
        file = _open_standard_input()
        if has_tar_header(file.peek(_TAR_HEADER_BYTES)):
            self.piped_archive = file
            files = [Input(STANDARD_INPUT_NAME, "stdin")]
            self._named_file_groups.append(files)
            self._entry_groups.append(files)
        else:
            self.list_paths.append("-")
            self._entry_groups.append(
                self._convert_listed_paths(read_path_list(file, "Standard input"))
            )

    def _count_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._file_count += 1
            if not path.lower().endswith(_IMAGE_SUFFIXES):
                if is_archive(path):
                    self.archive_count += 1
                self.has_listed_video |= is_video(path)
                self._is_image_count_unknown = True

    def _convert_listed_paths(self, paths: Iterable[str]) -> Iterator[InputOrFailure]:
        for path in paths:
            input_file = Input(path, path)
            if is_remote(path) and not is_archive(path):
                yield InputFailure(
                    input_file, f"{path} is a URL, but not a tar archive. Download it."
                )
            elif path.lower().endswith(_IMAGE_SUFFIXES):  # An image path needs no disk access here.
                yield input_file
            elif parse_camera_index(path) is not None:
                yield InputFailure(
                    input_file, f"{path} does not exist. A list cannot name a camera."
                )
            elif os.path.isdir(path):
                yield from self._walk_listed_directory(input_file)
            else:
                yield input_file

    def _walk_listed_directory(self, directory: Input) -> Iterator[InputOrFailure]:
        try:
            files = _DirectorySnapshot(directory.path, self.allow_videos)
        except (UserError, PermissionError) as error:
            yield InputFailure(directory, str(error))
        else:
            yield from (Input(path, path) for path in files.iterate_paths())


def expand_list_arguments(arguments: Iterable[str]) -> list[str]:
    """Return `arguments` with each list file, and standard input, replaced by its paths."""
    paths: list[str] = []
    for argument in arguments:
        list_path = _parse_list_argument(argument)
        paths += [argument] if list_path is None else _read_list_file(list_path)
    return paths


def _parse_list_argument(argument: str) -> str | None:
    """Return the path of the list that `argument` names, "-" for standard input, or None."""
    if argument in ("-", "@-"):
        return "-"
    if not argument.startswith("@") or os.path.exists(argument):
        return None
    path = os.path.expanduser(argument[1:])
    if os.path.isdir(path):
        raise UserError(f"{argument} must name a list file, not a directory. Omit the @.")
    if not (is_remote(path) or os.path.exists(path)):
        raise UserError(f"The list file {path} does not exist.")
    return path


def _read_list_file(list_path: str) -> Iterator[str]:
    """Yield the paths in the list, which is opened only when the first path is requested."""
    if list_path == "-":
        yield from read_path_list(_open_standard_input(), "Standard input")
    else:
        yield from read_path_list(open_binary_file(list_path), list_path)


def _open_standard_input() -> io.BufferedReader:
    # Use a separate file object: Python aborts at exit if a thread is blocked reading `sys.stdin`.
    return open(sys.stdin.fileno(), "rb", closefd=False)
