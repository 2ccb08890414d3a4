"""Extracts and runs the code blocks in the documentation."""

import re
import shlex

from tests.support.commands import run_command
from tests.support.files import REPOSITORY_ROOT
from tests.support.runs import QUICK_CONFIG


def read_code_blocks(page, language):
    """Return the fenced blocks in `language` from the file `page` under docs/."""
    text = (REPOSITORY_ROOT / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def find_command(page, prefix, substring):
    """Return the only shell block of `page` that starts with `prefix` and contains `substring`."""
    # Remove the comment line that a block may start with.
    blocks = [re.sub(r"\A#.*\n", "", block) for block in read_code_blocks(page, "sh")]
    (command,) = [block for block in blocks if block.startswith(prefix) and substring in block]
    return command.strip()


def run_commands(page, substring):
    """Run the shell block of `page` that contains `substring`, in this process.

    The `smoke` config is replaced with `QUICK_CONFIG`, which trains faster.
    """
    (block,) = [text for text in read_code_blocks(page, "sh") if substring in text]
    for line in block.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "mivolo"
        arguments = [QUICK_CONFIG if argument == "smoke" else argument for argument in arguments]
        assert run_command(*arguments) == 0
