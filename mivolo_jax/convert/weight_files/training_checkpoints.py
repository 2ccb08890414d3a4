"""Finding the weights and the settings in a PyTorch checkpoint, from a file or in memory.

A checkpoint can have two sets of weights: the "raw" weights that the optimizer updates, and the
"averaged" weights, which are their exponential moving average (EMA) or stochastic weight average
(SWA). The settings are all the other entries, such as the training arguments.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mivolo_jax.convert.weight_files.saved_objects import (
    get_attributes,
    is_module,
    is_tensor,
    iterate_modules,
    to_plain_data,
)
from mivolo_jax.errors import UserError

logger = logging.getLogger(__name__)

# The keys under which training checkpoints store their weights, in order of preference.
_AVERAGED_KEYS = (
    "state_dict_ema",
    "model_ema",
    "ema",
    "ema_state_dict",
    "ema_model",
    "ema_model_state_dict",
    "model_ema_state_dict",
    "swa_model",
    "swa_state_dict",
    "swa_model_state_dict",
    "averaged_model",
)
RAW_KEYS = ("state_dict", "model", "model_state_dict", "module")
# Lightning's WeightAveraging stores the raw weights under this key and the average in "state_dict".
_LIGHTNING_RAW_KEY = "current_model_state"
# The buffer in which `torch.optim.swa_utils.AveragedModel` counts its updates.
AVERAGE_COUNTER_NAME = "n_averaged"
# The keys under which checkpoints store the training arguments. A later key takes precedence.
_ARGUMENT_KEYS = ("cfg", "config", "hparams", "hyper_parameters", "train_args", "args")
# Nested dicts in the training arguments, whose entries are moved to the top level of the arguments.
_ARGUMENT_SECTIONS = ("model", "data")


def select_weights(checkpoint: Any, source_name: object, choice: str | None) -> Any:
    """Select the averaged or the raw weights of a checkpoint.

    Args:
        checkpoint: A training checkpoint, a state dict or a module.
        source_name: The path or a description of `checkpoint`, for messages.
        choice: "averaged", "raw", or None for the averaged weights if there are any.

    Returns:
        A state dict or a module.

    Raises:
        UserError: If `checkpoint` does not have the chosen weights.
    """
    weights_by_choice = _find_weights_by_choice(checkpoint)
    check_weights_choice(choice, weights_by_choice.keys(), source_name)
    choice = choice or ("averaged" if "averaged" in weights_by_choice else "raw")
    key, weights = weights_by_choice[choice]
    if len(weights_by_choice) > 1:
        logger.info("%s: using the %s weights under the key %s", source_name, choice, key)
    return weights


def check_weights_choice(
    choice: str | None, available_choices: Collection[str], source_name: object
) -> None:
    """Raise `UserError` unless `choice` is None or is one of `available_choices`."""
    if choice is None or choice in available_choices:
        return
    description = "only averaged weights" if choice == "raw" else "no weights marked as averaged"
    raise UserError(
        f"{source_name} stores {description}. Remove weights={choice!r} in Python, or --weights "
        f"{choice} on the command line."
    )


def _find_weights_by_choice(checkpoint: Any) -> dict[str, tuple[str, Any]]:
    """Map "averaged" and "raw", if `checkpoint` has such weights, to (checkpoint key, weights)."""
    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    averaged_keys: Sequence[str] = _AVERAGED_KEYS
    raw_keys: Sequence[str] = RAW_KEYS
    if _has_weights(entries.get(_LIGHTNING_RAW_KEY)):
        averaged_keys, raw_keys = ("state_dict",), (_LIGHTNING_RAW_KEY,)
    weights_by_choice = {}
    for choice, keys in (("averaged", averaged_keys), ("raw", raw_keys)):
        for key in keys:
            if _has_weights(entries.get(key)):
                weights_by_choice[choice] = (key, entries[key])
                break
    if "averaged" in weights_by_choice:
        return weights_by_choice
    # With no key for averaged weights, they may still be inside the module or the state dict.
    key, weights = weights_by_choice.get("raw", ("", checkpoint))
    if AVERAGE_COUNTER_NAME in get_attributes(weights).get("_buffers", {}):
        return {"averaged": (key, weights)}
    if is_module(weights) or not isinstance(weights, Mapping):
        return {"raw": (key, weights)}
    return _split_state_dict(key, weights)


def _split_state_dict(key: str, state_dict: Mapping[Any, Any]) -> dict[str, tuple[str, Any]]:
    """Split `state_dict` into averaged and raw weights by a name prefix such as "ema."."""
    if AVERAGE_COUNTER_NAME in state_dict:
        return {"averaged": (key, state_dict)}
    for prefix in _AVERAGED_KEYS:
        averaged_tensors = {
            name: tensor
            for name, tensor in state_dict.items()
            if str(name).startswith(f"{prefix}.")
        }
        if averaged_tensors:
            raw_tensors = {
                name: tensor for name, tensor in state_dict.items() if name not in averaged_tensors
            }
            weights_by_choice = {"averaged": (f"{key}.{prefix}".lstrip("."), averaged_tensors)}
            if _has_weights(raw_tensors):
                weights_by_choice["raw"] = (key, raw_tensors)
            return weights_by_choice
    return {"raw": (key, state_dict)}


def _has_weights(value: Any) -> bool:
    return is_module(value) or (isinstance(value, Mapping) and any(map(is_tensor, value.values())))


def extract_settings(checkpoint: Any, weights: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Collect the settings that are stored with a model's weights.

    Args:
        checkpoint: A training checkpoint, a state dict or a module.
        weights: The result of `select_weights` for `checkpoint`.

    Returns:
        The values of `TensorFile.settings` and `TensorFile.config`.
    """
    config = _extract_module_config(weights) if is_module(weights) else {}
    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    is_state_dict = weights is checkpoint
    settings = to_plain_data(
        {
            key: value
            for key, value in entries.items()
            if not (key in (*_AVERAGED_KEYS, *RAW_KEYS) and _has_weights(value))
            and not (is_state_dict and is_tensor(value))
        }
    )
    merged_arguments: dict[str, Any] = {}
    for key in _ARGUMENT_KEYS:
        training_arguments = _pop_section(settings, key)
        for section_name in _ARGUMENT_SECTIONS:
            merged_arguments |= _pop_section(training_arguments, section_name)
        merged_arguments |= training_arguments
    settings["args"] = merged_arguments
    if legacy_config := _pop_section(settings, "default_cfg"):  # older timm versions use this key
        settings.setdefault("pretrained_cfg", legacy_config)
    return config | settings, config


