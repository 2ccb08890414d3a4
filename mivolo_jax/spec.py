"""`Spec`, the description that is stored with a model: architecture, preprocessing and outputs.

A "view" is one named image input of a model, such as "face" or "body". A "spectrum" is the type of
camera that an image comes from, "visible" or "thermal".

BEFiT is a model family that predicts attributes, such as age and weight, from visible and thermal
face images.

The dataclass field names are keys in checkpoints, and pickles store the path of this module, so
neither can be renamed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from mivolo_jax.age_intervals import Calibration
from mivolo_jax.errors import UserError
from mivolo_jax.migration import migrate_spec

DEFAULT_MODEL = "iitolstykh/mivolo_v2"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
IMPLEMENTATIONS = ("auto", "xla", "triton")
GENDERS = ("male", "female")
SPECTRA = ("visible", "thermal")
# Keys of prediction rows and of batches, which therefore cannot be output names.
RESERVED_NAMES = (
    "image",
    "frame",
    "time",
    "track",
    "class",
    "classes",
    "face_box",
    "body_box",
    "face",
    "body",
    "visible",
    "thermal",
    "present",
    "face_score",
    "body_score",
    "age_interval",
    "age_low",
    "age_high",
)


def _check_choice(value: Any, field_name: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UserError(f"{field_name} is {value!r}. Choose from: {', '.join(choices)}.")


class Architecture:
    """Base class of the frozen dataclass that holds a model family's hyperparameters.

    The fields of a subclass must be JSON scalars or tuples of them.

    Attributes:
        family: The name that identifies the subclass in checkpoints.
        image_size: The input height and width, in pixels.
        outputs: The number of logits, or 0 for a model without a head.
    """

    family: ClassVar[str]
    image_size: Any
    outputs: Any

    @property
    def views(self) -> tuple[str, ...]:
        """The input names, or an empty tuple if the model takes a single image."""
        return ()

    @property
    def targets(self) -> tuple[Target, ...]:
        """The outputs, if the architecture fixes them, as BEFiT does. Otherwise empty."""
        return ()

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dict."""
        return dataclasses.asdict(self)  # type: ignore[call-overload]

    @classmethod
    def from_json(cls, fields: dict[str, Any], families: Mapping[str, type[Architecture]]) -> Self:
        """Invert `to_json`.

        Args:
            fields: The stored fields.
            families: The architecture classes by family name, for nested architectures.
        """
        return cls(**_convert_lists_to_tuples(fields))


@dataclass(frozen=True)
class VoloArchitecture(Architecture):
    """The hyperparameters of VOLO and MiVOLO.

    Attributes:
        outlookers: The number of Outlooker blocks.
        stages: The number of transformer blocks in each stage. Only the sum affects the model; the
            grouping determines the PyTorch parameter names.
        widths: The channel counts of the Outlooker blocks and of the transformer blocks.
        heads: The attention head counts, in the same order.
        mlp_ratio: The hidden width of each MLP, as a multiple of the block's width.
        stem_width: The channel count of the convolutional stem.
        image_size: The input height and width in pixels, a multiple of 16.
        outputs: The number of logits.
        two_views: Whether the model is MiVOLO, which fuses a face crop and a body crop.
    """

    family: ClassVar[str] = "volo"
    outlookers: int
    stages: tuple[int, ...]
    widths: tuple[int, int]
    heads: tuple[int, int]
    mlp_ratio: int = 3
    stem_width: int = 64
    image_size: int = 224
    outputs: int = 1000
    two_views: bool = False

    def __post_init__(self) -> None:
        if self.image_size <= 0 or self.image_size % 16:
            raise UserError(
                f"VOLO's image_size must be a positive multiple of 16, not {self.image_size}."
            )
        if any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise UserError(f"widths={self.widths} must be divisible by heads={self.heads}.")

    @property
    def views(self) -> tuple[str, ...]:
        """The input names of MiVOLO, or an empty tuple for VOLO."""
        return ("face", "body") if self.two_views else ()


