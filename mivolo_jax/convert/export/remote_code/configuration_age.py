"""The config class of an age model whose config.json is in MiVOLO's or timm's format."""

from typing import Any

from transformers import PreTrainedConfig


class MivoloConfig(PreTrainedConfig):
    """The keys of config.json, in MiVOLO's or timm's format.

    Attributes:
        mivolo_jax_spec: The architecture, preprocessing, outputs and calibration, as JSON text.
        mivolo_jax_tensors: The shape, dtype and Flax paths of each tensor, as JSON text. A VOLO
            or MiVOLO model does not have this attribute.
    """

    model_type = "mivolo"

    @classmethod
    def get_config_dict(cls, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        """Read config.json, without the `model_type` that transformers adds to a timm config."""
        settings, unused_options = super().get_config_dict(*arguments, **options)
        return _remove_model_type_for_timm(settings), unused_options

    def to_dict(self) -> dict[str, Any]:
        """Return the keys for config.json, in the same format as the original file."""
        return _remove_model_type_for_timm(super().to_dict())


def _remove_model_type_for_timm(settings: dict[str, Any]) -> dict[str, Any]:
    if "pretrained_cfg" in settings:  # only a timm config has this key
        settings.pop("model_type", None)
    return settings
