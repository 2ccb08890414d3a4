"""Draws boxes and text labels, with a line width and font size proportional to the image size."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_PALETTE = ("#0072b2", "#d55e00", "#007f5f", "#a8457f", "#7a5c00", "#5548c8")
_MIN_LONGER_SIDE_PIXELS = 320


class Annotation(NamedTuple):
    """The label and boxes of one person.

    Attributes:
        text: The label. It is drawn above the first box, or at the top left if there is no box.
        boxes: Boxes as x0, y0, x1, y1 in pixels.
        color_index: An index into the palette, modulo its length.
    """

    text: str
    boxes: Sequence[Sequence[float]]
    color_index: int


@functools.lru_cache(16)
def _load_font(size: int) -> Any:
    return ImageFont.load_default(size)


def _get_color(annotation: Annotation) -> str:
    return _PALETTE[annotation.color_index % len(_PALETTE)]


def draw_annotations(
    image: np.ndarray, annotations: Sequence[Annotation], enlarge: bool = True
) -> np.ndarray:
    """Return an annotated, read-only copy of an image.

    Args:
        image: RGB uint8 [height, width, 3].
        annotations: The boxes and labels to draw.
        enlarge: Whether to first upscale a small image by an integer factor, so that its longer
            side has at least 320 pixels.
    """
    scale = math.ceil(_MIN_LONGER_SIDE_PIXELS / max(image.shape[:2])) if enlarge else 1
    canvas = Image.fromarray(image)
    if scale > 1:
        scaled_size = canvas.width * scale, canvas.height * scale
        canvas = canvas.resize(scaled_size, Image.Resampling.BICUBIC)
    font_size = max(14, round(max(canvas.size) / 45))
    line_width = max(2, font_size // 7)
    draw = ImageDraw.Draw(canvas)
    for annotation in annotations:
        for box in annotation.boxes:
            scaled_box = [coordinate * scale for coordinate in box]
            draw.rectangle(scaled_box, outline=_get_color(annotation), width=line_width)
    _draw_labels(canvas, annotations, scale, font_size)  # last, so that no box covers a label
    return np.asarray(canvas)


def _draw_labels(
    canvas: Image.Image, annotations: Sequence[Annotation], scale: int, font_size: int
) -> None:
    draw = ImageDraw.Draw(canvas)
    font = _load_font(font_size)
    padding = font_size // 4
    label_boxes: list[tuple[float, ...]] = []
    for annotation in annotations:
        width = draw.textlength(annotation.text, font) + 2 * padding
        height = font_size + 2 * padding
        anchor_x, anchor_y = annotation.boxes[0][:2] if annotation.boxes else (0, 0)
        x = max(min(anchor_x * scale, canvas.width - width), 0)
        y = min(max(anchor_y * scale - height, 0), canvas.height - height)
        for left, top, right, bottom in sorted(label_boxes, key=lambda box: box[1]):
            if x < right and left < x + width and y < bottom and top < y + height:
                y = bottom  # move below the label that this one would overlap
        label_box = x, y, x + width, y + height
        label_boxes.append(label_box)
        draw.rectangle(label_box, fill=_get_color(annotation))
        draw.text((x + padding, y + height / 2), annotation.text, "white", font, anchor="lm")