def _pop_section(settings: dict[str, Any], key: str) -> dict[str, Any]:
    """Remove and return a copy of `settings[key]` if it is a dict, and otherwise return {}."""
    return dict(settings.pop(key)) if isinstance(settings.get(key), dict) else {}


def _extract_module_config(root: Any) -> dict[str, Any]:
    """Return the equivalent of a config.json for the module `root`, which may be a wrapper."""
    attributes_per_module = [get_attributes(module) for _, module in iterate_modules(root)]
    for attributes in attributes_per_module:
        transformers_config: Any = attributes.get("config")
        if hasattr(transformers_config, "to_dict"):
            return to_plain_data(transformers_config.to_dict())
        if "id2label" in get_attributes(transformers_config):  # an unpickled config has no to_dict
            return to_plain_data(transformers_config)

    config: dict[str, Any] = {"model_args": {}}
    for attributes in attributes_per_module:
        if timm_config := attributes.get("pretrained_cfg") or attributes.get("default_cfg"):
            pretrained_config = to_plain_data(timm_config)
            pooling = attributes.get("global_pool") or attributes["_modules"].get("global_pool")
            config = {
                "architecture": pretrained_config.get("architecture"),
                "pretrained_cfg": pretrained_config,
                "model_args": to_plain_data(attributes.get("_model_args", {})),
                "global_pool": to_plain_data(get_attributes(pooling).get("pool_type", pooling)),
            }
            # This argument is stale if timm's `reset_classifier` has changed the pooling.
            config["model_args"].pop("global_pool", None)
            break
    # The tensor shapes do not imply `num_heads` or `eps`, so read both from the last layers.
    for attributes in reversed(attributes_per_module):
        if "num_heads" in attributes:
            config["model_args"].setdefault("num_heads", to_plain_data(attributes["num_heads"]))
        if "normalized_shape" in attributes and "eps" in attributes:
            config.setdefault("layer_norm_eps", to_plain_data(attributes["eps"]))
    return config
