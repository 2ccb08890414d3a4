"""`--group-by` expressions: single columns, numeric bins, and crossed (combined) columns."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import mivolo_jax as mj
from mivolo_jax.data.records import Record
from mivolo_jax.evaluation.groups import group_rows_by_value, parse_grouping

# The positional fields are the image, the (minimum, maximum) age, and the gender (0 is male).
# The column name "mass/10" looks like an expression with a bin width.
RECORDS = [
    Record("0.png", (25, 25), 1, columns={"site": "b", "weight": "80", "mass/10": "x"}),
    Record("1.png", (100, 100), 1, columns={"site": "a", "weight": "59.9", "mass/10": "x"}),
    Record("2.png", (17, 17), 0, columns={"site": "", "weight": "60", "mass/10": "y"}),
    Record("3.png", (10, 19), 1, columns={"site": "a", "weight": "", "mass/10": "y"}),
    Record("4.png", (3, 9), None, columns={"site": "a", "weight": "-1.5", "mass/10": "y"}),
]


def list_groups(expression, records=RECORDS):
    """Return the canonical form of `expression`, and (group name, *row indices) for each group."""
    grouping = parse_grouping(expression, records)
    groups = group_rows_by_value(map(grouping.get_group, records))
    return grouping.name, [(name, *rows.tolist()) for name, rows in groups.items()]


@pytest.mark.parametrize(
    ("expression", "expected_name", "expected_groups"),
    [
        ("Site", "site", [("(none)", 2), ("a", 1, 3, 4), ("b", 0)]),
        ("age: 18, 25", "age:18,25", [("0-17", 2, 4), ("10-19 (spans bins)", 3), ("25+", 0, 1)]),
        ("age/10", "age/10", [("0-9", 4), ("10-19", 2, 3), ("20-29", 0), ("100-109", 1)]),
        (
            "weight:60,80.0",
            "weight:60,80",
            [("<60", 1, 4), ("60 to <80", 2), ("80+", 0), ("(none)", 3)],
        ),
        (
            "weight/50",
            "weight/50",
            [("-50 to <0", 4), ("50 to <100", 0, 1, 2), ("(none)", 3)],
        ),
        (
            "age:20,100,gender",
            "age:20,100,gender",
            [
                ("0-19 & (none)", 4),
                ("0-19 & female", 3),
                ("0-19 & male", 2),
                ("20-99 & female", 0),
                ("100+ & female", 1),
            ],
        ),
        ("mass/10", "mass/10", [("x", 0, 1), ("y", 2, 3, 4)]),
    ],
)
def test_groups_have_expected_rows_and_order(expression, expected_name, expected_groups):
    assert list_groups(expression) == (expected_name, expected_groups)


@hypothesis.given(st.sets(st.integers(0, 40), min_size=1), st.lists(st.integers(0, 45), min_size=1))
def test_age_bins_match_numpy_digitize(edges, ages):
    records = [Record("a.png", (age, age)) for age in ages]
    _, groups = list_groups(f"age:{','.join(map(str, sorted(edges)))}", records)
    bins = np.digitize(ages, sorted(edges))
    expected_rows = [np.flatnonzero(bins == index).tolist() for index in np.unique(bins)]
    assert [rows for _, *rows in groups] == expected_rows


def test_crossed_values_that_contain_separator_stay_distinct():
    values = [("a & b", "c"), ("a", "b & c")]
    records = [Record("a.png", columns={"x": x, "y": y}) for x, y in values]
    _, groups = list_groups("x,y", records)
    assert len(groups) == 2


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        ("site,town", "no values in a column 'town'"),
        ("site*gender", r"crossed columns \(race,gender\)"),
        ("age:", "bin edges"),
        ("age:25,18", "ascending order"),
        ("age/0", "must be positive"),
        ("age:17.5", "non-negative integers"),
        ("site:1,2", r"requires a numeric column.*0\.png"),
    ],
)
def test_invalid_expression_is_rejected(expression, expected_message):
    with pytest.raises(mj.UserError, match=expected_message):
        parse_grouping(expression, RECORDS)
