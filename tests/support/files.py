"""The repository's root directory, and functions that read and write small test files."""

import json
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]


def touch_files(directory, *names):
    """Create `directory` and an empty file at each relative path in `names`. Return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def write_table(path, *lines):
    """Write `lines` to the text file `path`, creating its directory. Return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def read_json_lines(path):
    """Return the records in the JSON Lines file `path`."""
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
