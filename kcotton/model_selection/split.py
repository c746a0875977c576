"""Stratified, grouped splits and folds that are stable as the dataset changes.

The first split depends only on file content and the seed. Later, each group keeps its assignment,
and only new groups are assigned.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from kcotton.datasets.dataset import SPLITS
from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.strata import encode_strata
from kcotton.datasets.summary import check_class_size, check_grade_count
from kcotton.model_selection.split_table import SplitTable, compute_inverse_frequency_weights
from kcotton.recipe.schema import Split
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError

DROPPED = "dropped"
UNASSIGNED = -1
# Exceeds the largest fraction that a recipe can hold out, so training gets the largest groups.
_MIN_TRAIN_FRACTION = 0.46


def split_stratified_groups(
    labels: np.ndarray,
    groups: np.ndarray,
    fractions: Sequence[float],
    seed: int,
    previous_parts: np.ndarray | None = None,
    weights: np.ndarray | None = None,
    schema: LabelSchema | None = None,
) -> np.ndarray:
    """Return each photo's part index, so that each part gets its fraction of every class.

    The largest part takes each class's largest group, and no part is left without a class that has
    enough groups. scikit-learn's `StratifiedGroupKFold` has only equal parts, and cannot keep
    previous assignments.

    Args:
        labels: Each photo's class.
        groups: Each photo's group.
        fractions: The target fraction of each part.
        seed: Determines the order in which groups of equal size are assigned.
        previous_parts: The part that each photo's group already has, or `UNASSIGNED`.
        weights: Each photo's weight. By default, each group has a total weight of 1.
        schema: If it is not plain, `labels` are its texts, and each label and grade is balanced.
    """
    texts, text_indices = np.unique(labels, return_inverse=True)
    _, group_indices = np.unique(groups, return_inverse=True)
    weights = compute_inverse_frequency_weights(groups) if weights is None else weights
    if schema is None or schema.is_plain:
        sizes = np.zeros((group_indices.max() + 1, len(texts)))
        np.add.at(sizes, (group_indices, text_indices), weights)
        sizes = sizes.round(6)
        stratum_weights, priorities = np.ones(len(texts)), [-sizes.sum(axis=1)]
    else:
        membership = encode_strata(texts.tolist(), schema)
        membership = membership[:, membership.any(axis=0)]
        sizes = np.zeros((group_indices.max() + 1, membership.shape[1]))
        np.add.at(sizes, group_indices, membership[text_indices] * weights[:, None])
        sizes = sizes.round(6)
        # As in iterative stratification (Sechidis et al. 2011), rare strata take precedence.
        stratum_weights = sizes.sum() / sizes.sum(axis=0)
        rarity = ((sizes > 0) * stratum_weights).max(axis=1)
        priorities = [-rarity, -np.bincount(group_indices, weights).round(6)]
    parts = np.full(len(sizes), UNASSIGNED)
    if previous_parts is not None:
        parts[group_indices] = previous_parts
    part_sizes = np.array([sizes[parts == part].sum(axis=0) for part in range(len(fractions))])
    remaining_groups = (sizes[parts == UNASSIGNED] > 0).sum(axis=0)
    fraction = np.array(fractions)[:, None]

    order = np.random.default_rng(seed).permutation(np.flatnonzero(parts == UNASSIGNED))
    # Assign the largest groups first, since they constrain the balance most.
    for group in order[np.lexsort([priority[order] for priority in priorities])]:
        size, is_empty = sizes[group], part_sizes == 0
        # The Sainte-Laguë apportionment rule.
        quotients = ((part_sizes + size / 2) / fraction @ (size * stratum_weights)).round(6)
        is_scarce = (size > 0) & (remaining_groups <= is_empty.sum(axis=0))
        filled_counts = (is_empty & is_scarce).sum(axis=1)
        parts[group] = np.lexsort(
            (part_sizes.sum(axis=1) / fraction[:, 0], quotients, -filled_counts)
        )[0]
        part_sizes[parts[group]] += size
        remaining_groups -= size > 0
    return parts[group_indices]


def assign_splits(
    labels: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    conflicts: np.ndarray,
    is_train_only: np.ndarray,
    user_splits: np.ndarray,
    previous_splits: np.ndarray,
    settings: Split,
    schema: LabelSchema | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each photo's split or `DROPPED`, and the split of its unit.

    Args:
        labels: Each photo's class.
        units: The ids of the groups that must not span splits.
        weights: Each photo's weight in a split's size.
        conflicts: Whether a photo has several labels, and so cannot be scored.
        is_train_only: Whether a photo is assigned to `train` unless its unit is held out.
        user_splits: The split that the user put each photo in, or "".
        previous_splits: The split that a previous audit assigned, or "".
        settings: The recipe's `split` section.
        schema: The schema of `labels`. By default, they are plain classes.
    """
    requested_splits = np.where(user_splits == "", "train", user_splits)
    unit_splits = _get_strictest_splits(requested_splits, units)
    # Drop a photo whose unit is in a more strictly held-out split than the one requested.
    is_dropped = requested_splits != unit_splits

    fractions = {"val": settings.val, "test": settings.test}
    # Create only the held-out splits that the user has not provided.
    fractions = {
        name: fraction for name, fraction in fractions.items() if not (unit_splits == name).any()
    }
    fractions = {"train": max(1 - sum(fractions.values()), _MIN_TRAIN_FRACTION)} | fractions
    split_names = np.array(list(fractions))

    is_unconstrained = unit_splits == "train"
    # A previous assignment must not move a user's training photo into their held-out split.
    retained_splits = np.where(
        (user_splits == "") | np.isin(previous_splits, split_names), previous_splits, ""
    )
    retained_splits = _get_strictest_splits(retained_splits, units)
    unit_splits = np.where(is_unconstrained & (retained_splits != ""), retained_splits, unit_splits)

    is_assignable = (
        is_unconstrained & ~conflicts & ~is_train_only & np.isin(unit_splits, split_names)
    )
    if is_assignable.any():
        previous_parts = np.array(
            [
                list(fractions).index(split) if split else UNASSIGNED
                for split in retained_splits[is_assignable]
            ]
        )
        parts = split_stratified_groups(
            labels[is_assignable],
            units[is_assignable],
            list(fractions.values()),
            settings.seed,
            previous_parts,
            weights[is_assignable],
            schema,
        )
        unit_splits[is_assignable] = split_names[parts]
    unit_splits = _get_strictest_splits(unit_splits, units)
    is_dropped |= conflicts & (unit_splits != "train")
    return np.where(is_dropped, DROPPED, unit_splits), unit_splits


