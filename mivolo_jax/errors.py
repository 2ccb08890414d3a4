"""Exceptions for problems that the user can fix, as opposed to bugs."""

import importlib
from types import ModuleType


class UserError(ValueError):
    """Invalid input. The message names the parameter or file, the cause and the fix."""


class UnreadableImage(UserError):
    """One image cannot be decoded. A caller that processes many images may skip it."""


def import_optional(module_name: str, extra_name: str) -> ModuleType:
    """Import and return an optional dependency.

    Args:
        module_name: The absolute module name.
        extra_name: The pip extra that installs the module, for the error message.

    Raises:
        UserError: If the import fails.
    """
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"This feature requires the '{extra_name}' extra ({error}). "
            f'In your clone of mivolo_jax, run: pip install ".[{extra_name}]"'
        ) from error
