"""The error for missing images suggests settings that resolve it."""

import pytest

from mivolo_jax.data.readers.datasets import read_dataset
from mivolo_jax.data.records import count_skip_reasons
from mivolo_jax.errors import UserError
from tests.support.files import touch_files, write_table


@pytest.fixture
def data_directory(tmp_path):
    """A directory whose annotation file lists a.jpg and b.jpg. Neither image exists yet."""
    write_table(tmp_path / "labels.csv", "file,age", "a.jpg,1", "b.jpg,2")
    return tmp_path


def get_error_message(data_directory):
    with pytest.raises(UserError) as error_info:
        read_dataset("csv", data_directory)
    return str(error_info.value)


def test_error_suggests_allow_missing_if_some_images_exist(data_directory):
    touch_files(data_directory, "a.jpg")
    message = get_error_message(data_directory)
    for option in ("allow_missing=True", "--allow-missing", "config.data.allow_missing"):
        assert option in message
    dataset = read_dataset("csv", data_directory, allow_missing=True)
    assert (len(dataset), count_skip_reasons(dataset.skipped)) == (1, {"missing image": 1})


@pytest.mark.parametrize("subdirectory", ["images", "archive/images"])
def test_error_suggests_subdirectory_that_contains_the_images(data_directory, subdirectory):
    image_directory = touch_files(data_directory / subdirectory, "a.jpg", "b.jpg")
    message = get_error_message(data_directory)
    assert f"to {image_directory}, and annotations" in message
    assert message.endswith(f"to {data_directory}.")
    assert "allow_missing" not in message
    assert "--allow-missing" not in message
    assert len(read_dataset("csv", image_directory, annotations=data_directory)) == 2


def test_error_lists_all_matching_subdirectories(data_directory):
    touch_files(data_directory, "large/a.jpg", "small/a.jpg")
    expected = f"{data_directory / 'large'} or {data_directory / 'small'}"
    assert expected in get_error_message(data_directory)


def test_error_suggests_only_data_path_if_no_image_exists(data_directory):
    message = get_error_message(data_directory)
    assert "2 of the 2 images" in message
    assert "config.data.path" in message
    assert "--allow-missing" not in message