def _get_strictest_splits(splits: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Give each photo the strictest split in its unit: test, then val, then train."""
    unit_splits = np.full(len(splits), "", "<U5")
    for name in SPLITS:
        unit_splits[np.isin(units, units[splits == name])] = name
    return unit_splits


def assign_folds(
    labels: np.ndarray,
    units: np.ndarray,
    weights: np.ndarray,
    unit_splits: np.ndarray,
    previous_folds: np.ndarray,
    settings: Split,
    schema: LabelSchema | None = None,
) -> np.ndarray:
    """Return each photo's fold, or -1 without cross-validation. `previous_folds` are preserved."""
    if settings.folds < 2:
        return np.full(len(labels), UNASSIGNED)
    votes: dict[int, Counter[int]] = defaultdict(Counter)
    for unit, fold in zip(units.tolist(), previous_folds.tolist(), strict=True):
        if fold != UNASSIGNED:
            votes[unit][fold] += 1
    fold_by_unit = {unit: counts.most_common(1)[0][0] for unit, counts in votes.items()}
    folds = np.array([fold_by_unit.get(unit, UNASSIGNED) for unit in units.tolist()])

    fractions = [1 / settings.folds] * settings.folds
    # Test units are assigned last, so that they do not affect the other units' folds.
    for rows in (unit_splits != "test", unit_splits != ""):
        if rows.any():
            folds[rows] = split_stratified_groups(
                labels[rows],
                units[rows],
                fractions,
                settings.seed,
                folds[rows],
                weights[rows],
                schema,
            )
    return folds


def check_trainable(table: SplitTable) -> None:
    """Raise if, after grouping, a class has too few units or a split is empty."""
    texts, text_indices = np.unique(table.labels, return_inverse=True)
    membership = encode_strata(texts.tolist(), table.schema)
    if table.schema.grades:
        training_texts = set(table.labels[table.splits == "train"].tolist())
        grades = {table.schema.parse_annotation(text).grade for text in training_texts}
        check_grade_count(list(filter(None, grades)))
    for column, name in enumerate(table.classes):
        is_in_class = membership[text_indices, column]
        # A class with photos from `teach` is exempt from the minimum size.
        if not any(photo.local for photo in table.get_photos(np.flatnonzero(is_in_class))):
            check_class_size(name, len(np.unique(table.units[is_in_class])))
        if not (table.splits[is_in_class] == "train").any():
            raise KcottonError(
                f"Class {name!r} has no training photos: all are held out, or tied to photos that "
                "are. Add photos or, to forget an earlier run's split, choose a new "
                f"{format_argument('out')}."
            )
    for name in SPLITS:
        if not (table.splits == name).any():
            raise KcottonError(f"No photos are left for the {name} split. Add distinct photos.")
