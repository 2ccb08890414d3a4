"""`AllowList`: the settings that one section of a weights file may have, and their values.

A section is a dict of settings stored with the weights, such as the config or training arguments.
Error messages start with a verb ("is a variant with ..."): the caller prepends the file's path.
"""

import fnmatch
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mivolo_jax.errors import UserError

_VALUE_FORMATTER = reprlib.Repr(maxlevel=2, maxstring=80, maxother=80)


@dataclass(frozen=True)
class AllowList:
    """The allowed settings of one section of a file. A setting that is None counts as absent.

    Attributes:
        supported_values: The supported values of each setting that changes the predictions, by
            name. Strings match in any letter case, and the number 3 also matches the list [3, 3].
        unchecked_names: Glob patterns, separated by whitespace, of the settings that may have any
            value, because the loader applies them, the tensor shapes imply them, or they do not
            affect inference.
    """

    supported_values: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    unchecked_names: str = ""

    def __or__(self, other: "AllowList") -> "AllowList":
        """Merge two allow-lists. For a setting that is in both, the values of `other` apply."""
        return AllowList(
            {**self.supported_values, **other.supported_values},
            f"{self.unchecked_names} {other.unchecked_names}",
        )

    def check_values(self, settings: Mapping[Any, Any], location: str) -> None:
        """Raise `UserError` if one of `settings` has an unsupported value.

        `location` names the section in the error message, as in "its config".
        """
        for name, supported_values in self.supported_values.items():
            value = settings.get(name)
            is_supported = any(_matches_value(value, expected) for expected in supported_values)
            if value is None or is_supported:
                continue
            expected_text = " or ".join(map(repr, supported_values)) or "no value"
            raise UserError(
                f"is a variant with {format_setting(name, value)} in {location}, which is not "
                f"supported; expected {expected_text}"
            )

    def find_unknown_names(self, settings: Mapping[Any, Any]) -> list[str]:
        """Return the names in `settings` that have a non-empty value and are not on this list."""
        patterns = self.unchecked_names.split()
        return [
            name
            for name, value in settings.items()
            if name not in self.supported_values
            and value not in (None, "", [], {})
            and not any(fnmatch.fnmatchcase(str(name), pattern) for pattern in patterns)
        ]

    def check_settings(self, settings: Mapping[Any, Any], location: str) -> None:
        """Like `check_values`, but also reject any setting that is not on this list."""
        self.check_values(settings, location)
        if unknown_names := self.find_unknown_names(settings):
            settings_text = ", ".join(
                format_setting(name, settings[name]) for name in unknown_names
            )
            raise UserError(
                f"has {settings_text} in {location}, whose effect on the predictions is unknown. "
                f"If there is no effect, {format_ignore_advice(unknown_names)}"
            )


def format_ignore_advice(names: Sequence[str]) -> str:
    """Return the error message clause that explains how to ignore the settings `names`."""
    return (
        f"pass ignore_settings={list(names)} to mj.load, or run `mivolo convert --ignore-settings "
        f"{','.join(map(str, names))}`"
    )


def format_value(value: Any) -> str:
    """Return a truncated `repr` of `value` for an error message."""
    return _VALUE_FORMATTER.repr(value)


def format_setting(name: Any, value: Any) -> str:
    """Return "name=value" for a message."""
    return f"{name}={format_value(value)}"


def _matches_value(actual: Any, expected: Any) -> bool:
    """Compare `actual` with `expected` by the rules of `AllowList.supported_values`."""
    if isinstance(actual, list | tuple):
        if isinstance(expected, list | tuple):
            return len(actual) == len(expected) and all(map(_matches_value, actual, expected))
        is_flat = not any(isinstance(element, list | tuple) for element in actual)
        if not actual or not is_flat:
            return False
        return all(_matches_value(element, expected) for element in actual)
    if isinstance(actual, str) and isinstance(expected, str):
        return actual.lower() == expected.lower()
    if isinstance(actual, float) and isinstance(expected, float):
        return math.isclose(actual, expected, rel_tol=1e-6)  # allows for storage as float32
    return bool(actual == expected)
