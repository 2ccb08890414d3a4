"""Downloading data files from the Hugging Face hub. A repository's code is never downloaded.

A cached file is used without a request to the hub, because compute nodes often have no network
access, and a request from such a node can hang for minutes.
"""

import contextlib
import hashlib
import re
import textwrap
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mivolo_jax.errors import UserError

_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
_TIMEOUT_CONSTANT_NAMES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
_TIMEOUT_LOCK = threading.RLock()
_MAX_CAUSE_LENGTH = 200
_MAX_SERVER_MESSAGE_LENGTH = 600
_LOGIN_ADVICE = "log in with `hf auth login` or by setting HF_TOKEN"
_MODEL_FILE_SUFFIX = re.compile(
    r"\.(safetensors|pth|tar|bin|pt|ckpt|onnx|msgpack|json)$", re.IGNORECASE
)
# The commits and checksums of the default models that this release was tested with.
_PINNED_REVISIONS = {
    "iitolstykh/mivolo_v2": "53393526c220e34cdd7b722b36d22b6f9e5f4241",
    "iitolstykh/yolo-face-person-detector": "b3d071aedccd46a3b2d4b40609da6880a815f395",
}
_PINNED_SHA256 = {
    ("opencv/face_detection_yunet", "face_detection_yunet_2023mar.onnx"): (
        "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
    ),
}


def is_hub_id(source: str) -> bool:
    """Return whether `source` has the form "owner/name", and is not the name of a weights file."""
    has_owner_and_name = bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source))
    return has_owner_and_name and not _MODEL_FILE_SUFFIX.search(source)


@contextlib.contextmanager
def cap_timeouts() -> Iterator[None]:
    """Limit the hub client's timeouts to one day, and restore them on exit.

    Some clusters disable these timeouts by setting them to years, but a timeout above 25 days
    causes an overflow in the client. The download functions read the timeouts from
    `huggingface_hub.constants` regardless of their arguments, so the constants are overridden.
    """
    from huggingface_hub import constants

    # The lock keeps one thread from restoring the values while another is still downloading.
    with _TIMEOUT_LOCK:
        original_timeouts = {name: getattr(constants, name) for name in _TIMEOUT_CONSTANT_NAMES}
        if max(original_timeouts.values()) > _MAX_TIMEOUT_SECONDS:
            try:
                for name, seconds in original_timeouts.items():
                    setattr(constants, name, min(seconds, _MAX_TIMEOUT_SECONDS))
                yield
            finally:
                for name, seconds in original_timeouts.items():
                    setattr(constants, name, seconds)
            return
    yield  # with nothing to override, downloads run concurrently, outside the lock


@contextlib.contextmanager
def _translate_hub_errors(repository_id: str) -> Iterator[None]:
    """Re-raise any error of the hub client as a `UserError` that names `repository_id`."""
    try:
        yield
    except Exception as error:  # the client does not wrap the errors of its HTTP library
        raise UserError(
            f"{repository_id} is not a local path, and it could not be fetched from the Hugging "
            f"Face hub {_describe_failure(error, repository_id)}"
        ) from error


def _find_http_error(error: BaseException | None) -> Any:
    """Return the `HfHubHTTPError` that is or caused `error`, or None if there was no response."""
    from huggingface_hub import errors

    while error and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    return error


def _describe_failure(error: Exception, repository_id: str) -> str:
    """Return the end of an error message: the cause of `error` in parentheses, and advice."""
    from huggingface_hub import errors

    http_error = _find_http_error(error)
    server_message = http_error.server_message if http_error else None
    cause = textwrap.shorten(
        server_message or str(error.__cause__ or error),
        _MAX_SERVER_MESSAGE_LENGTH if server_message else _MAX_CAUSE_LENGTH,
        placeholder=" ...",
        break_on_hyphens=False,
    )
    if isinstance(error, errors.GatedRepoError):
        advice = (
            f"It is gated: request access at https://huggingface.co/{repository_id}, and "
            f"{_LOGIN_ADVICE}"
        )
    elif http_error and http_error.response.status_code in (401, 403, 404):
        advice = f"Check the path or the name. If the repository is private, {_LOGIN_ADVICE}"
    else:
        advice = (
            "Check the name and the network connection, or download it on another machine and "
            "pass its path"
        )
    return f"({cause}). {advice}."


