"""Sanitizing and escaping user-supplied text for a published Markdown page."""

import html
import re

_PATH_PATTERN = re.compile(
    r"""
    (?<![\w/%)\]])     # not inside text such as "kg/m2"
    (?:
        /(?!\w+>)      # an absolute path, but not an HTML end tag
      | ~\w*/          # a home directory
      | \.\.?[/\\]     # a path that starts with . or ..
      | [A-Za-z]:[/\\] # a Windows drive
      | \\\\           # a Windows network path
    )\S
    | ://              # a URL
    """,
    re.VERBOSE,
)
_MARKUP_PATTERN = re.compile(
    r"""
      [\\`*\[\]|~$\#]          # inline markup, a table cell separator, math or a heading
    | (?<![^\W_])_|_(?![^\W_]) # an underscore, unless it is between two letters or digits
    | (?<=www)\.               # the dot of "www.", which would start a link
    """,
    re.VERBOSE,
)


def sanitize_text(value: object) -> str:
    """Return `value` as one line of printable text, or a placeholder if it contains a path."""
    printable_text = "".join(char if char.isprintable() else " " for char in str(value))
    text = " ".join(printable_text.split())
    return "(path omitted)" if _PATH_PATTERN.search(text) else text


def escape_markdown(value: object) -> str:
    """Return Markdown that displays `sanitize_text(value)` literally, in a line or a table cell."""
    return html.escape(_MARKUP_PATTERN.sub(r"\\\g<0>", sanitize_text(value)), quote=False)
