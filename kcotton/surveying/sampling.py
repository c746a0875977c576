"""The random order in which plants are checked, and the proof that a checked sample follows it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from kcotton.datasets.dataset import Design
from kcotton.datasets.label_schema import Annotation, LabelSchema
from kcotton.inference.prediction import format_label
from kcotton.surveying.grades import get_leaf_score
from kcotton.surveying.records import NO_CLASS, Plant
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_fingerprint
from kcotton.utils.plurals import format_count
from kcotton.utils.records import Record
from kcotton.utils.terminal import format_truncated_list


class SampleOrder(Record):
    """The order of `sample.csv`, stored apart from it so that sorting or editing it is harmless."""

    batches: list[list[str]]
    """For each survey that added plants, their photos' digests in order."""
    digests: dict[str, str]
    """The digest of each path that `sample.csv` has listed, by which labels follow moved photos."""


class Stratum(NamedTuple):
    """The plants that were shuffled together: those that one survey added to a plot and date."""

    unit: Design
    batch: int


def extend_order(order: SampleOrder, plants: Sequence[Plant]) -> SampleOrder:
    """Return `order` with a batch of the `plants` not yet in it, shuffled by content hash."""
    existing_digests = {digest for batch in order.batches for digest in batch}
    units = defaultdict(list)
    for plant in plants:
        digests = sorted({leaf.photo.digest for leaf in plant.leaves})
        if existing_digests.isdisjoint(digests):
            units[plant.unit].append(digests)
    positions = []
    for unit_plants in units.values():
        unit_plants.sort(key=compute_fingerprint)
        # An offset for each plot interleaves the plots evenly.
        offset = int(compute_fingerprint(unit_plants)[:8], 16) / 16**8
        for rank, digests in enumerate(unit_plants):
            positions.append(((rank + offset) / len(unit_plants), digests))
    batch = [digest for _, digests in sorted(positions) for digest in digests]
    paths = {
        str(leaf.photo.file.absolute()): leaf.photo.digest
        for plant in plants
        for leaf in plant.leaves
    }
    batches = [*order.batches, batch] if batch else order.batches
    return SampleOrder(batches=batches, digests=order.digests | paths)


def sort_plants(order: SampleOrder, plants: Sequence[Plant]) -> list[tuple[Stratum, int]]:
    """Return each plant's stratum and index, in sample order, with the batches interleaved."""
    ranks: dict[str, tuple[int, float]] = {}
    for batch_index, batch in enumerate(order.batches):
        for rank, digest in enumerate(batch):
            ranks.setdefault(digest, (batch_index, (rank + 0.5) / len(batch)))
    keys = [min(ranks[leaf.photo.digest] for leaf in plant.leaves) for plant in plants]
    indices = sorted(range(len(plants)), key=lambda index: keys[index][1])
    return [(Stratum(plants[index].unit, keys[index][0]), index) for index in indices]


def apply_checked_labels(
    plants: Sequence[Plant],
    labels: Mapping[str, Annotation],
    order: SampleOrder,
    schema: LabelSchema,
    healthy: Sequence[str],
    table_name: str,
) -> list[Plant]:
    """Return `plants` with `checked`, `checked_index` and `weight` set.

    `labels` is the result of `parse_annotations`, and `healthy` lists the healthy labels.

    Raises:
        KcottonError: Unless the labelled plants of each stratum are the first in its order.
    """
    strata = defaultdict(list)
    first_lines, line = {}, 2
    for stratum, index in sort_plants(order, plants):
        strata[stratum].append(index)
        first_lines[index] = line
        line += len(plants[index].leaves)

    has_grades = any(annotation.grade is not None for annotation in labels.values())
    has_labels = schema.kind == "grade_only" or all(
        annotation.labels for annotation in labels.values()
    )
    updated_plants, skipped_indices = list(plants), []
    for indices in strata.values():
        annotations = {index: _get_annotations(plants[index], labels) for index in indices}
        has_label = [
            any(leaf.photo.digest in labels for leaf in plants[index].leaves) for index in indices
        ]
        last_rank = max(
            (rank for rank, is_labeled in enumerate(has_label) if is_labeled), default=0
        )
        skipped_indices += [index for index in indices[:last_rank] if not annotations[index]]
        checked_indices = [index for index in indices if annotations[index]]
        for index in checked_indices:
            label = _combine_labels(annotations[index], schema, healthy)
            score = _combine_grades(annotations[index], schema, healthy)
            updated_plants[index] = replace(
                plants[index],
                checked=label if has_labels else None,
                checked_index=score if has_grades else None,
                weight=len(indices) / len(checked_indices),
            )

    if skipped_indices:
        rows = [
            f"line {line} ({leaf.photo.path})"
            for index in sorted(skipped_indices, key=first_lines.__getitem__)
            for line, leaf in enumerate(plants[index].leaves, first_lines[index])
            if leaf.photo.digest not in labels
        ]
        raise KcottonError(
            f"{table_name} is not a random sample: it skips "
            f"{format_count(len(skipped_indices), 'plant')} "
            "that sample.csv lists before a labelled plant of the same plot. "
            "Unlabelled rows of sample.csv: "
            f"{format_truncated_list(rows, 10)}. Label from the top without gaps, in a "
            "spreadsheet or with "
            "kcotton review --sample. For a photo that shows no class, use a label such as `other`."
        )
    if not any(plant.weight for plant in updated_plants):
        raise KcottonError(f"{table_name} does not label every leaf of any plant of this survey.")
    return updated_plants


def _get_annotations(plant: Plant, labels: Mapping[str, Annotation]) -> list[Annotation]:
    """Return the annotation of each distinct photo of `plant`, or none if any is unlabelled.

    An unlabelled leaf may be the only diseased one.
    """
    annotations = []
    for copies in plant.photos:
        digests = [leaf.photo.digest for leaf in copies if leaf.photo.digest in labels]
        if not digests:
            return []
        annotations.append(labels[digests[0]])
    return annotations


def _combine_labels(
    annotations: Sequence[Annotation], schema: LabelSchema, healthy: Sequence[str]
) -> str:
    """Return a plant's true class. In a grade-only schema, that is its highest grade."""
    grades = [annotation.grade for annotation in annotations if annotation.grade is not None]
    if schema.kind == "grade_only" and grades:
        return format_label(schema, Annotation(grade=max(grades, key=schema.grades.index)))
    counts = Counter(label for annotation in annotations for label in annotation.labels)
    diseases = [label for label in counts if label not in healthy and label != NO_CLASS]
    if schema.kind == "multi_label" and (diseases or NO_CLASS not in counts):
        return format_label(schema, Annotation(tuple(diseases)))
    if not diseases and NO_CLASS in counts:
        return NO_CLASS
    return max(diseases or counts, key=counts.__getitem__, default="")


def _combine_grades(
    annotations: Sequence[Annotation], schema: LabelSchema, healthy: Sequence[str]
) -> float | None:
    """Return a plant's true disease index, or None if none of its photos has a grade."""
    scores = [
        get_leaf_score(schema, grade, any(label in healthy for label in labels))
        for labels, grade in annotations
    ]
    known_scores = [score for score in scores if score is not None]
    return fmean(known_scores) if known_scores else None
