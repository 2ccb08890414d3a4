"""Build the documentation site in build/docs/site, and fail on a broken link or anchor.

The pages link to each other by their paths in the repository, so they are copied to
build/docs/pages in the same layout. The command and API references are generated there.
"""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import mivolo_jax
from mivolo_jax import cli

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
BUILD_DIRECTORY = REPOSITORY_ROOT / "build" / "docs"
SOURCE_PATTERNS = ("*.md", "docs/*.*", "examples/*.*")

# The public names that are not in `mivolo_jax.__all__`, relative to the package.
PUBLIC_SUBMODULE_NAMES = (
    "spec.variant",
    "spec.Spec",
    "spec.Architecture",
    "models.mivolo.MiVOLO",
    "models.volo.VOLO",
    "models.beit.BEiT",
    "models.resnet.ResNet",
    "models.vgg.VGG",
    "models.layers.classify",
    "models.ops.normalize",
    "models.ops.jit_for",
    "training.config.default_config",
    "training.config.paper_recipe",
    "training.config.befit_recipe",
    "training.config.baseline_recipe",
    "convert.family.TorchForm",
    "convert.torch_mivolo.build",
    "data.views.Views",
    "runtime.cache_compilations",
    "runtime.keep_freed_memory",
)


def copy_sources(pages_directory: Path) -> None:
    """Copy the Markdown pages, and the files that they link to, into `pages_directory`."""
    for pattern in SOURCE_PATTERNS:
        for source in REPOSITORY_ROOT.glob(pattern):
            if source.is_file():
                destination = pages_directory / source.relative_to(REPOSITORY_ROOT)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)


def capture_help(arguments: list[str]) -> str:
    """Return the output of `mivolo ARGUMENTS --help`."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.suppress(SystemExit):
        cli.main([*arguments, "--help"])
    if not output.getvalue():
        raise RuntimeError(f"mivolo printed no help for arguments={arguments}.")
    return output.getvalue()


def render_command_reference() -> str:
    """Return a Markdown page with the help text of every command's parser."""
    sections = ["# Command reference", f"```text\n{capture_help([])}```"]
    for command in cli.COMMANDS:
        sections.append(f"## mivolo {command}")
        sections.append(f"```text\n{capture_help([command])}```")
    return "\n\n".join(sections) + "\n"


def render_api_reference() -> str:
    """Return a Markdown page with an mkdocstrings directive for every public name."""
    sections = [
        "# API reference",
        "[Python API](../docs/api.md) gives an overview of these names.",
        "## Top level",
        *(f"::: mivolo_jax.{name}" for name in mivolo_jax.__all__),
        "## Submodules",
        *(f"::: mivolo_jax.{name}" for name in PUBLIC_SUBMODULE_NAMES),
    ]
    return "\n\n".join(sections) + "\n"


def find_broken_file_links(site_directory: Path) -> list[str]:
    """Return a message for each relative link in `site_directory` whose target does not exist.

    Zensical, the site generator, checks links to pages and anchors, but not to other files.
    """
    messages = []
    for page in sorted(site_directory.rglob("*.html")):
        for link in re.findall(r'(?:href|src)="([^"]+)"', page.read_text(encoding="utf-8")):
            url = urlsplit(link)
            is_relative = not url.scheme and not link.startswith("/")
            if is_relative and not (page.parent / unquote(url.path)).exists():
                messages.append(f"{page.relative_to(site_directory)}: {link} is not in the site.")
    return messages


def main() -> int:
    """Build the site from scratch, and return the exit status."""
    # argparse takes the width and colours of its help text from the environment.
    os.environ.update(COLUMNS="88", PYTHON_COLORS="0")

    shutil.rmtree(BUILD_DIRECTORY, ignore_errors=True)
    pages_directory = BUILD_DIRECTORY / "pages"
    copy_sources(pages_directory)
    reference_directory = pages_directory / "reference"
    reference_directory.mkdir()
    (reference_directory / "commands.md").write_text(render_command_reference(), encoding="utf-8")
    (reference_directory / "api.md").write_text(render_api_reference(), encoding="utf-8")

    shutil.copy(Path(__file__).with_name("zensical.toml"), BUILD_DIRECTORY)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    exit_status = subprocess.run(command, cwd=BUILD_DIRECTORY, check=False).returncode
    if exit_status:
        return exit_status

    broken_links = find_broken_file_links(BUILD_DIRECTORY / "site")
    for message in broken_links:
        print(message, file=sys.stderr)
    return 1 if broken_links else 0


if __name__ == "__main__":
    sys.exit(main())
