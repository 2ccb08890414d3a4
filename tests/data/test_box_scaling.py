"""Boxes are converted to the pixels of their image, skipped, or rejected."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pyarrow import parquet

import mivolo_jax as mj
from mivolo_jax.data.csv import box_scaling, csv_layout
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.views import Views
from mivolo_jax.errors import UserError
from mivolo_jax.inference.io.box_files import list_box_file_inputs
from mivolo_jax.vision.boxes import is_outside_image
from mivolo_jax.vision.image_size import read_image_size
from tests.support.commands import run_command
from tests.support.files import read_json_lines, write_table
from tests.support.random_images import save_random_image
from tests.support.small_models import make_volo_spec

EXPECTED_BOX = (40, 60, 200, 150)  # (x0, y0, x1, y1) in an image of 400 by 300 pixels
LABEL_STUDIO_COLUMNS = "x,y,width,height,rotation,original_width,original_height"


def save_blank_image(path, size=(400, 300), orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", size).save(path, exif=exif)
    return path


def write_box_file(directory, columns, *rows, size=(400, 300)):
    """Write one image per row of box cells, and return the annotation file."""
    for index in range(len(rows)):
        save_blank_image(directory / f"{index}.jpg", size)
    lines = [f"{index}.jpg,30,{row}" for index, row in enumerate(rows)]
    return write_table(directory / "boxes.csv", f"file,age,{columns}", *lines)


def read_dataset_face_boxes(path):
    """Return the face boxes in the file `path`, as training and evaluation read them."""
    return [record.face for record in read_dataset("csv", path).records]


def read_prediction_face_boxes(path):
    """Return the face boxes in the file `path`, as `mivolo predict --boxes` reads them."""
    inputs = list_box_file_inputs([str(path.parent)], path, require_boxes=True)
    return [tuple(person.face_box) for item in inputs for person in item.people]


@pytest.mark.parametrize(
    ("columns", "row"),
    [
        ("x0,y0,x1,y1,width,height", "40,60,200,150,400,300"),
        ("x0,y0,x1,y1,width,height", "80,120,400,300,800,600"),
        ("x0,y0,x1,y1,width,height", "40,60,200,150,160,90"),  # the size of the box, not the image
        ("x0,y0,x1,y1,width,height", "40,60,200,150,0,0"),
        ("x0,y0,x1,y1,width,height", "40,60,200,150,,"),
        ("x0,y0,x1,y1,height", "40,60,200,150,170"),
        ("x0,y0,x1,y1,imageWidth,imageHeight", "20,30,100,75,200,150"),
        ("x0,y0,x1,y1,size.width,size.height", "20,30,100,75,200.0,150.0"),
        ("x0,y0,x1,y1,Width (px),Height (px)", "20,30,100,75,200,150"),
        ("x0,y0,x1,y1,image_size", "20,30,100,75,200x150"),
        ("x0,y0,x1,y1,size,unit", "40,60,200,150,large,kg"),
        ("x,y,w,h,img_w,img_h", "20,30,80,45,200,150"),
        ("x,y,w,h,width,height", "20,30,80,45,200,150"),
        ("w,h,bbox_x,bbox_y,bbox_width,bbox_height", "200,150,20,30,80,45"),
        ("x0_pct,y0_pct,x1_pct,y1_pct", "10,20,50,50"),
        ("x (%),y (%),width (%),height (%)", "10,20,40,30"),
        ("face_x_percent,face_y_percent,face_w_percent,face_h_percent", "10,20,40,30"),
        ("x (%),y (%),width (%),height (%)", "10%,20.000,40,30"),
        ("x0,y0,x1,y1", "40.000,60.000,200.000,150.000"),
        ("x0,y0,x1,y1", "10%,20.0%,50 %,50%"),
        ("x0,y0,x1,y1,unit", "10,20,50,50,Percent"),
        ("norm_cx,norm_cy,norm_w,norm_h", "0.3,0.35,0.4,0.3"),
        ("x0_rel,y0_rel,x1_rel,y1_rel,x0,y0,x1,y1", "0,0,1,1,40,60,200,150"),
        (LABEL_STUDIO_COLUMNS, "10,20,40,30,0,400,300"),
        (LABEL_STUDIO_COLUMNS, "10,20,40,30,0,800,600"),
        (LABEL_STUDIO_COLUMNS, "80,120,320,180,0,800,600"),
    ],
)
def test_declared_size_or_unit_gives_pixel_box(tmp_path, columns, row):
    path = write_box_file(tmp_path, columns, row)
    assert read_dataset_face_boxes(path) == read_prediction_face_boxes(path) == [EXPECTED_BOX]


@pytest.mark.parametrize(
    ("columns", "row", "message"),
    [
        ("x0,y0,x1,y1,width,height", "40,60,200,150,400,400", "line 2.*400 x 400.*aspect ratios"),
        ("x0,y0,x1,y1,width,height", "40,60,200,150,300,400", "EXIF orientation"),
        ("x0,y0,x1,y1,width,height", "40,60,200,150,wide,4", "width is 'wide'"),
        ("x0,y0,x1,y1,img_w,img_h,orig_w,orig_h", "4,6,200,150,400,300,800,600", "image sizes"),
        (LABEL_STUDIO_COLUMNS, "10,20,40,30,15,400,300", "rotated boxes"),
        (LABEL_STUDIO_COLUMNS, "10,20,40,30,0,300,400", "EXIF orientation"),
        ("x,y,w,h,original_width,original_height", "10,20,40,30,400,300", "in percent"),
        ("x0,y0,x1,y1", "10%,20%,200,150", "no percent sign"),
        ("x0_pct,y0_pct,x1_pct,y1_pct", "0.1,0.2,0.5,0.5", "normalized coordinates"),
        ("x,y,w,h", "1.080,60,200,150", "x is '1.080'.*thousands separator"),
        ("x0_mm,y0_mm,x1_mm,y1_mm", "4,6,20,15", "look like a box"),
        ("bbox_norm", "0 0 1 1", "looks like a box"),
        (
            "tag",
            '"[{""x"": 10, ""y"": 20, ""width"": 40, ""height"": 30}]"',
            "tag has boxes as JSON",
        ),
    ],
)
def test_box_that_cannot_be_scaled_raises(tmp_path, columns, row, message):
    path = write_box_file(tmp_path, columns, row)
    for read_face_boxes in (read_dataset_face_boxes, read_prediction_face_boxes):
        with pytest.raises(UserError, match=rf"boxes\.csv.*{message}"):
            read_face_boxes(path)


@given(st.integers(200, 5000), st.integers(200, 5000), st.integers(64, 199))
def test_resized_image_with_rounded_sides_is_accepted(width, height, longest_side):
    scale = longest_side / max(width, height)
    size = (int(width * scale), int(height * scale))
    with tempfile.TemporaryDirectory() as directory:
        row = f"0,0,{width},{height},{width},{height}"
        path = write_box_file(Path(directory), "x0,y0,x1,y1,width,height", row, size=size)
        assert read_dataset_face_boxes(path) == [(0, 0, *size)]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
@pytest.mark.parametrize("orientation", [1, 3, 5, 6, 8])
def test_image_size_equals_decoded_image_size(tmp_path, suffix, orientation):
    path = save_blank_image(tmp_path / f"a.{suffix}", (32, 16), orientation)
    height, width, _ = mj.read_image(path).shape
    assert read_image_size(path) == (width, height)


def test_boxes_are_scaled_to_their_tiff_page(tmp_path):
    pages = [Image.new("RGB", size) for size in ((200, 150), (400, 300))]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    rows = ("a.tif,0,10%,20%,50%,50%", "a.tif,1.0,10%,20%,50%,50%")
    path = write_table(tmp_path / "boxes.csv", "file,frame,x0,y0,x1,y1", *rows)
    assert read_prediction_face_boxes(path) == [(20, 30, 100, 75), EXPECTED_BOX]


def test_json_lines_boxes_are_scaled_from_declared_size(tmp_path):
    save_blank_image(tmp_path / "a.jpg")
    row = {"image": "a.jpg", "face_box": [20, 30, 100, 75], "body_box": None}
    path = write_table(tmp_path / "boxes.jsonl", json.dumps(row | {"width": 200, "height": 150}))
    assert read_prediction_face_boxes(path) == [EXPECTED_BOX]
    write_table(path, json.dumps(row | {"image": None}))
    with pytest.raises(UserError, match=r"line 1.*image is null"):
        read_prediction_face_boxes(path)


@pytest.mark.slow
def test_parquet_box_columns_are_parsed_like_csv_columns(tmp_path):
    save_blank_image(tmp_path / "a, b.jpg")
    path = tmp_path / "boxes.parquet"
    row = {"image": "a, b.jpg", "x": 20.0, "y": 30, "w": 80, "h": 45, "image_size": "200x150"}
    parquet.write_table(pa.Table.from_pylist([row, {"image": "a, b.jpg"}]), path)
    assert read_prediction_face_boxes(path) == [EXPECTED_BOX]
    parquet.write_table(
        pa.Table.from_pylist([{"image": "a, b.jpg", "face": list(EXPECTED_BOX)}]), path
    )
    with pytest.raises(UserError, match="one column per box coordinate"):
        read_prediction_face_boxes(path)
    path.write_bytes(path.read_bytes()[:-20])  # truncate the footer
    with pytest.raises(UserError, match=r"boxes\.parquet is not a Parquet table"):
        read_prediction_face_boxes(path)


def test_undeclared_percentages_are_rejected_unless_marked_as_pixels(tmp_path):
    rows = ("10.5,20.25,50,50", "60.5,20,90,55.5")
    with pytest.raises(UserError, match="appear to be in percent"):
        read_dataset_face_boxes(write_box_file(tmp_path, "x0,y0,x1,y1", *rows))
    expected = [(10, 20, 50, 50), (60, 20, 90, 55)]
    assert (
        read_dataset_face_boxes(write_box_file(tmp_path, "x0_px,y0_px,x1_px,y1_px", *rows))
        == expected
    )
    assert (
        read_dataset_face_boxes(write_box_file(tmp_path, "x0,y0,x1,y1", *rows, size=(112, 112)))
        == expected
    )


def test_file_with_many_boxes_outside_images_is_rejected(tmp_path):
    # Three boxes outside their images reject the file, and two do not.
    rows = ["40,60,200,150"] * 7 + ["380,280,700,600"] * 3
    with pytest.raises(UserError, match=r"3 of 10 checked rows.*line 9.*400 x 300"):
        read_dataset_face_boxes(write_box_file(tmp_path, "x0,y0,x1,y1", *rows))
    assert len(read_dataset_face_boxes(write_box_file(tmp_path, "x0,y0,x1,y1", *rows[:-1]))) == 9


def test_only_sample_of_images_is_opened_without_declared_size(tmp_path, monkeypatch):
    opened_paths = []
    monkeypatch.setattr(box_scaling, "read_image_size", lambda path, _: opened_paths.append(path))
    read_dataset_face_boxes(
        write_box_file(tmp_path, "x0,y0,x1,y1", *["4,6,20,15"] * 100, size=(8, 8))
    )
    assert 16 < len(opened_paths) <= 32  # the sample has at most 32 of the 100 images


def test_written_boxes_are_not_scaled_again(tmp_path):
    path = write_box_file(tmp_path, "x0,y0,x1,y1,width,height", "80,120,400,300,800,600")
    csv_layout.write_rows(path, read_dataset("csv", path).records)
    assert read_dataset_face_boxes(path) == [EXPECTED_BOX]


@given(st.integers(-40, 40), st.integers(-40, 40), st.integers(1, 60), st.integers(1, 60))
def test_is_outside_image_agrees_with_pixel_count(x, y, width, height):
    # The 30 by 20 image is at (50, 50) in the mask, so that negative coordinates can be drawn.
    box_mask = np.zeros((200, 200), bool)
    box_mask[y + 50 : y + 50 + height, x + 50 : x + 50 + width] = True
    inside_pixel_count = box_mask[50:70, 50:80].sum()
    expected = 5 * inside_pixel_count < box_mask.sum()  # less than 20% of the box is inside
    assert is_outside_image((x, y, x + width, y + height), 30, 20) == expected


def test_view_whose_box_is_outside_image_is_omitted():
    views = Views.of(make_volo_spec())
    image = np.full((300, 400, 3), 99, np.uint8)
    face_box, body_box = (10, 10, 50, 50), (0, 0, 200, 300)
    outside_box = (300, 200, 900, 900)

    def get_cropped_views(person_boxes, main_view_box=None):
        """Return the names of the cropped inputs. `main_view_box` overrides the face crop's box."""
        crops = views.cut(
            image, thermal=None, person_boxes=person_boxes, others=(), main_view_box=main_view_box
        )
        return set(crops)

    assert get_cropped_views((face_box, body_box)) == {"face", "body"}
    assert get_cropped_views((outside_box, body_box)) == {"body"}
    assert get_cropped_views((face_box, outside_box)) == {"face"}
    assert get_cropped_views((outside_box, None), main_view_box=face_box) == set()


