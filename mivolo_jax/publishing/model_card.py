"""The README.md of an exported model directory, in the format of the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jinja2
from huggingface_hub import constants, file_download

from mivolo_jax.checkpoint import Weights
from mivolo_jax.convert.export.auto_classes import has_auto_classes
from mivolo_jax.evaluation.provenance import get_package_version
from mivolo_jax.evaluation.report.html import (
    format_input_types,
    format_metric_title,
    format_metric_value,
)
from mivolo_jax.publishing.evaluations import EvaluationSummary
from mivolo_jax.publishing.markdown import escape_markdown, sanitize_text
from mivolo_jax.publishing.training_run import TrainingRun
from mivolo_jax.spec import DEFAULT_MODEL, Spec

# A `--group-by` group with fewer samples is omitted, because its metrics are unreliable and its
# name may identify a person.
_MIN_GROUP_SIZE = 10
_MAX_LISTED_CLASSES = 10
_FAMILY_NAMES = {"volo": "VOLO", "beit": "Vision transformer", "resnet": "ResNet", "vgg": "VGG"}


def render_model_card(
    weights: Weights,
    source: str | None,
    run: TrainingRun | None,
    evaluations: Sequence[EvaluationSummary],
) -> str:
    """Return a model card that has no local path and states no licence for the weights.

    Args:
        weights: The model.
        source: The hub id or path that the model was loaded from, or None.
        run: The training run that produced the model, or None if it is unknown.
        evaluations: The results to report.
    """
    spec = weights.spec
    title = _format_title(spec)
    if run:
        base_model_name = _get_public_name(run.settings.get("model.init"))
        teacher_name = _get_public_name(run.settings.get("distill.teacher"))
    else:
        base_model_name, teacher_name = _get_public_name(source), None
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        finalize=escape_markdown,  # applies to the value of every expression
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["format_count"] = "{:,}".format
    body = environment.get_template("model_card.md.jinja").render(
        title=title,
        spec=spec,
        version=get_package_version(),
        parameter_count=sum(leaf.size for leaf in jax.tree.leaves(weights.variables["params"])),
        has_auto_classes=has_auto_classes(spec),
        base_model=base_model_name,
        teacher=teacher_name,
        run=run,
        evaluations=evaluations,
        min_group_size=_MIN_GROUP_SIZE,
        max_listed_classes=_MAX_LISTED_CLASSES,
        format_input_types=format_input_types,
        format_metric_title=format_metric_title,
        format_metric_value=format_metric_value,
    )
    return f"---\n{_build_metadata(spec, title, base_model_name, evaluations)}\n---\n\n{body}"


def _format_title(spec: Spec) -> str:
    family = spec.architecture.family
    name = "MiVOLO" if "body" in spec.views else _FAMILY_NAMES.get(family, family)
    if spec.task in ("classes", "embedding"):
        return f"{name} image classifier" if spec.outputs else f"{name} image encoder"
    output_names = sorted(target.name for target in spec.outputs)
    return f"{name} for {' and '.join(output_names)} estimation"


def _get_public_name(source: str | None) -> str | None:
    """Return `source` if it is the bundled model "starter" or a hub id, and otherwise None.

    A relative path such as "runs/base" also looks like a hub id, so `source` counts as a hub id
    only if it is in the local hub cache.
    """
    if source in ("starter", DEFAULT_MODEL):
        return source
    if not source or not re.fullmatch(r"[\w.-]+/[\w.-]+", source) or os.path.exists(source):
        return None
    cache_name = file_download.repo_folder_name(repo_id=source, repo_type="model")
    snapshots = Path(constants.HF_HUB_CACHE, cache_name, "snapshots")
    return source if snapshots.is_dir() else None


def _build_metadata(
    spec: Spec, title: str, base_model_name: str | None, evaluations: Sequence[EvaluationSummary]
) -> str:
    """Return the YAML front matter."""
    is_age_model = has_auto_classes(spec)
    task_type = "age-estimation" if is_age_model else "image-classification"
    evaluation_results = [
        huggingface_hub.EvalResult(
            task_type=task_type,
            dataset_type=sanitize_text(evaluation.layout),
            dataset_name=sanitize_text(f"{evaluation.layout} (evaluation {evaluation_number})"),
            dataset_config=sanitize_text(f"evaluation {evaluation_number}, {row.label}"),
            dataset_split=sanitize_text(evaluation.split) or None,
            metric_type=sanitize_text(metric_name),
            metric_value=round(value, 4),
        )
        for evaluation_number, evaluation in enumerate(evaluations, start=1)
        for row in evaluation.view_rows
        for metric_name, value in row.values.items()
    ]
    fields: dict[str, Any] = {
        "library_name": "transformers" if is_age_model else None,
        "tags": ["mivolo_jax", task_type] if is_age_model else ["mivolo_jax"],
        "base_model": None if base_model_name == "starter" else base_model_name,
    }
    if evaluation_results:
        fields |= {"model_name": sanitize_text(title), "eval_results": evaluation_results}
    return huggingface_hub.ModelCardData(**fields).to_yaml()
