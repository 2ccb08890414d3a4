"""Loading a config file, and applying command-line overrides to it."""

import ast
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from mivolo_jax.convert.registry import list_variants
from mivolo_jax.errors import UserError
from mivolo_jax.files import PathLike
from mivolo_jax.training.config import default_config
from mivolo_jax.training.config.validation import ARCHITECTURE_PREFIX, check_config, check_key

# Matches --config.KEY=VALUE, --config.KEY[INDEX]=VALUE, --config.KEY and --noconfig.KEY.
_OVERRIDE_PATTERN = re.compile(
    r"--(?P<negation>no)?config\.(?P<key>[^=\[]*)[^=]*(?:=(?P<value>.*))?", re.DOTALL
)


def config(source: PathLike) -> ConfigDict:
    """Load a training config, to modify and pass to `mj.train`.

    Args:
        source: The name of a bundled config, such as "smoke", or the path of a Python file that
            defines `get_config()`.

    Returns:
        The config, locked so that setting an unknown key is an error.
    """
    return load_config(os.fspath(source), validate=False)


def list_bundled_configs() -> dict[str, Path]:
    """Return the paths of the bundled configs, by name."""
    install_directory = Path(__file__).parents[3]
    directory = install_directory / "mivolo_jax_configs"  # where a wheel installs them
    if not directory.is_dir():
        directory = install_directory / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.py"))}


def load_config(source: str, overrides: Sequence[str] = (), validate: bool = True) -> ConfigDict:
    """Return the result of a config file's `get_config()`, with overrides applied.

    Args:
        source: The name of a bundled config, or the path of a Python file.
        overrides: Command-line arguments of the form --config.KEY=VALUE.
        validate: Whether to call `check_config` on the result.
    """
    path = _resolve_config_path(source)
    overridden_keys, architecture_overrides, flag_arguments = [], {}, []
    for argument in overrides:
        if match := _OVERRIDE_PATTERN.fullmatch(argument):
            key = match["key"]
            check_key(key)
            # ml_collections overrides only existing keys, and the config file need not define the
            # architecture's fields, so those are applied separately.
            if key.startswith(ARCHITECTURE_PREFIX):
                name = key.removeprefix(ARCHITECTURE_PREFIX)
                text = match["value"]
                if text is None:
                    text = "False" if match["negation"] else "True"
                architecture_overrides[name] = _parse_architecture_value(name, text)
                continue
            overridden_keys.append(key)
        flag_arguments.append(argument)

    loaded_config = _parse_config_flags(path, flag_arguments)
    model_config = loaded_config.model
    _drop_replaced_model_settings(model_config, overridden_keys)
    model_config.architecture.unlock()
    with model_config.architecture.ignore_type():
        model_config.architecture.update(architecture_overrides)
    if validate:
        check_config(loaded_config, overridden_keys)
    return loaded_config


def _resolve_config_path(source: str) -> str:
    if Path(source).is_file():
        return source
    bundled_paths = list_bundled_configs()
    if source not in bundled_paths:
        raise UserError(
            f"The config file {source} does not exist. The bundled configs are: "
            f"{', '.join(bundled_paths)}."
        )
    return str(bundled_paths[source])


def _drop_replaced_model_settings(model_config: ConfigDict, overridden_keys: list[str]) -> None:
    """If the command line selects another model, drop the file's settings that cannot apply."""
    has_new_init = model_config.init and "model.init" in overridden_keys
    has_new_variant = "model.variant" in overridden_keys
    if has_new_init and not has_new_variant:
        model_config.variant = default_config().model.variant
    if has_new_init or has_new_variant:
        variant = None if model_config.init else list_variants().get(model_config.variant)
        fields = model_config.architecture.items()
        model_config.architecture = ConfigDict(
            {name: value for name, value in fields if hasattr(variant, name)}
        )


def _parse_architecture_value(name: str, text: str) -> Any:
    """Parse `text` to one of the types that the field `name` has in the registered variants."""
    variants = list_variants().values()
    default_values = [getattr(variant, name) for variant in variants if hasattr(variant, name)]
    field_types = {type(value) for value in default_values}
    if str in field_types:
        return text
    try:
        value = ast.literal_eval(text.capitalize() if bool in field_types else text)
    except (ValueError, SyntaxError):
        value = None
    if isinstance(value, list):
        value = tuple(value)
    elif type(value) is int and field_types == {tuple}:
        value = (value,)
    if type(value) not in field_types:
        raise UserError(
            f"config.{ARCHITECTURE_PREFIX}{name} is {text!r}. Expected a value such as "
            f"{default_values[0]!r}."
        )
    return value


def _parse_config_flags(path: str, overrides: Sequence[str]) -> ConfigDict:
    flag_values = flags.FlagValues()
    argv = ["train", f"--config={path}", *overrides]
    config_flags.DEFINE_config_file("config", flag_values=flag_values, sys_argv=argv)
    try:
        _program_name, *unparsed_arguments = flag_values(argv)
        if unparsed_arguments:
            raise UserError(
                f"The argument {unparsed_arguments[0]!r} is not of the form --config.KEY=VALUE."
            )
    except (flags.Error, AttributeError, KeyError, TypeError, OSError, SyntaxError) as error:
        # ml_collections wraps these exceptions in one another, and `str` would show nested reprs.
        message: object = error
        while isinstance(message, AttributeError | KeyError) and message.args:
            message = message.args[0]
        raise UserError(f"{path}: {' '.join(str(message).split())}") from error
    loaded_config = flag_values.config
    if not (
        isinstance(loaded_config, ConfigDict) and "architecture" in loaded_config.get("model", ())
    ):
        raise UserError(f"{path}: get_config() must start from default_config().")
    return loaded_config
