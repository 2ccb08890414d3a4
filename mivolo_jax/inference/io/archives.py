"""Reading the images in tar archives, such as WebDataset shards, without unpacking them."""

import collections
import contextlib
import functools
import gzip
import os
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, Any, Self

from mivolo_jax.inference.io.file_systems import open_binary_file
from mivolo_jax.inference.io.inputs import Input, InputFailure, InputOrFailure
from mivolo_jax.inference.io.path_set import PathSet
from mivolo_jax.vision.images import IMAGE_SUFFIXES
from mivolo_jax.vision.video import VIDEO_SUFFIXES

STANDARD_INPUT_NAME = "<stdin>"
_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_MAX_MEMBER_BYTES = 2**30
# Hidden files, the resource forks that macOS adds, and WebDataset's `__meta__` entries.
_METADATA_PATTERN = re.compile(r"(^|/)(\.|__MACOSX/)|^__[^/]*__/")
_CORRUPT_HEADER_ERRORS = (
    tarfile.InvalidHeaderError,  # type: ignore[attr-defined]
    tarfile.TruncatedHeaderError,  # type: ignore[attr-defined]
)
_FORMAT_ERRORS = (tarfile.TarError, EOFError, ValueError, zlib.error, gzip.BadGzipFile)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises an error for a corrupt header, which `tarfile` treats as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, _CORRUPT_HEADER_ERRORS):
                raise tarfile.ReadError(str(error)) from error
            raise


def is_archive(path: str) -> bool:
    """Return whether `path` has the suffix of a tar archive."""
    return path.lower().endswith(_ARCHIVE_SUFFIXES)


def has_tar_header(first_bytes: bytes) -> bool:
    """Return whether a file that starts with `first_bytes` is an uncompressed tar archive."""
    # A tar header has "ustar" at offset 257. A text file could too, but it has no NUL byte.
    return first_bytes[257:262] == b"ustar" and b"\0" in first_bytes


def expand_archives(inputs: Iterable[Input]) -> Iterator[InputOrFailure]:
    """Replace each archive among `inputs` with the output of `read_archive`."""
    for input_file in inputs:
        if is_archive(input_file.path):
            yield from read_archive(input_file)
        else:
            yield input_file


def read_archive(
    archive: Input,
    is_selected: Callable[[Input], bool] = lambda member: True,
    file: IO[bytes] | None = None,
) -> Iterator[InputOrFailure]:
    """Lazily read the images in an archive. Other members, such as labels, are ignored.

    Args:
        archive: A local path or a URL.
        is_selected: Called once per image, before its data is read. Returns False to skip it.
        file: The open archive if it is standard input, or None to open `archive.path`.

    Yields:
        An `Input` with `data` per selected image, whose path is "ARCHIVE/MEMBER". If the archive is
        missing, is corrupt or has no images, the last entry is an `InputFailure` for `archive`.
    """
    try:
        with file or open_binary_file(archive.path) as opened_file:
            image_count = yield from _read_members(archive, opened_file, is_selected)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        yield InputFailure(archive, f"{archive.path} cannot be read: {error}.")
    except _FORMAT_ERRORS as error:
        error_summary = str(error).partition("\n")[0].rstrip(":")
        message = f"{archive.path} is truncated, corrupt or not a tar archive ({error_summary})."
        yield InputFailure(archive, f"{message} Copy or create it again.")
    else:
        if not image_count:
            yield InputFailure(archive, f"{archive.path} has no member with an image suffix.")


def _read_members(
    archive: Input, file: IO[bytes], is_selected: Callable[[Input], bool]
) -> Generator[InputOrFailure, None, int]:
    """Yield the selected images, and return the count of selected and unselected ones."""
    directory_name = os.path.basename(archive.name).partition(".")[0]
    seen_names = PathSet()
    repeat_counts: collections.Counter[str] = collections.Counter()
    image_count = 0
    with _open_tar(file) as tar:
        get_members_by_name = functools.cache(lambda: _index_members(archive.path, file))
        for member in _iterate_members(tar):
            name = _normalize_member_name(member.name)
            suffix = posixpath.splitext(name)[1].lower()
            is_media = suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES
            if not is_media or member.isdir() or _METADATA_PATTERN.search(name):
                continue
            image_count += 1
            if not seen_names.add_if_new(f"/{name}"):  # An archive can repeat a name.
                repeat_counts[name] += 1
                name = f"{name}#{repeat_counts[name] + 1}"
            member_input = Input(f"{archive.path}/{name}", f"{directory_name}/{name}")
            if not is_selected(member_input):
                continue
            if suffix in VIDEO_SUFFIXES:
                message = f"{member_input.path} is a video in an archive. Extract it."
                yield InputFailure(member_input, message)
            elif member.islnk() or member.issym():
                link_target = get_members_by_name().get(_get_link_target_name(member))
                yield _read_member(tar, link_target, member_input)
            else:
                yield _read_member(tar, member, member_input)
    return image_count


def _open_tar(file: IO[bytes]) -> tarfile.TarFile:
    # With a seekable file, the data of a skipped member is not read. `ignore_zeros` continues after
    # the end marker, in archives that were concatenated.
    mode: Any = "r:*" if file.seekable() else "r|*"
    return tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictTarInfo, ignore_zeros=True)


def _iterate_members(tar: Any) -> Iterator[tarfile.TarInfo]:
    """Yield the members without caching them, and raise `ReadError` if the end marker is absent."""
    end_offset = 0
    while member := tar.next():
        tar.members.clear()
        end_offset = tar.offset
        yield member
    if tar.offset == end_offset:
        raise tarfile.ReadError("it has no end marker")


def _normalize_member_name(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))


def _get_link_target_name(link: tarfile.TarInfo) -> str:
    directory = posixpath.dirname(link.name) if link.issym() else ""
    return posixpath.normpath(posixpath.join(directory, link.linkname))


def _index_members(path: str, file: IO[bytes]) -> dict[str, tarfile.TarInfo]:
    """Reread the archive and return its regular members by name. For a pipe, return {}."""
    members: dict[str, tarfile.TarInfo] = {}
    if not file.seekable() or path == STANDARD_INPUT_NAME:
        return members
    # Format errors are suppressed here, because the main pass reports them.
    with (
        contextlib.suppress(*_FORMAT_ERRORS),
        open_binary_file(path) as second_file,
        _open_tar(second_file) as tar,
    ):
        for member in _iterate_members(tar):
            if member.isreg():
                members[posixpath.normpath(member.name)] = member
    return members


def _read_member(
    tar: tarfile.TarFile, member: tarfile.TarInfo | None, member_input: Input
) -> InputOrFailure:
    if member is None or not (member_file := tar.extractfile(member)):
        return InputFailure(
            member_input,
            f"{member_input.path} is a link or special file whose data cannot be read from the "
            "archive. Create it with tar --dereference --hard-dereference.",
        )
    if member.size > _MAX_MEMBER_BYTES:
        return InputFailure(
            member_input,
            f"{member_input.path} has {member.size:,} bytes, above the limit of "
            f"{_MAX_MEMBER_BYTES:,} for a member of an archive. Extract it.",
        )
    return Input(member_input.path, member_input.name, data=member_file.read())
