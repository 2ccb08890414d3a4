"""The alternative column names that each reader accepts.

All names are in the form that `normalize_column_name` returns.
"""

# Columns that can hold the image file name, in order of precedence.
IMAGE_COLUMNS = (
    "img_name",
    "visible",
    "image",
    "file",
    "filename",
    "file_name",
    "path",
    "image_name",
    "image_path",
    "img_path",
    "file_path",
    "filepath",
    "full_path",
    "img",
    "image_file",
    "image_id",
    "photo",
    "picture",
)

_AGE_ALIASES = ("age_years", "age_(years)", "age_[years]", "age_in_years", "age_(yrs)")

_CANONICAL_NAMES = {
    **dict.fromkeys(_AGE_ALIASES, "age"),
    **dict.fromkeys(IMAGE_COLUMNS, "img_name"),
    "task": "img_name",
    "thermal_image": "thermal",
    "sex": "gender",
    "class": "label",
    "identity": "label",
    "face_box": "face",
    "body_box": "body",
    "user": "voter",
    "worker": "voter",
}


def _select_aliases(*aliases: str) -> dict[str, str]:
    return {alias: _CANONICAL_NAMES[alias] for alias in aliases}


# Each table maps an alias to its canonical name. If a file has two aliases of one column, only the
# alias that is listed first is renamed. The readers need separate tables because a name can have
# different meanings: `task` and `user` are ordinary columns in an annotation file, and `identity`
# identifies the person, not the class, in a record that is passed from Python.
ANNOTATION_FILE_ALIASES = _select_aliases(
    "sex", "class", "identity", "thermal_image", *_AGE_ALIASES
)
USER_RECORD_ALIASES = _select_aliases("face_box", "body_box", "sex", "class")
# A vote file has crowd workers' labels. A task is one image to be labelled.
VOTE_FILE_ALIASES = _select_aliases(*IMAGE_COLUMNS, "task", "user", "worker", "sex", *_AGE_ALIASES)