@dataclass(frozen=True)
class BeitArchitecture(Architecture):
    """The hyperparameters of BEiT, ViT and DINOv2. The defaults describe BEiT-Base.

    Attributes:
        width: The channel count of each token.
        layers: The number of transformer blocks.
        heads: The number of attention heads.
        mlp_width: The hidden width of each MLP.
        patch: The patch height and width, in pixels.
        image_size: The input size in pixels for which the position tables are stored.
        outputs: The number of logits, or 0 for an encoder without a head.
        epsilon: The epsilon of the layer norms.
        relative_bias: "layer" for a relative position bias table per block, "shared" for one table
            in total, or "none".
        absolute_positions: Whether absolute position embeddings are added to the tokens.
        key_bias: Whether the key projection has a bias.
        layer_scale: Whether the residual branches have a learned per-channel scale.
        pooling: The embedding: "mean" for the mean of the patch tokens, "class" for the class
            token, or "both" for their concatenation.
        registers: The number of register tokens, which follow the class token and have no position.
        class_position: Whether the absolute position embeddings include one for the class token.
        position_resizing: The interpolation of the absolute position embeddings for another input
            size: "cubic" or "antialiased".
    """

    family: ClassVar[str] = "beit"
    width: int = 768
    layers: int = 12
    heads: int = 12
    mlp_width: int = 3072
    patch: int = 16
    image_size: int = 224
    outputs: int = 0
    epsilon: float = 1e-12
    relative_bias: str = "layer"
    absolute_positions: bool = False
    key_bias: bool = False
    layer_scale: bool = True
    pooling: str = "mean"
    registers: int = 0
    class_position: bool = True
    position_resizing: str = "cubic"

    def __post_init__(self) -> None:
        _check_choice(self.position_resizing, "position_resizing", ("cubic", "antialiased"))
        if self.registers and self.relative_bias != "none":
            raise UserError(
                f"registers={self.registers} requires relative_bias='none', not "
                f"{self.relative_bias!r}: the bias table has no entries for register tokens."
            )
        _check_choice(self.relative_bias, "relative_bias", ("layer", "shared", "none"))
        _check_choice(self.pooling, "pooling", ("mean", "class", "both"))
        if self.heads < 1 or self.width % self.heads:
            raise UserError(f"width={self.width} must be divisible by heads={self.heads}.")


@dataclass(frozen=True)
class Trait:
    """One attribute that BEFiT predicts, with a regression or classification head per spectrum.

    Attributes:
        name: The output name, such as "age".
        spectra: The spectra that have a head for this trait.
        classes: The class names, or an empty tuple for regression.
        alpha: The fusion weight of the visible spectrum, in [0, 1]. Thermal has `1 - alpha`.
        hidden: The width of each head's hidden layer, or 0 for no hidden layer.
    """

    name: str
    spectra: tuple[str, ...]
    classes: tuple[str, ...] = ()
    alpha: float = 0.5
    hidden: int = 64

    @property
    def output_count(self) -> int:
        """The number of output columns of each head."""
        return self.target.logit_count

    @property
    def target(self) -> Target:
        """The definition of this trait as a model output."""
        return Target(self.name, "scores" if self.classes else "quantity", self.classes)


@dataclass(frozen=True)
class BefitArchitecture(Architecture):
    """The hyperparameters of BEFiT: one encoder per spectrum, and heads on their embeddings.

    Attributes:
        spectra: The inputs, in order: "visible", "thermal" or both.
        encoder: The architecture of each encoder.
        traits: The outputs, in order.
    """

    family: ClassVar[str] = "befit"
    spectra: tuple[str, ...]
    encoder: Architecture
    traits: tuple[Trait, ...]

    @property
    def views(self) -> tuple[str, ...]:
        """The input names, one per spectrum."""
        return self.spectra

    @property
    def targets(self) -> tuple[Target, ...]:
        """The output definitions, one per trait."""
        return tuple(trait.target for trait in self.traits)

    def to_json(self) -> dict[str, Any]:
        """Return the fields and the encoder's family name as a JSON-serializable dict."""
        return dataclasses.asdict(self) | {"encoder_family": self.encoder.family}

    @classmethod
    def from_json(cls, fields: dict[str, Any], families: Mapping[str, type[Architecture]]) -> Self:
        """Invert `to_json`: parse `fields`, with the encoder's class taken from `families`."""
        encoder_family = fields.get("encoder_family", "beit")
        encoder = _parse_architecture(encoder_family, fields["encoder"], families)
        traits = tuple(Trait(**_convert_lists_to_tuples(trait)) for trait in fields["traits"])
        return cls(tuple(fields["spectra"]), encoder, traits)


