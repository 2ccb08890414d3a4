"""The registry of data set layouts.

A *layout* is an arrangement of images and labels on disk: either that of a public data set as it is
distributed, or one of the generic formats `csv` and `folder`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from mivolo_jax.data.readers import annotated_layouts, directory_layout, file_name_layouts
from mivolo_jax.data.readers.reader_interface import ReadRequest, ReadResult


@dataclass(frozen=True)
class LayoutReader:
    """The reader function of one layout, and the options that it supports.

    Attributes:
        read_rows: Reads the image names and labels, without decoding any image.
        supports_annotations: Whether the caller can specify annotation files.
        supports_gender_codes: Whether the caller can specify the meaning of numeric genders.
    """

    read_rows: Callable[[ReadRequest], ReadResult]
    supports_annotations: bool = True
    supports_gender_codes: bool = False


LAYOUTS = {
    "csv": LayoutReader(annotated_layouts.read_csv, supports_gender_codes=True),
    "lagenda": LayoutReader(annotated_layouts.read_lagenda, supports_gender_codes=True),
    "imdb": LayoutReader(annotated_layouts.read_imdb, supports_gender_codes=True),
    "utkface": LayoutReader(file_name_layouts.read_utkface),
    "fairface": LayoutReader(annotated_layouts.read_fairface, supports_gender_codes=True),
    "adience": LayoutReader(annotated_layouts.read_adience, supports_gender_codes=True),
    "agedb": LayoutReader(file_name_layouts.read_agedb),
    "cacd": LayoutReader(file_name_layouts.read_cacd),
    "celeba": LayoutReader(annotated_layouts.read_celeba),
    "folder": LayoutReader(directory_layout.read_class_directories, supports_annotations=False),
}
