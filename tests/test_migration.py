"""Migration of specs from checkpoint formats 1 and 2, for each legacy output representation.

Those formats described a model's outputs with the fields `age_scale`, `labels` and `targets`, which
`Spec.outputs` replaces.
"""

import dataclasses
import json
import pickle

import pytest

from mivolo_jax.convert.registry import parse_spec
from mivolo_jax.errors import UserError
from mivolo_jax.spec import AgeScale, Spec, Target, make_age_outputs, make_class_output
from tests.support.small_models import make_beit_spec, make_volo_spec

AGE_SCALE = AgeScale(1.0, 95.0, 40.0)
CLASS_NAMES = ("cat", "dog", "eel")
# Each value is (the logit count, the legacy fields, the expected `Spec.outputs`).
CASES = {
    "age and gender": (3, {"age_scale": AGE_SCALE}, make_age_outputs(AGE_SCALE)),
    "age": (1, {"age_scale": AGE_SCALE}, make_age_outputs(AGE_SCALE, has_gender=False)),
    "named classes": (3, {"labels": CLASS_NAMES}, (Target("class", "classes", CLASS_NAMES),)),
    "unnamed classes": (3, {}, (make_class_output(3),)),
    "embedding": (0, {}, ()),
    "unnamed labels": (
        2,
        {"targets": (Target("class", "labels", ("0", "1")),)},
        (make_class_output(2, kind="labels"),),
    ),
    "named regression": (
        1,
        {"targets": (Target("body_mass"),), "labels": ("Body mass",)},
        (Target("body_mass", title="Body mass"),),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_legacy_json_and_pickle_migrate_to_expected_spec(case):
    logit_count, legacy_fields, expected_outputs = CASES[case]
    base_spec = make_beit_spec(outputs=logit_count)
    expected_spec = dataclasses.replace(base_spec, outputs=expected_outputs)
    legacy_state = {
        "age_scale": None,
        "labels": (),
        "targets": (),
        "origin": "beit",
    } | legacy_fields
    legacy_state |= {
        "architecture": base_spec.architecture,
        "preprocessing": base_spec.preprocessing,
    }

    stored_json = json.loads(
        json.dumps(legacy_state | {"family": "beit"}, default=dataclasses.asdict)
    )
    assert parse_spec(stored_json) == expected_spec
    unpickled_spec = Spec.__new__(Spec)
    unpickled_spec.__setstate__(legacy_state)
    assert unpickled_spec == expected_spec
    assert (unpickled_spec.age_scale, unpickled_spec.labels) == (
        legacy_state["age_scale"],
        legacy_state["labels"],
    )

    assert parse_spec(json.loads(json.dumps(expected_spec.to_json()))) == expected_spec
    assert pickle.loads(pickle.dumps(expected_spec)) == expected_spec


def test_outputs_must_match_the_logit_count():
    with pytest.raises(UserError, match="outputs has 2 columns, but the model has 3 logits"):
        dataclasses.replace(make_volo_spec(), outputs=(make_class_output(2),))