# The positional arguments of `VoloArchitecture` are outlookers, stages, widths and heads.
VARIANTS: dict[str, VoloArchitecture | BeitArchitecture] = {
    "d1": VoloArchitecture(4, (4, 8, 2), (192, 384), (6, 12)),
    "d2": VoloArchitecture(6, (4, 10, 4), (256, 512), (8, 16)),
    "d3": VoloArchitecture(8, (8, 16, 4), (256, 512), (8, 16)),
    "d4": VoloArchitecture(8, (8, 16, 4), (384, 768), (12, 16)),
    "d5": VoloArchitecture(12, (12, 20, 4), (384, 768), (12, 16), mlp_ratio=4, stem_width=128),
    "beit_base": BeitArchitecture(),
    "beit_large": BeitArchitecture(width=1024, layers=24, heads=16, mlp_width=4096),
}


def variant(name: str, variants: Mapping[str, Any] = VARIANTS, /, **overrides: Any) -> Any:
    """Return a published architecture, as in `variant("d1", two_views=True)`.

    Args:
        name: "d1" to "d5" for a `VoloArchitecture`, or "beit_base" or "beit_large" for a
            `BeitArchitecture`.
        variants: The architectures by name.
        overrides: Fields to replace.

    Raises:
        UserError: If `name` or a field name is unknown, or a value is invalid.
    """
    if name not in variants:
        raise UserError(f"Unknown variant {name!r}. Choose from: {', '.join(variants)}.")
    try:
        return dataclasses.replace(variants[name], **overrides)
    except TypeError as error:
        raise UserError(f"The variant {name!r} has no such field: {error}") from error


@dataclass(frozen=True)
class Preprocessing:
    """How an image is converted to a model input [size, size, 3].

    Attributes:
        size: The input height and width, in pixels.
        fit: "letterbox" preserves the aspect ratio and pads with black. "stretch" scales both sides
            to `resize`, and "crop" scales the shorter side to `resize`; both then crop the centre.
        resize: The side length in pixels before the centre crop. None means `size`.
        interpolation: The Pillow filter for "stretch" and "crop".
        mean: The RGB mean that is subtracted from pixels scaled to [0, 1].
        std: The RGB standard deviation by which they are then divided.
        round_offset: Whether the centre crop's offset is rounded, as in torchvision, instead of
            floored, as in transformers.
    """

    size: int
    fit: str = "letterbox"
    resize: int | None = None
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    round_offset: bool = False

    def __post_init__(self) -> None:
        _check_choice(self.fit, "fit", ("letterbox", "stretch", "crop"))
        _check_choice(self.interpolation, "interpolation", PILLOW_FILTERS)
        if not (len(self.mean) == len(self.std) == 3 and all(value > 0 for value in self.std)):
            raise UserError(
                f"mean={self.mean} and std={self.std} must each have 3 values, one per RGB "
                "channel, and std must be positive."
            )

    def with_size(self, size: int) -> Preprocessing:
        """Return a copy for inputs of `size` pixels, with `resize` scaled proportionally."""
        resize = self.resize * size // self.size if self.resize else None
        return dataclasses.replace(self, size=size, resize=resize)


@dataclass(frozen=True)
class AgeScale:
    """The normalization of the age output: years = logit * (max_age - min_age) + avg_age.

    Attributes:
        min_age: The minimum age of the training labels, in years.
        max_age: The maximum age, in years.
        avg_age: The age that a logit of 0 represents, in years.
    """

    min_age: float
    max_age: float
    avg_age: float

    def __post_init__(self) -> None:
        if not (-1000 < self.min_age < self.max_age < 1000 and abs(self.avg_age) < 1000):
            raise UserError(
                f"{self} is not a valid age scale: min_age must be below max_age, and all values "
                "must be years between -1000 and 1000."
            )

    @property
    def span(self) -> float:
        """`max_age - min_age`, in years."""
        return self.max_age - self.min_age


