"""Assembling encoders and trait heads into the weights of one BEFiT model.

BEFiT has one face encoder per spectrum, and small heads that predict traits from the embeddings.
A *trait* is one predicted property, such as age or weight. A *spectrum* is "visible" or "thermal".
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from mivolo_jax.befit.embeddings import get_backbone_variables
from mivolo_jax.checkpoint import Weights
from mivolo_jax.errors import UserError
from mivolo_jax.models.befit import get_head_name
from mivolo_jax.spec import SPECTRA, BefitArchitecture, Preprocessing, Spec, Trait


def assemble_model(
    base_model: Weights | None,
    encoders: Mapping[str, Weights],
    heads: Sequence[tuple[Trait, Mapping[str, Any]]],
) -> Weights:
    """Return a BEFiT model with `encoders` and `heads`.

    Args:
        base_model: A BEFiT model to extend, or None. Its encoders and heads are retained, unless
            `encoders` or `heads` replaces them.
        encoders: The encoder of each spectrum.
        heads: Each new trait, with its head's parameters by spectrum.
    """
    encoder_architecture, preprocessing = _get_shared_encoder_config(base_model, encoders)
    variables: dict[str, dict[str, Any]] = {}
    traits: dict[str, Trait] = {}
    if base_model:
        base_architecture: Any = base_model.spec.architecture
        variables = {collection: dict(tree) for collection, tree in base_model.variables.items()}
        traits = {trait.name: trait for trait in base_architecture.traits}
    params = variables.setdefault("params", {})

    for spectrum, encoder in encoders.items():
        for collection, tree in get_backbone_variables(encoder).items():
            variables.setdefault(collection, {})[spectrum] = tree
    for trait, params_by_spectrum in heads:
        existing_trait = traits.get(trait.name, trait)
        traits[trait.name] = _merge_traits(existing_trait, trait)
        for spectrum, head_params in params_by_spectrum.items():
            params[get_head_name(trait.name, spectrum)] = head_params

    spectra = tuple(spectrum for spectrum in SPECTRA if spectrum in params)
    architecture = BefitArchitecture(spectra, encoder_architecture, tuple(traits.values()))
    origin = next(iter(encoders.values())).spec.origin
    return Weights(Spec(architecture, preprocessing, origin=origin), variables)


def _get_shared_encoder_config(
    base_model: Weights | None, encoders: Mapping[str, Weights]
) -> tuple[Any, Preprocessing]:
    """Return the headless architecture and the preprocessing, which all encoders must share."""
    encoder_configs = set()
    if base_model:
        base_architecture: Any = base_model.spec.architecture
        encoder_configs.add((base_architecture.encoder, base_model.spec.preprocessing))
    for spectrum, encoder in encoders.items():
        architecture: Any = encoder.spec.architecture
        if architecture.views:
            raise UserError(
                f"The {spectrum} encoder takes a face and a body crop, but a BEFiT encoder must "
                "take one image."
            )
        headless_architecture = dataclasses.replace(architecture, outputs=0)
        encoder_configs.add((headless_architecture, encoder.spec.preprocessing))
    if len(encoder_configs) > 1:
        raise UserError(
            "The visible and thermal encoders must have the same architecture and preprocessing, "
            f"but they have {' and '.join(sorted(map(str, encoder_configs)))}."
        )
    return encoder_configs.pop()


def _merge_traits(existing_trait: Trait, new_trait: Trait) -> Trait:
    """Return `new_trait`, extended by the spectra for which only `existing_trait` has a head."""
    retained_spectra = set(existing_trait.spectra) - set(new_trait.spectra)
    heads_match = (
        existing_trait.classes == new_trait.classes and existing_trait.hidden == new_trait.hidden
    )
    if retained_spectra and not heads_match:
        raise UserError(
            f"The model's {min(retained_spectra)} head for {new_trait.name!r} differs from the "
            "new head in its classes or hidden width. Train that trait on both spectra."
        )
    spectra = tuple(
        spectrum for spectrum in SPECTRA if spectrum in existing_trait.spectra + new_trait.spectra
    )
    return dataclasses.replace(new_trait, spectra=spectra)
