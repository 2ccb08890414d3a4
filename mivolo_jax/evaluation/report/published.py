"""The metrics published in the MiVOLO and BEFiT papers and with the MiVOLO v2 release."""

from mivolo_jax.data.records import Dataset

# "age_cs5" is CS@5, the cumulative score: the percentage of age errors of at most 5 years.
_AGE_METRICS = ("age_mae", "age_cs5", "gender_accuracy")
_AGE_CLASS_METRICS = ("age_accuracy", "gender_accuracy")
_BEFIT_METRICS = ("gender_accuracy", "age_mae", "weight_mae")

_VOLO_IMDB = "VOLO-D1 face, trained on IMDB-clean"
_VOLO_UTK = "VOLO-D1 face, trained on UTKFace"
_MIVOLO_IMDB = "MiVOLO-D1, trained on IMDB-clean"
_MIVOLO_LAGENDA = "MiVOLO-D1, trained on LAGENDA (weights not public)"

# Each row is (benchmark, view, model description, metric names, metric values). The view names the
# inputs that were scored: "both" is face and body, and "fused" is visible and thermal.
_PUBLISHED_RESULTS: list[tuple[str, str, str, tuple[str, ...], tuple[float, ...]]] = [
    ("imdb", "face", _VOLO_IMDB, _AGE_METRICS, (4.22, 68.68, 99.38)),
    ("imdb", "face", _MIVOLO_IMDB, _AGE_METRICS, (4.35, 67.18, 99.39)),
    ("imdb", "body", _MIVOLO_IMDB, _AGE_METRICS, (6.87, 46.32, 96.48)),
    ("imdb", "both", _MIVOLO_IMDB, _AGE_METRICS, (4.24, 68.32, 99.46)),
    ("utk", "face", f"{_VOLO_UTK}; the paper's split", _AGE_METRICS, (4.23, 69.78, 97.69)),
    ("utk", "face", f"{_MIVOLO_IMDB}; the paper's split", _AGE_METRICS, (5.12, 59.10, 97.66)),
    ("utk", "body", f"{_MIVOLO_IMDB}; the paper's split", _AGE_METRICS, (6.36, 47.74, 95.57)),
    # The MiVOLO paper's Table 3 prints the next row's CS@5 and gender accuracy in swapped columns.
    ("utk", "both", f"{_MIVOLO_IMDB}; the paper's split", _AGE_METRICS, (5.10, 59.46, 97.72)),
    ("lagenda", "face", _MIVOLO_IMDB, _AGE_METRICS, (5.40, 58.67, 91.06)),
    ("lagenda", "body", _MIVOLO_IMDB, _AGE_METRICS, (10.52, 31.70, 87.71)),
    ("lagenda", "both", _MIVOLO_IMDB, _AGE_METRICS, (5.33, 59.20, 91.91)),
    ("lagenda", "both", "MiVOLO v2 at 384", _AGE_METRICS, (3.65, 74.48, 97.99)),
    ("fairface", "both", _MIVOLO_LAGENDA, _AGE_CLASS_METRICS, (61.07, 95.73)),
    ("adience", "face", _MIVOLO_LAGENDA, _AGE_CLASS_METRICS, (68.69, 96.51)),
    ("agedb", "face", _MIVOLO_LAGENDA, ("age_mae", "gender_accuracy"), (5.55, 98.3)),
    ("lvt", "visible", "BEFiT-V", _BEFIT_METRICS, (95, 8.41, 11.29)),
    ("lvt", "thermal", "BEFiT-T", _BEFIT_METRICS, (86, 4.36, 11.12)),
    ("lvt", "fused", "BEFiT-VT", _BEFIT_METRICS, (97, 3.69, 9.16)),
]


def find_published_results(dataset: Dataset) -> list[tuple[str, str, dict[str, float]]]:
    """Look up the published results for a benchmark.

    Args:
        dataset: The evaluated data set. A benchmark matches if its name, such as "utk", is part of
            `dataset.name` or, for a CSV data set, part of the name of an annotation file.

    Returns:
        One (view, model description, metrics by name) tuple per result.
    """
    if dataset.name == "csv":
        dataset_names = [source.rpartition("/")[2].lower() for source in dataset.sources]
    else:
        dataset_names = [dataset.name]
    return [
        (view, model_description, dict(zip(metric_names, values, strict=True)))
        for benchmark, view, model_description, metric_names, values in _PUBLISHED_RESULTS
        if any(benchmark in name for name in dataset_names)
    ]
