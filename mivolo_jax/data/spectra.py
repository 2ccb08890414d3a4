"""Selecting the *spectrum*, visible or thermal, that a model receives from a pair of images."""

import dataclasses

from mivolo_jax.data.records import Dataset, SkippedRow
from mivolo_jax.errors import UserError
from mivolo_jax.spec import SPECTRA, Spec


def get_main_view(spec: Spec, spectrum: str | None) -> str:
    """Return the name of the model input that receives an unpaired image.

    Args:
        spec: The description of the model.
        spectrum: The image's spectrum, "visible" or "thermal", or None if unspecified.

    Returns:
        `spectrum` if the model has an input of that name, and otherwise its first input.

    Raises:
        UserError: The model does not support `spectrum`.
    """
    _check_spectrum(spec, spectrum)
    if spectrum is not None and spectrum in spec.views:
        return spectrum
    return spec.views[0]


def _check_spectrum(spec: Spec, spectrum: str | None) -> None:
    supported_spectra = spec.spectra or SPECTRA
    if spectrum is not None and spectrum not in supported_spectra:
        raise UserError(
            f"spectrum is {spectrum!r}, but this model has no {spectrum} encoder. It supports "
            f"{' and '.join(supported_spectra)} images."
        )


def select_input_spectrum(
    spec: Spec | None, requested_spectrum: str | None, source_name: object
) -> str:
    """Decide which image of a visible and thermal pair a model receives.

    Args:
        spec: The description of the model, or None if there is no model yet.
        requested_spectrum: "visible" or "thermal", or None to use the model's spectrum.
        source_name: The origin of the pairs, for error messages.

    Returns:
        "visible" or "thermal", or "" if the model receives both, each through its own encoder.

    Raises:
        UserError: The model does not support `requested_spectrum`, or neither argument specifies a
            spectrum.
    """
    model_spectra: tuple[str, ...] = ()
    if spec is not None:
        _check_spectrum(spec, requested_spectrum)
        model_spectra = spec.spectra
    if len(model_spectra) == 2:
        return "thermal" if requested_spectrum == "thermal" else ""
    if requested_spectrum:
        return requested_spectrum
    if model_spectra:
        return model_spectra[0]
    raise UserError(
        f"{source_name} has visible and thermal images, and the model does not declare a spectrum. "
        "Pass --spectrum on the command line, spectrum= in Python, or config.data.spectrum in "
        "training, with the value 'visible' or 'thermal'."
    )


def select_spectrum(dataset: Dataset, spec: Spec | None, requested_spectrum: str | None) -> Dataset:
    """Reduce the paired records of a data set to the one image that a model receives.

    Args:
        dataset: The data set.
        spec: As for `select_input_spectrum`.
        requested_spectrum: As for `select_input_spectrum`.

    Returns:
        A data set in which `Record.image` names the image in the selected spectrum. Records without
        such an image are skipped. If `dataset` has no thermal images, or the model receives both
        spectra, `dataset` is returned unchanged.
    """
    if not (dataset.has_record_list and any(record.thermal for record in dataset.records)):
        return dataset
    source_name = ", ".join(dataset.sources) or "The data"
    spectrum = select_input_spectrum(spec, requested_spectrum, source_name)
    if not spectrum:
        return dataset

    records = []
    skipped_rows = list(dataset.skipped)
    for record in dataset.records:
        image_name = record.thermal if spectrum == "thermal" else record.image
        if image_name:
            records.append(dataclasses.replace(record, image=image_name, thermal=""))
        else:
            skipped_rows.append(SkippedRow(record.files[0], record.line, f"no {spectrum} image"))
    if not records:
        raise UserError(f"{source_name} has no {spectrum} images.")
    return dataclasses.replace(dataset, records=records, skipped=skipped_rows)