@dataclass(frozen=True)
class Target:
    """The definition of one named model output.

    Attributes:
        name: The output's key in predictions. The output of an image classifier is named "class".
        kind: "quantity" for regression, "classes" for mutually exclusive classes (softmax),
            "labels" for independent labels (sigmoid), or "scores" if the module already returns
            probabilities. With two classes, "scores" has one column, for the second class.
        classes: The class or label names, in column order.
        scale: For regression, the factor in `logit * scale + offset`.
        offset: For regression, the constant in that formula.
        floor: For regression, the minimum value, or None for no minimum.
        age_range: For the age output of a model in MiVOLO's format, the minimum and the maximum of
            its `AgeScale`. Otherwise empty.
        title: For regression, the output's label in the PyTorch config that it came from, or "".
        has_class_names: False if the names are unknown. `classes` is then "0", "1", and so on.
    """

    name: str
    kind: str = "quantity"
    classes: tuple[str, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    floor: float | None = None
    age_range: tuple[float, ...] = ()
    title: str = ""
    has_class_names: bool = True

    def __post_init__(self) -> None:
        _check_choice(self.kind, "kind", ("quantity", "classes", "labels", "scores"))

    @property
    def label_key(self) -> str:
        """The key of this output's labels in a batch."""
        return "label" if self.name == "class" else self.name

    @property
    def logit_count(self) -> int:
        """The number of logit columns that this output occupies."""
        if self.kind == "scores" and len(self.classes) == 2:
            return 1
        return len(self.classes) or 1

    def without_export_fields(self) -> Target:
        """Return a copy with the defaults for the fields that only exports need, not decoding."""
        return dataclasses.replace(self, age_range=(), title="", has_class_names=True)


def make_age_outputs(age_scale: AgeScale, has_gender: bool = True) -> tuple[Target, ...]:
    """Return the outputs of a model in MiVOLO's format: gender if `has_gender`, and then age."""
    age_output = Target(
        "age",
        scale=age_scale.span,
        offset=age_scale.avg_age,
        floor=0.0,
        age_range=(age_scale.min_age, age_scale.max_age),
    )
    return (Target("gender", "classes", GENDERS), age_output) if has_gender else (age_output,)


def make_class_output(class_count: int, names: Sequence[str] = (), kind: str = "classes") -> Target:
    """Return the output of an image classifier.

    Args:
        class_count: The number of logits.
        names: One name per logit, or empty if the names are unknown.
        kind: "classes" for mutually exclusive classes, or "labels" for independent ones.
    """
    classes = tuple(names or map(str, range(class_count)))
    return Target("class", kind, classes, has_class_names=bool(names))


@dataclass(frozen=True)
class Spec:
    """Everything that defines a model except its weights.

    Attributes:
        architecture: The hyperparameters of the module.
        preprocessing: The conversion from an image to an input.
        outputs: The definition of each output, in the order of the logits. By default, the outputs
            that the architecture defines, or else classes without names.
        origin: The name of the PyTorch state dict layout that the weights were converted from, such
            as "beit", or "".
        spectrum: The spectrum of the training images, "visible" or "thermal", or "" if unknown.
        rules: The name of the cropping rules that training applied to labelled boxes, a key of
            `vision.crops.CROP_RULES`. Evaluation uses the same rules.
        trim: Whether training cut off the black borders that remain in a body crop after other
            people are erased from it.
        calibration: The age intervals that `mivolo calibrate` fitted, or None.
    """

    architecture: Architecture
    preprocessing: Preprocessing
    outputs: tuple[Target, ...] = ()
    origin: str = ""
    spectrum: str = ""
    rules: str = "annotations"
    trim: bool = False
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        logit_count = _count_logits(self.architecture)
        if logit_count and not self.outputs:
            outputs = self.architecture.targets or (make_class_output(logit_count),)
            object.__setattr__(self, "outputs", outputs)
        column_count = sum(target.logit_count for target in self.outputs)
        if column_count != logit_count:
            raise UserError(
                f"outputs has {column_count} columns, but the model has {logit_count} logits."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "outputs" not in state:  # a pickle of checkpoint format 2 or earlier
            age_scale = state["age_scale"]
            stored_fields = state | {
                "age_scale": age_scale and dataclasses.asdict(age_scale),
                "targets": [dataclasses.asdict(target) for target in state.get("targets", ())],
            }
            state = migrate_spec(stored_fields, _count_logits(state["architecture"]))
            state["outputs"] = _parse_outputs(state["outputs"])
        self.__init__(**state)  # type: ignore[misc]

    @property
    def age_scale(self) -> AgeScale | None:
        """The normalization of the age output of a model in MiVOLO's format, or else None."""
        for target in self.outputs:
            if target.age_range:
                min_age, max_age = target.age_range
                return AgeScale(min_age, max_age, target.offset)
        return None

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each logit, as in a PyTorch config, or an empty tuple if there are none."""
        if self.task == "classes":
            return self.outputs[0].classes if self.outputs[0].has_class_names else ()
        return tuple(target.title for target in self.outputs if target.title)

    @property
    def output_slices(self) -> list[tuple[Target, slice]]:
        """Each output, paired with the slice of the logit columns that it occupies."""
        output_slices = []
        start = 0
        for target in self.outputs:
            output_slices.append((target, slice(start, start + target.logit_count)))
            start += target.logit_count
        return output_slices

    @property
    def task(self) -> str:
        """The type of model, as determined by its outputs.

        It is "age" for MiVOLO's age and gender outputs, "classes" for an image classifier, "traits"
        for any other named outputs, or "embedding" for a model without outputs.
        """
        if any(target.age_range for target in self.outputs):
            return "age"
        if not self.outputs:
            return "embedding"
        return "classes" if self.outputs[0].name == "class" else "traits"

    @property
    def spectra(self) -> tuple[str, ...]:
        """The spectra that the model was trained on, or an empty tuple if unknown."""
        if input_spectra := tuple(view for view in self.architecture.views if view in SPECTRA):
            return input_spectra
        return (self.spectrum,) if self.spectrum else ()

    @property
    def views(self) -> tuple[str, ...]:
        """The names of the model's inputs, in order."""
        if self.architecture.views:
            return self.architecture.views
        return ("face",) if self.task in ("age", "traits") else ("image",)

    def to_json(self) -> dict[str, Any]:
        """Return the fields and the family name as a JSON-serializable dict."""
        return {
            "family": self.architecture.family,
            **dataclasses.asdict(self),
            "architecture": self.architecture.to_json(),
            "calibration": self.calibration and self.calibration.to_json(),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any], families: Mapping[str, type[Architecture]]) -> Spec:
        """Invert `to_json`.

        Args:
            data: The stored spec, in any format version.
            families: The architecture classes by family name.
        """
        architecture = _parse_architecture(data["family"], data["architecture"], families)
        data = migrate_spec(data, _count_logits(architecture))
        calibration = data.get("calibration")
        return cls(
            architecture,
            Preprocessing(**_convert_lists_to_tuples(data["preprocessing"])),
            _parse_outputs(data["outputs"]),
            calibration=Calibration.from_json(calibration) if calibration else None,
            **{key: data[key] for key in ("origin", "spectrum", "rules", "trim") if key in data},
        )


def _count_logits(architecture: Architecture) -> int:
    if architecture.targets:
        return sum(target.logit_count for target in architecture.targets)
    return architecture.outputs


def _parse_outputs(outputs: Sequence[dict[str, Any]]) -> tuple[Target, ...]:
    return tuple(Target(**_convert_lists_to_tuples(target)) for target in outputs)


def _parse_architecture(
    family_name: str, fields: dict[str, Any], families: Mapping[str, type[Architecture]]
) -> Architecture:
    if family_name not in families:
        raise UserError(
            f"The model family {family_name!r} is not registered. Before loading the model, import "
            "the module that calls mj.register_family for it."
        )
    return families[family_name].from_json(fields, families)


def _convert_lists_to_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
