"""Box, gender and image columns are either parsed correctly or rejected, never ignored."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mivolo_jax.data.labels import GenderCodes
from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.errors import UserError
from tests.support.files import touch_files, write_table

BOX = (10, 20, 40, 80)  # (x0, y0, x1, y1)
BOX_AS_CORNER_AND_SIZE = (10, 20, 30, 60)
BOX_AS_CENTRE_AND_SIZE = (25, 50, 30, 60)
# Each entry has the coordinate names and the values that encode `BOX` with those names.
BOX_FORMATS = [
    ("x0 y0 x1 y1", BOX),
    ("x1 y1 x2 y2", BOX),
    ("x_1 y_1 x_2 y_2", BOX),
    ("xmin ymin xmax ymax", BOX),
    ("min_x min_y max_x max_y", BOX),
    ("left top right bottom", BOX),
    ("x y w h", BOX_AS_CORNER_AND_SIZE),
    ("x y width height", BOX_AS_CORNER_AND_SIZE),
    ("x_1 y_1 width height", BOX_AS_CORNER_AND_SIZE),
    ("left top width height", BOX_AS_CORNER_AND_SIZE),
    ("cx cy w h", BOX_AS_CENTRE_AND_SIZE),
    ("x_center y_center width height", BOX_AS_CENTRE_AND_SIZE),
]
RECORD_FIELD_BY_COLUMN_TEMPLATE = {
    **dict.fromkeys(("{}", "face_{}", "bbox_{}", "face_box_{}", "{}_face"), "face"),
    **dict.fromkeys(("person_{}", "body {}", "body.bbox.{}"), "body"),
}


def read_records(directory, header, *rows, layout="csv", **options):
    """Write an annotation file for the images a.jpg and b.jpg, and return its records."""
    touch_files(directory, "a.jpg", "b.jpg")
    annotations = write_table(directory / "x.csv", header, *rows)
    return read_dataset(layout, directory, annotations, **options).records


@given(
    box_format=st.sampled_from(BOX_FORMATS),
    template=st.sampled_from(list(RECORD_FIELD_BY_COLUMN_TEMPLATE)),
    convert_case=st.sampled_from([str.lower, str.upper, str.title]),
    column_order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t"),
)
def test_box_columns_are_parsed_in_any_format_and_order(
    box_format, template, convert_case, column_order, delimiter
):
    coordinates, values = box_format
    columns = [convert_case(template.format(name)) for name in coordinates.split()]
    header = ["file", "age", "sex", "weight", "index", *(columns[i] for i in column_order)]
    row = ["a.jpg", "30", "M", "70", "1", *(str(values[i]) for i in column_order)]
    with tempfile.TemporaryDirectory() as directory:
        (record,) = read_records(Path(directory), delimiter.join(header), delimiter.join(row))
    expected = {"face": None, "body": None} | {RECORD_FIELD_BY_COLUMN_TEMPLATE[template]: BOX}
    assert {"face": record.face, "body": record.body} == expected


def test_column_body_top_is_not_split_into_bod_and_ytop(tmp_path):
    header = "file,age,body_left,body_top,body_right,body_bottom"
    assert read_records(tmp_path, header, "a.jpg,30,10,20,40,80")[0].body == BOX


def test_size_and_landmark_columns_are_not_box_columns(tmp_path):
    face_record, body_record = read_records(
        tmp_path,
        "filename,width,height,class,xmin,ymin,xmax,ymax,nose_x,nose_y",
        "a.jpg,640,480,face,10,20,40,80,1,2",
        "a.jpg,640,480,person,10,20,40,80,1,2",
    )
    assert (face_record.face, face_record.body) == (BOX, None)
    assert (body_record.face, body_record.body) == (None, BOX)
    assert read_records(tmp_path, "file,age,height,width", "a.jpg,3,170,9")[0].face is None


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("bbox", '"[1,2,3,4]"', "column bbox looks like a box"),
        ("box_0,box_1,box_2,box_3", "1,2,3,4", "looks like a box"),
        ("head_x0,head_y0,head_x1,head_y1", "1,2,3,4", "look like a box"),
        ("xmin,ymin,xmax", "1,2,3", "look like a box"),
        ("face_x,face_y", "1,2", "look like a box"),
        ("x0,y0,x1,y1,x2,y2", "1,2,3,4,5,6", "look like a box"),
        ("x,y,w,h,face_x,face_y,face_w,face_h", "1,2,3,4,1,2,3,4", "x, y, w, h is ambiguous"),
        ("x0,y0,x1,y1", "0.1,0.1,0.9,0.9", "normalized coordinates"),
        ("cx,cy,w,h", "0.5,0.5,1,1", "normalized coordinates"),
    ],
)
def test_unsupported_box_format_raises(tmp_path, header, row, message):
    with pytest.raises(UserError, match=message):
        read_records(tmp_path, f"file,age,{header}", f"a.jpg,30,{row}")


@pytest.mark.parametrize(
    ("layout", "image_name"),
    [("utkface", "38_0_0_1.jpg"), ("agedb", "0_A_38_m.jpg"), ("cacd", "38_A_1.jpg")],
)
def test_annotation_file_adds_boxes_to_file_name_labels(tmp_path, layout, image_name):
    touch_files(tmp_path, image_name)
    header = "file,age,x0,y0,x1,y1"
    # The row with the age -1 is another, unlabelled person in the image.
    rows = (f"{image_name},-1,1,1,9,9", f"{image_name},38,10,20,40,80")
    (record,) = read_records(tmp_path, header, *rows, layout=layout)
    assert (record.age, record.face) == ((38, 38), BOX)
    assert record.other_people_boxes == [((1, 1, 9, 9), None)]

    with pytest.raises(UserError, match="labels that contradict the file name"):
        read_records(tmp_path, header, f"{image_name},41,10,20,40,80", layout=layout)
    rows = (f"{image_name},1,1,9,9", f"{image_name},10,20,40,80")
    with pytest.raises(UserError, match="second labelled person"):
        read_records(tmp_path, "file,x0,y0,x1,y1", *rows, layout=layout)


def read_genders(directory, cells, gender_codes):
    """Return the two gender `cells`, parsed: 0 for male, 1 for female, None for unknown."""
    rows = (f"a.jpg,3,{cells[0]}", f"b.jpg,3,{cells[1]}")
    records = read_records(directory, "file,age,gender", *rows, gender_codes=gender_codes)
    return [record.gender for record in records]


@pytest.mark.parametrize(
    ("cells", "gender_codes", "expected"),
    [
        (("0", "1.0"), GenderCodes(male=0), [0, 1]),
        (("0", "1"), GenderCodes(male=1), [1, 0]),
        (("1", "2"), GenderCodes(male=1, female=2), [0, 1]),
        (("1", "-1"), GenderCodes(male=1, female=-1), [0, 1]),
        (("1", "-1"), GenderCodes(male=1, female=0), [0, None]),
        (("F", "-1"), GenderCodes(), [1, None]),
    ],
)
def test_gender_codes_decode_numeric_genders(tmp_path, cells, gender_codes, expected):
    assert read_genders(tmp_path, cells, gender_codes) == expected


@pytest.mark.parametrize(
    ("cells", "gender_codes", "message"),
    [
        (("0", "1"), GenderCodes(), "line 2: gender is '0'.*male=N.*--male"),
        (("1", "2"), GenderCodes(male=1), "line 3: gender is '2'"),
        (("1", "-1"), GenderCodes(male=1), "only the genders 1 and -1"),
    ],
)
def test_ambiguous_numeric_gender_raises(tmp_path, cells, gender_codes, message):
    with pytest.raises(UserError, match=message):
        read_genders(tmp_path, cells, gender_codes)


def test_public_layouts_use_their_documented_gender_encoding(tmp_path):
    assert read_records(tmp_path, "img_name,gender", "a.jpg,1", layout="lagenda")[0].gender == 1
    with pytest.raises(UserError, match="fixed gender encoding"):
        read_dataset("utkface", tmp_path, gender_codes=GenderCodes(male=1))


def test_image_column_is_selected_by_existing_files(tmp_path):
    touch_files(tmp_path, "sub/c.jpg", "sub/a.jpg")
    # Three columns could hold the image name, but only `path` names an existing file.
    (record,) = read_records(tmp_path, "image,file,path,age", "7,c.jpg,sub/c.jpg,3")
    assert record.image == "sub/c.jpg"
    with pytest.raises(UserError, match="file and path name different files"):
        read_records(tmp_path, "file,path,age", "a.jpg,sub/a.jpg,3")


def test_image_name_matches_file_in_another_unicode_form(tmp_path):
    touch_files(tmp_path, "Rene\u0301e.jpg")
    (record,) = read_records(tmp_path, "file,age", "Ren\u00e9e.jpg,3")
    assert (tmp_path / record.image).exists()


def test_task_and_user_columns_are_kept_as_extra_columns(tmp_path):
    (record,) = read_records(tmp_path, "file,sex,task,user", "a.jpg,F,smile,ann")
    assert (record.gender, record.columns) == (1, {"task": "smile", "user": "ann"})