@pytest.mark.slow
def test_commands_report_box_outside_image(tmp_path, tiny_model_directory, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("a.jpg", "b.jpg"):
        save_random_image(tmp_path / "images" / name, 300, 400)
    # The declared size is twice the image size. The box of b.jpg is mostly outside the image.
    rows = ("a.jpg,30,80,120,400,300,800,600", "b.jpg,40,700,500,1400,1200,800,600")
    write_table(tmp_path / "boxes.csv", "file,age,x0,y0,x1,y1,width,height", *rows)
    model_option = ("--model", tiny_model_directory)

    for command, output_name in (("predict", "ages.jsonl"), ("embed", "faces.npz")):
        options = ("--boxes", "boxes.csv", "--output", output_name)
        assert run_command(command, "images", *model_option, *options) == 1
        assert "b.jpg: over 80% of the box (350, 250, 700, 600)" in capsys.readouterr().err
    assert [row["face_box"] for row in read_json_lines("ages.jsonl")] == [list(EXPECTED_BOX)]
    assert np.load("faces.npz")["boxes"].tolist() == [list(EXPECTED_BOX)]

    data_options = ("--data", "images", "--annotations", "boxes.csv")
    assert run_command("prepare", *data_options, "--output", "prepared_data") == 0
    for options in (data_options, ("--dataset", "prepared", "--data", "prepared_data")):
        assert run_command("eval", *model_option, *options, "--output", "report") == 0
        assert json.loads(Path("report/metrics.json").read_text())["face"]["count"] == 1
        assert "b.jpg,3," in Path("report/skipped.csv").read_text()
