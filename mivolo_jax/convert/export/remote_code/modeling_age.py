"""An age model from mivolo_jax, for transformers' `AutoModel`.

A view is one input crop of a person: "face" or "body". The spec is a dict with the model's
architecture, preprocessing, outputs and calibration. In shapes, B is the batch size.
"""

import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from .backbones import ENCODERS, apply_dense
from .configuration_age import MivoloConfig
from .tensor_table import collect_tensors, register_tensors
from .volo import Volo


@dataclass
class AgeOutput(ModelOutput):
    """The predictions for a batch.

    For a person with no crop, every field except `logits` and `embedding` is NaN.

    Attributes:
        age: [B], in years.
        gender: The probabilities [B, 2] of male and female, or None if it is not predicted.
        age_interval: The lower and upper bounds [B, 2] in years, or None if the model is not
            calibrated. They are NaN for a combination of views that was not calibrated.
        traits: Any other outputs by name: values [B], or class probabilities [B, classes].
        logits: The output of the network's head, [B, outputs].
        embedding: The input of that head, [B, width].
    """

    age: Tensor | None = None
    gender: Tensor | None = None
    age_interval: Tensor | None = None
    traits: dict[str, Tensor] | None = None
    logits: Tensor | None = None
    embedding: Tensor | None = None


class MivoloModel(PreTrainedModel):
    """Estimates age, and any other outputs that it was trained for, from crops of people.

    Args:
        config: A config with the attributes that `MivoloConfig` describes.
    """

    config_class = MivoloConfig
    base_model_prefix = "mivolo"
    main_input_name = "pixel_values"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.spec = json.loads(config.mivolo_jax_spec)
        architecture = self.spec["architecture"]
        self.views = ("face", "body") if architecture.get("two_views") else ("face",)
        if self.spec["family"] != "volo":
            self.tensor_table = json.loads(config.mivolo_jax_tensors)
            register_tensors(self, self.tensor_table)
        elif hasattr(config, "pretrained_cfg"):  # in timm's format, the tensor names have no prefix
            self.mivolo = Volo(architecture)
        else:
            self.mivolo = nn.Sequential(OrderedDict(model=Volo(architecture)))
        self.post_init()

    def forward(self, pixel_values: Tensor) -> AgeOutput:
        """Run the model.

        Args:
            pixel_values: The image processor's output: [B, 3, size, size], or for a model with two
                views [B, 6, size, size], face first. A black image is a missing crop.

        Returns:
            The predictions. All fields except `logits` and `embedding` are always float32.

        Raises:
            ValueError: If `pixel_values` has another shape, or is not floating-point.
        """
        size = self.spec["preprocessing"]["size"]
        expected_shape = (3 * len(self.views), size, size)
        if pixel_values.shape[1:] != expected_shape or not pixel_values.is_floating_point():
            raise ValueError(
                f"pixel_values must be floats {['batch', *expected_shape]}, not "
                f"{pixel_values.dtype} {list(pixel_values.shape)}. Pass the output of "
                "AutoImageProcessor.from_pretrained(MODEL, trust_remote_code=True)."
            )
        logits, embedding = self._run_network(pixel_values.to(self.dtype))
        view_mask = self._find_present_views(pixel_values)
        valid_logits = logits.float().where(view_mask.any(1, keepdim=True), torch.nan)
        predictions = _decode_logits(self.spec["outputs"], valid_logits)
        age, gender = predictions.pop("age"), predictions.pop("gender", None)
        age_interval = self._compute_intervals(age, view_mask)
        return AgeOutput(age, gender, age_interval, predictions or None, logits, embedding)

    def _run_network(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.spec["family"] == "volo":
            return self.mivolo(images)
        tensors = collect_tensors(self, self.tensor_table)
        embedding = ENCODERS[self.spec["family"]](tensors, self.spec["architecture"], images)
        return apply_dense(tensors, "head", embedding), embedding

    def _find_present_views(self, pixel_values: Tensor) -> Tensor:
        """Return a mask [B, views] of the crops that are not entirely black."""
        preprocessing = self.spec["preprocessing"]
        mean = torch.tensor(preprocessing["mean"], device=pixel_values.device)
        std = torch.tensor(preprocessing["std"], device=pixel_values.device)
        # Casting to the dtype of `pixel_values` applies the same rounding as the inputs had.
        normalized_black = (-mean / std).to(pixel_values.dtype)
        channel_maxima = pixel_values.amax((2, 3)).unflatten(1, (len(self.views), 3))
        tolerance = 0.5 / 255 / std  # half of one 8-bit level, after normalization
        return (channel_maxima - normalized_black > tolerance).any(-1)

    def _compute_intervals(self, age: Tensor, view_mask: Tensor) -> Tensor | None:
        """Return age intervals [B, 2], from the calibration for each person's present views."""
        calibration = self.spec.get("calibration")
        if not calibration:
            return None
        intervals = age.new_full((len(age), 2), torch.nan)
        for view_names, offsets in calibration["views"].items():
            expected_mask = [view in view_names.split("+") for view in self.views]
            row_mask = (view_mask == view_mask.new_tensor(expected_mask)).all(1, keepdim=True)
            lower_bounds = age + _interpolate_linearly(age, offsets["ages"], offsets["lower"])
            upper_bounds = age + _interpolate_linearly(age, offsets["ages"], offsets["upper"])
            bounds = torch.stack([lower_bounds.clamp(min=0), upper_bounds], 1)
            intervals = torch.where(row_mask, bounds, intervals)
        return intervals


def _decode_logits(outputs: Sequence[Mapping[str, Any]], logits: Tensor) -> dict[str, Tensor]:
    """Return the values or class probabilities of each of the spec's `outputs`, by name."""
    logit_counts = [len(output["classes"]) or 1 for output in outputs]
    predictions = {}
    for output, output_logits in zip(outputs, logits.split(logit_counts, 1), strict=True):
        if output["classes"]:
            values = output_logits.softmax(1)
        else:
            values = output_logits[:, 0] * output["scale"] + output["offset"]
            if output["floor"] is not None:  # the minimum value, such as 0 for an age
                values = values.clamp(min=output["floor"])
        predictions[output["name"]] = values
    return predictions


def _interpolate_linearly(x: Tensor, knots: Sequence[float], values: Sequence[float]) -> Tensor:
    """Compute `numpy.interp(x, knots, values)` for increasing `knots`."""
    knot_tensor = x.new_tensor(knots)
    fractions = ((x[:, None] - knot_tensor[:-1]) / knot_tensor.diff()).clamp(0, 1)
    return values[0] + (fractions * x.new_tensor(values).diff()).sum(1)