class Repository:
    """A model repository on the hub.

    All files come from the same commit, so they are in the same cache directory.

    Attributes:
        repository_id: The name of the repository, as "owner/name".
    """

    def __init__(self, repository_id: str) -> None:
        self.repository_id = repository_id
        self._revision = _PINNED_REVISIONS.get(repository_id.lower())

    def is_cached(self, *file_names: str) -> bool:
        """Return whether any of `file_names` is in the cache, without a request to the hub."""
        return any(isinstance(self._look_up_cache(file_name), str) for file_name in file_names)

    def fetch_file(self, *file_names: str) -> Path:
        """Like `fetch_optional_file`, but raise `UserError` if none of `file_names` exists."""
        if path := self.fetch_optional_file(*file_names):
            return path
        raise UserError(
            f"The hub repository {self.repository_id} has none of these files: "
            f"{', '.join(file_names)}."
        )

    def fetch_optional_file(self, *file_names: str) -> Path | None:
        """Fetch one of several alternative files.

        Args:
            *file_names: The alternatives, in order of preference.

        Returns:
            The local path of the first cached file, or else of the first that can be downloaded.
            None if the repository has none of them.

        Raises:
            UserError: If the hub is unreachable, or a file does not match its pinned checksum.
        """
        uncached_names = []
        for file_name in file_names:
            cache_entry = self._look_up_cache(file_name)
            if isinstance(cache_entry, str):
                return self._verify_and_pin_revision(Path(cache_entry))
            if cache_entry is None:
                uncached_names.append(file_name)
        for file_name in uncached_names:
            if path := self._download_file(file_name):
                return self._verify_and_pin_revision(path)
        return None

    def probe_file(self, file_name: str) -> Path | None:
        """Like `fetch_optional_file`, but also return None for any response of 403 or 404.

        Hub mirrors return these statuses for a missing file, and omit the header that distinguishes
        a missing file from a missing repository.
        """
        try:
            return self.fetch_optional_file(file_name)
        except UserError as error:
            http_error = _find_http_error(error)
            if http_error and http_error.response.status_code in (403, 404):
                return None
            raise

    def fetch_matching_files(self, pattern: str) -> list[Path]:
        """Fetch the top-level files that match the glob `pattern`, and return their local paths."""
        from huggingface_hub import snapshot_download

        def fetch_matches(local_files_only: bool) -> list[Path]:
            snapshot_directory = snapshot_download(
                self.repository_id,
                revision=self._revision,
                allow_patterns=[pattern],
                local_files_only=local_files_only,
            )
            return sorted(Path(snapshot_directory).glob(pattern))

        with contextlib.suppress(FileNotFoundError):
            if cached_paths := fetch_matches(local_files_only=True):
                return cached_paths
        with _translate_hub_errors(self.repository_id), cap_timeouts():
            return fetch_matches(local_files_only=False)

    def _look_up_cache(self, file_name: str) -> object:
        """Return a path string if the file is cached, and None if the cache has no entry for it.

        Any other result is the hub client's marker for a file that the repository does not have.
        """
        from huggingface_hub import try_to_load_from_cache

        with _translate_hub_errors(self.repository_id):
            return try_to_load_from_cache(self.repository_id, file_name, revision=self._revision)

    def _download_file(self, file_name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        with _translate_hub_errors(self.repository_id), cap_timeouts():
            try:
                return Path(hf_hub_download(self.repository_id, file_name, revision=self._revision))
            except errors.LocalEntryNotFoundError:
                # This subclass of EntryNotFoundError means that the hub is unreachable.
                raise
            except errors.EntryNotFoundError:
                return None

    def _verify_and_pin_revision(self, path: Path) -> Path:
        """Verify any pinned checksum of `path`, and pin later downloads to its commit."""
        expected_sha256 = _PINNED_SHA256.get((self.repository_id.lower(), path.name))
        if expected_sha256 and hashlib.sha256(path.read_bytes()).hexdigest() != expected_sha256:
            raise UserError(
                f"{path} is not the file that this release was tested with: its SHA-256 checksum "
                "differs. Delete it to download it again, or pass its path to skip this check."
            )
        self._revision = path.parent.name  # the cache directory is named after the commit
        return path
