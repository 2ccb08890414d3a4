"""Comparing names that can be written in several Unicode forms.

macOS stores "é" as two code points (NFD), and most other systems store it as one (NFC).
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

# The soft hyphen, the zero-width space, direction marks, the word joiner and the byte order mark.
_INVISIBLE_CHARACTER_PATTERN = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")


def normalize_name(text: str) -> str:
    """Return the NFC form of `text`, for comparing case-sensitive names of files or classes."""
    return unicodedata.normalize("NFC", text)


def fold_identifier(text: str) -> str:
    """Return a comparison key for `text`, which is the name or identifier of a person.

    The key does not depend on letter case, Unicode form, character width, the kind of apostrophe,
    the kind and amount of whitespace, or invisible characters.
    """
    if not text.isascii():
        text = _INVISIBLE_CHARACTER_PATTERN.sub("", unicodedata.normalize("NFKC", text))
        text = text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return " ".join(normalize_name(text.casefold()).split())


def list_unicode_forms(text: str) -> list[str]:
    """Return `text`, followed by its NFC and NFD forms if they differ from it."""
    return list(dict.fromkeys([text, normalize_name(text), unicodedata.normalize("NFD", text)]))


def unify_unicode_forms(records: Iterable[Any]) -> None:
    """Give equivalent values of `label` and `columns` in `records` one Unicode form, in place.

    The form that occurs first is used. Converting to NFC would change `Dataset.fingerprint` and the
    class names of a data set that consistently uses NFD, so its training runs could not resume.
    """
    first_forms: dict[str, str] = {}

    def get_first_form(text: str) -> str:
        return first_forms.setdefault(normalize_name(text), text)

    for record in records:
        if not record.label.isascii():
            record.label = get_first_form(record.label)
        for column, text in record.columns.items():
            if not text.isascii():
                record.columns[column] = get_first_form(text)
