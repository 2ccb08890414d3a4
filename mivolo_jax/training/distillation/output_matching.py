"""Matching a teacher's outputs and classes to the student's, by name.

`config.distill.share` is the loss weight of the teacher's targets. The labels get 1 - share.
"""

from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from mivolo_jax.data.examples import Example, get_class_indices
from mivolo_jax.data.records import Dataset
from mivolo_jax.errors import UserError
from mivolo_jax.spec import Spec, Target
from mivolo_jax.training.distillation.losses import get_teacher_key

# Maps the name of each distilled output to a list whose element `i` is the teacher's class index
# for the student's class `i`. The list is empty for a regression output.
OutputMapping = dict[str, list[int]]


def list_distillable_outputs(config: ConfigDict, teacher_spec: Spec | None) -> list[str]:
    """Return the output names of `teacher_spec`, or [] if it is None or `distill.share` is 0."""
    if teacher_spec is None or not config.distill.share:
        return []
    return [target.name for target in teacher_spec.outputs]


def match_outputs(
    config: ConfigDict, teacher_spec: Spec, student_spec: Spec, dataset: Dataset
) -> OutputMapping:
    """Return the mapping for the outputs that the teacher and the student have in common.

    Args:
        config: The run's config.
        teacher_spec: The teacher model.
        student_spec: The model to train.
        dataset: The training set, whose class names are used if the teacher has none.

    Raises:
        UserError: If a common output is incompatible, or there is nothing to distil.
    """
    teacher_name = config.distill.teacher
    teacher_outputs = {target.name: target for target in teacher_spec.outputs}
    distillable_names = list_distillable_outputs(config, teacher_spec)
    mapping = {}
    for student_output in student_spec.outputs:
        name = student_output.name
        if name not in distillable_names:
            continue
        teacher_output = teacher_outputs[name]
        is_same_type = bool(teacher_output.classes) == bool(student_output.classes)
        is_multi_label = teacher_output.kind == "labels"
        if is_multi_label or not is_same_type:
            raise UserError(
                f"The output {name!r} has different types in the teacher {teacher_name} "
                f"({teacher_output.kind}) and the student ({student_output.kind}). To distil only "
                "the embedding, set config.distill.share=0 and config.distill.embedding_weight "
                "above 0."
            )
        mapping[name] = _match_classes(student_output, teacher_output, teacher_spec, dataset)
    if not (mapping or config.distill.embedding_weight):
        raise UserError(
            f"The teacher {teacher_name} has no output to distil: it predicts "
            f"{_format_outputs(teacher_spec)}, the student predicts "
            f"{_format_outputs(student_spec)}, and config.distill.share is {config.distill.share}. "
            "To distil its embedding, set config.distill.embedding_weight above 0."
        )
    return mapping


def _format_outputs(spec: Spec) -> str:
    return ", ".join(target.name for target in spec.outputs) or "only an embedding"


def _match_classes(
    student_output: Target, teacher_output: Target, teacher_spec: Spec, dataset: Dataset
) -> list[int]:
    if student_output.classes == teacher_output.classes:
        return list(range(len(student_output.classes)))
    if student_output.name == "class":  # the output of an image classifier
        teacher_indices = get_class_indices(teacher_spec, dataset)
    else:
        teacher_indices = {
            class_name: index for index, class_name in enumerate(teacher_output.classes)
        }
    for class_name in student_output.classes:
        if class_name not in teacher_indices:
            raise UserError(
                f"The teacher has no class {class_name!r} in its output {student_output.name!r}. "
                "Rename the label to one of the teacher's classes, or set config.distill.share=0."
            )
    return [teacher_indices[class_name] for class_name in student_output.classes]


def convert_to_targets(predictions: Mapping[str, np.ndarray], mapping: OutputMapping) -> Example:
    """Convert the teacher's decoded predictions to the student's targets.

    Args:
        predictions: By output name, values [n] or probabilities [n, teacher classes].
        mapping: From `match_outputs`.

    Returns:
        By batch key, float32 values [n] in their unit, or log-probabilities [n, student classes].
    """
    targets = {}
    for name, class_indices in mapping.items():
        values = predictions[name].astype(np.float32)
        if class_indices:
            probabilities = np.maximum(values[:, class_indices], 1e-30)
            values = np.log(probabilities / probabilities.sum(1, keepdims=True))
        targets[get_teacher_key(name)] = values
    return targets
