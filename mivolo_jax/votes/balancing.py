"""Subsampling labelled records so that ages and genders are balanced."""

from collections.abc import Iterable

import numpy as np

from mivolo_jax.data.records import Record

_AGE_GROUP_YEARS = 5


def balance_records(
    records: Iterable[Record], max_count_per_gender: int | None = None, seed: int = 0
) -> list[Record]:
    """Sample equally many men and women from each five-year age group.

    Args:
        records: The records to sample from. Records without an age or a gender are dropped.
        max_count_per_gender: The maximum number of records of each gender in an age group.
            By default, it is the median of min(male count, female count) over the age groups that
            have both genders.
        seed: The sampling seed.

    Returns:
        The sampled records, ordered by age group and then by gender.
    """
    # Indexed by age group, then by gender (0 for male, 1 for female).
    records_by_group: dict[int, tuple[list[Record], list[Record]]] = {}
    for record in records:
        if record.age and record.gender is not None:
            min_age, _ = record.age
            records_by_gender = records_by_group.setdefault(min_age // _AGE_GROUP_YEARS, ([], []))
            records_by_gender[record.gender].append(record)
    available_counts = {
        group: min(len(male_records), len(female_records))
        for group, (male_records, female_records) in records_by_group.items()
    }
    if not max_count_per_gender:
        nonzero_counts = [count for count in available_counts.values() if count]
        max_count_per_gender = int(np.median(nonzero_counts)) if nonzero_counts else 0

    rng = np.random.default_rng(seed)
    sampled_records = []
    for group in sorted(records_by_group):
        sample_size = min(available_counts[group], max_count_per_gender)
        for gender_records in records_by_group[group]:
            indices = rng.permutation(len(gender_records))[:sample_size]
            sampled_records += [gender_records[index] for index in sorted(indices)]
    return sampled_records
