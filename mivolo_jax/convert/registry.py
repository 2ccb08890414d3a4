"""The registry of model families, such as VOLO and ResNet. `Family` describes each one.

A variant is a named set of hyperparameters within a family, such as "resnet50".
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn

from mivolo_jax.convert.families import beit, resnet, vgg, volo
from mivolo_jax.convert.family import Family, TorchForm
from mivolo_jax.errors import UserError
from mivolo_jax.models.befit import BEFiT, get_head_name
from mivolo_jax.models.precision import DType
from mivolo_jax.spec import Architecture, BefitArchitecture, Spec, variant


def _make_befit_constructor(befit_architecture: BefitArchitecture) -> Callable[..., nn.Module]:
    """Return a constructor for BEFiT, whose image encoder can be of any registered family."""
    encoder_architecture = befit_architecture.encoder

    def build_befit(architecture: Any, mean: Any, std: Any, dtype: DType) -> nn.Module:
        encoder_class = get_family(encoder_architecture).module(encoder_architecture)
        return BEFiT(architecture, mean, std, dtype, encoder=encoder_class)

    return build_befit


def _list_befit_head_paths(architecture: BefitArchitecture) -> list[str]:
    """Return one path per trait (predicted attribute) and spectrum (visible or thermal)."""
    return [
        get_head_name(trait.name, spectrum)
        for trait in architecture.traits
        for spectrum in trait.spectra
    ]


FAMILIES: list[Family] = [
    volo.FAMILY,
    beit.FAMILY,
    resnet.FAMILY,
    vgg.FAMILY,
    Family(BefitArchitecture, _make_befit_constructor, heads=_list_befit_head_paths),
]


def register_family(family: Family) -> None:
    """Add a model family, whose models then load, train and save like the built-in ones.

    A process must register a family before it loads one of that family's checkpoints.

    Args:
        family: The family to add. It replaces a registered family that has the same name, which
            is `family.architecture.family`.
    """
    name = family.architecture.family
    other_families = [existing for existing in FAMILIES if existing.architecture.family != name]
    FAMILIES[:] = [*other_families, family]


def get_family(architecture: Architecture) -> Family:
    """Return the family of `architecture`, or raise `UserError` if it is not registered."""
    for family in FAMILIES:
        if family.architecture.family == architecture.family:
            return family
    raise UserError(
        f"The model family {architecture.family!r} is not registered. Call mj.register_family "
        "for it first."
    )


def get_torch_form(spec: Spec) -> TorchForm:
    """Return the PyTorch conversion functions of the family of `spec`, or raise `UserError`."""
    if torch_form := get_family(spec.architecture).torch:
        return torch_form
    raise UserError(
        f"A {spec.architecture.family} model has no PyTorch equivalent. Export it as ONNX or "
        "StableHLO. For a BEFiT model, you can also use one of its encoders."
    )


def parse_spec(spec_json: dict[str, Any]) -> Spec:
    """Parse `spec_json`, the result of `Spec.to_json`, for any registered family."""
    architecture_classes = {family.architecture.family: family.architecture for family in FAMILIES}
    return Spec.from_json(spec_json, architecture_classes)


def list_variants() -> dict[str, Architecture]:
    """Return the named architectures of all registered families."""
    variants: dict[str, Architecture] = {}
    for family in FAMILIES:
        variants.update(family.variants)
    return variants


def make_variant(name: str, **changes: Any) -> Architecture:
    """Return the variant `name` of any registered family, with the fields in `changes` replaced."""
    return variant(name, list_variants(), **changes)
