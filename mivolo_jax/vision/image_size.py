"""Reads the displayed size of an image file from its metadata."""

from mivolo_jax.errors import UnreadableImage
from mivolo_jax.files import PathLike
from mivolo_jax.vision import image_files
from mivolo_jax.vision.orientation import get_exif_orientation

ImageSize = tuple[int, int]  # (width, height) in pixels


def read_image_size(path: PathLike, page_index: int | None = None) -> ImageSize | None:
    """Return the size that `read_image` gives, after the EXIF orientation.

    No pixels are decoded, except in a PNG file, whose EXIF data can follow the pixel data.

    Args:
        path: The image file.
        page_index: The index of the page, from 0. It is ignored if the file has no such page.

    Returns:
        (width, height), or None if the file is unreadable. `read_image` reports the cause.
    """
    try:
        with image_files.open_image(path) as image:
            frame_indices = image_files.list_frame_indices(image)
            if page_index is None or page_index >= len(frame_indices):
                page_index = 0
            image.seek(frame_indices[page_index])
            # Pillow has already applied the orientation to the size of a TIFF.
            if get_exif_orientation(image).is_transposed and image.format != "TIFF":
                return image.height, image.width
            return image.size
    except UnreadableImage:
        return None
