"""Hints: user-supplied metadata for a weights file that does not store it."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from mivolo_jax.convert.weight_files.processors import NORMALIZATIONS
from mivolo_jax.errors import UserError
from mivolo_jax.spec import Spec


def get_attention_head_count(spec: Spec) -> int | None:
    """Return the number of heads in the transformer blocks of `spec`, or None if it has none."""
    heads = getattr(spec.architecture, "heads", None)
    # VOLO has two head counts: one for its Outlooker blocks, then one for its transformer blocks.
    return heads[-1] if isinstance(heads, tuple) else heads


@dataclass
class Hints:
    """The arguments of `mivolo_jax.load` that describe a weights file.

    Attributes:
        age_scale: (min, max, avg) in years. The predicted age is output * (max - min) + avg.
        classifier: Whether a model with one or three outputs is a classifier, not an age model.
        heads: The number of attention heads in the transformer blocks.
        normalization: The input's mean and standard deviation: "imagenet", or "half" for 0.5.
        ignore_settings: The names of settings in the file that do not affect its predictions.
    """

    age_scale: Sequence[float] | None = None
    classifier: bool = False
    heads: int | None = None
    normalization: str | None = None
    ignore_settings: Sequence[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.ignore_settings, str):
            self.ignore_settings = (self.ignore_settings,)
        self.ignore_settings = tuple(self.ignore_settings)
        if self.normalization not in (None, *NORMALIZATIONS):
            choices = " or ".join(NORMALIZATIONS)
            raise UserError(f"normalization must be {choices}, not {self.normalization!r}.")
        if self.age_scale is not None:
            if len(self.age_scale) != 3:
                raise UserError(f"age_scale must be (min, max, avg), not {self.age_scale}.")
            self.age_scale = tuple(map(float, self.age_scale))

    def check_applied(self, spec: Spec) -> None:
        """Raise `UserError` if a hint differs from the loaded `spec`, which means it was ignored.

        The message starts with a verb: the caller prepends the file's path.
        """
        head_count = get_attention_head_count(spec)
        age_scale = astuple(spec.age_scale) if spec.age_scale else None
        mean, std = spec.preprocessing.mean, spec.preprocessing.std
        if self.age_scale and self.age_scale != age_scale:
            hint_name, reason = "age_scale", "it is not an age model in MiVOLO's format"
        elif self.classifier and spec.task != "classes":
            hint_name, reason = "classifier", "its outputs are not class logits"
        elif self.heads and self.heads != head_count:
            hint_name, reason = "heads", f"it specifies {head_count or 'no'} attention heads"
        elif self.normalization and NORMALIZATIONS[self.normalization] != (mean, std):
            hint_name, reason = "normalization", f"it specifies mean={mean} and std={std}"
        else:
            return
        raise UserError(
            f"conflicts with the hint {hint_name}={getattr(self, hint_name)!r}: {reason}. Remove "
            "the hint"
        )
