"""Every name in `mivolo_jax.__all__` is documented, including its parameters and fields."""

import ast
import dataclasses
import inspect
import re
import textwrap

import flax.linen as nn
import pytest

import mivolo_jax as mj
from tests.support.files import REPOSITORY_ROOT


def get_source_docstring(definition):
    """Return the docstring in the source of a class or function, or "" if it has none.

    `__doc__` is unsuitable, because a dataclass without a docstring receives a generated one.
    """
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(definition))).body
    return ast.get_docstring(node) or ""


def list_parameter_names(definition):
    """Return the public fields of a dataclass, or the parameters of a function or constructor."""
    if dataclasses.is_dataclass(definition):
        names = [field.name for field in dataclasses.fields(definition)]
        if issubclass(definition, nn.Module):  # Flax adds these two fields to every module
            names = [name for name in names if name not in ("parent", "name")]
    elif inspect.isclass(definition) and issubclass(definition, Exception):
        names = []
    else:
        names = list(inspect.signature(definition).parameters)
    return [name for name in names if not name.startswith("_")]


def find_undocumented_parameters(definition):
    """Return the parameters that neither have a `name:` entry nor appear in backticks."""
    docstring = get_source_docstring(definition)
    if inspect.isclass(definition) and not dataclasses.is_dataclass(definition):
        constructor = vars(definition).get("__init__")
        docstring += "\n" + (getattr(constructor, "__doc__", None) or "")
    entry_names = re.findall(r"^\s*([\w*]+(?:, [\w*]+)*):", docstring, re.MULTILINE)
    code_spans = re.findall(r"`([^`]+)`", docstring)
    documented_names = set(re.findall(r"\w+", " ".join(entry_names + code_spans)))
    return [name for name in list_parameter_names(definition) if name not in documented_names]


@pytest.mark.parametrize("name", mj.__all__)
def test_public_name_has_docstring_that_covers_its_parameters(name):
    definition = getattr(mj, name)
    assert get_source_docstring(definition)
    assert find_undocumented_parameters(definition) == []


@pytest.mark.parametrize("name", mj.__all__)
def test_public_name_is_in_api_reference(name):
    assert f"`mj.{name}" in (REPOSITORY_ROOT / "docs/api.md").read_text()


def test_generated_dataclass_docstring_is_not_accepted():
    @dataclasses.dataclass
    class Undocumented:
        width: int

    assert Undocumented.__doc__
    assert get_source_docstring(Undocumented) == ""
    assert find_undocumented_parameters(Undocumented) == ["width"]


def test_parameter_name_without_backticks_is_not_accepted():
    def resize_image(image, width, height):
        """Resize an image to `width`.

        Args:
            height: The output height.
        """

    assert find_undocumented_parameters(resize_image) == ["image"]
