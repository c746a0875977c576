"""Merges new photos, corrections and declined photos into a run's sample table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kcotton.active_learning.class_mapping import resolve_labels
from kcotton.datasets.corrections import inherit_grade
from kcotton.datasets.dataset import Dataset, Photo, normalize_name
from kcotton.datasets.review_history import rename_annotation
from kcotton.model_selection.records import Audit
from kcotton.recipe.catalog import NOT_SURE
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError
from kcotton.utils.plurals import format_count
from kcotton.utils.terminal import format_truncated_list


@dataclass(frozen=True)
class MergeResult:
    dataset: Dataset
    added: list[Photo]
    """The labelled photos that the run did not train on."""
    corrected_count: int
    changes: dict[str, str]
    """The new label, or `NOT_SURE` if declined, of each added or changed file, by digest."""
    notes: list[str]
    """One sentence for each kind of change that overrides an earlier instruction."""


def match_known_spellings(
    labels: set[str], classes: list[str], mapping: Mapping[str, str]
) -> dict[str, str]:
    """Return the class of each of `labels`, to which `mapping` has already been applied."""
    return resolve_labels(labels, classes, {target: target for target in mapping.values()}, {})


def merge_datasets(
    old: Dataset,
    audit: Audit,
    new: Dataset,
    duplicate_ids: Mapping[str, int],
    mapping: Mapping[str, str],
    renames: Mapping[str, str] | None = None,
) -> MergeResult:
    """Apply `new` to `old`. For a photo in both, the instruction in `new` wins.

    Args:
        old: The run's photos.
        audit: The run's audit. A correction applies to all copies of a photo that it lists.
        new: The user's photos, scanned and labelled with the model's classes.
        duplicate_ids: An id that the copies of a photo share, by `origin.digest`. It matches
            declined photos with labelled ones; a digest without an id matches only itself.
        mapping: The command's `--map`, which confirms that corrections may empty a class.
        renames: The new name of each class of `old` that a review renamed, by normalized name.
    """

    def get_identity(digest: str) -> int | str:
        return duplicate_ids.get(digest, digest)

    labels = {photo.origin.digest: photo.label for photo in new.photos} | new.corrections
    labeled_ids = set(map(get_identity, labels))
    declined_ids = {get_identity(photo.origin.digest) for photo in new.declined}
    if conflicting_paths := [
        photo.path for photo in new.declined if get_identity(photo.origin.digest) in labeled_ids
    ]:
        raise KcottonError(
            f"Found {format_count(len(conflicting_paths), 'file')} with a label in "
            f"{format_argument('data')} and also in "
            f"{format_argument('decline')}: "
            f"{format_truncated_list(conflicting_paths)}. Remove them from one of the two."
        )

    copy_ids = {row.path: row.copies for row in audit.images}
    label_by_copy_id = {
        copy_ids[photo.path]: labels.get(photo.origin.digest, NOT_SURE)
        for photo in old.photos
        if photo.origin.digest in labels or get_identity(photo.origin.digest) in declined_ids
    }
    retained_photos, newly_declined, corrected = [], [], []
    for photo in old.photos:
        label = label_by_copy_id.get(copy_ids[photo.path], photo.label)
        if label == NOT_SURE:
            newly_declined.append(photo)
            continue
        label = inherit_grade(label, photo.label, old.schema)
        label = rename_annotation(label, old.schema, renames or {})
        retained_photos.append(replace(photo, label=label))
        if label != photo.label:
            corrected.append(retained_photos[-1])

    accepted_photos = [
        photo for photo in old.declined if get_identity(photo.origin.digest) in labeled_ids
    ]
    # A label table can refer to a declined photo that exists only in the run directory.
    digests_without_file = labels.keys() - {photo.origin.digest for photo in new.photos}
    restored_photos = [
        replace(photo, label=labels[digest], path=f"{digest}.jpg", source="declined")
        for photo in accepted_photos
        if (digest := photo.origin.digest) in digests_without_file
    ]
    old_digests = {photo.origin.digest for photo in old.photos}
    old_paths = {photo.path for photo in old.photos}
    added = [
        _mark_as_local(photo, old_paths)
        for photo in (*new.photos, *restored_photos)
        if photo.origin.digest not in old_digests
    ]

    declined = {
        photo.origin.digest: photo
        for photo in (*old.declined, *new.declined)
        if get_identity(photo.origin.digest) not in labeled_ids
    }
    new_declined_digests = declined.keys() - {photo.origin.digest for photo in old.declined}
    changes = {photo.origin.digest: photo.label for photo in (*corrected, *added)}
    changes |= dict.fromkeys(sorted(new_declined_digests), NOT_SURE)
    if not changes and not accepted_photos and not newly_declined:
        if missing_digests := digests_without_file - old_digests:
            raise KcottonError(
                f"There is nothing to teach: "
                f"{format_count(len(missing_digests), 'photo was', 'photos were')} moved "
                "or replaced after the review. Put them anywhere below the table's directory."
            )
        raise KcottonError("The run already has all these photos, under the same labels.")

    dataset = Dataset(
        [*retained_photos, *added],
        new.skipped,
        declined=list(declined.values()),
        synthetic=old.synthetic,
        schema=old.schema,
    )
    removed_classes = [name for name in old.classes if name not in dataset.classes]
    _check_removed_classes(removed_classes, old, corrected, mapping)
    remaining = (
        dataset.classes
        if old.schema.kind == "single_label"
        else sorted({photo.label for photo in dataset.photos})
    )
    if len(remaining) < 2:
        raise KcottonError(
            f"Training needs at least two classes, and only {remaining} would be left."
        )
    notes = _describe_overrides(accepted_photos, newly_declined, removed_classes)
    return MergeResult(dataset, added, len(corrected), changes, notes)


def _check_removed_classes(
    removed_classes: Sequence[str],
    old: Dataset,
    corrected: Sequence[Photo],
    mapping: Mapping[str, str],
) -> None:
    """Raise if corrections empty a class, unless `mapping` names that class."""
    old_texts, schema = {photo.path: photo.label for photo in old.photos}, old.schema
    targets: dict[str, set[str]] = defaultdict(set)
    for photo in corrected:
        new_labels = schema.parse_annotation(photo.label).labels or (schema.healthy_name,)
        for name in schema.parse_annotation(old_texts[photo.path]).labels:
            targets[name].update(new_labels)
    confirmed_keys = set(map(normalize_name, mapping))
    error_messages = [
        f"The new labels leave the class {name!r} with no photos: they move to "
        f"{format_truncated_list(sorted(targets[name]))}. To remove the class from the model, add "
        f"{format_argument('mapping', {name: min(targets[name])})}. To keep it, correct those "
        "labels."
        for name in removed_classes
        if name in targets and normalize_name(name) not in confirmed_keys
    ]
    if error_messages:
        raise KcottonError("\n".join(error_messages))


def _describe_overrides(
    accepted: Sequence[Photo], newly_declined: Sequence[Photo], removed_classes: Sequence[str]
) -> list[str]:
    notes = []
    if accepted:
        names = format_truncated_list([photo.path for photo in accepted], 3)
        notes.append(
            f"Gave a class to {format_count(len(accepted), 'previously declined file')}: {names}."
        )
    if newly_declined:
        classes = format_truncated_list(sorted({photo.label for photo in newly_declined}))
        notes.append(
            f"Now declining {format_count(len(newly_declined), 'training file')} of {classes}, "
            "with no more training as that class: "
            f"{format_truncated_list([photo.path for photo in newly_declined], 3)}."
        )
    if removed_classes:
        notes.append(f"Removed classes, which have no photos left: {', '.join(removed_classes)}.")
    return notes


def _mark_as_local(photo: Photo, old_paths: set[str]) -> Photo:
    """Return `photo` as a local one, with a path under its source that is not in `old_paths`."""
    path = photo.path
    if not path.startswith(f"{photo.source}/"):
        path = f"{photo.source}/{path}"
    if path in old_paths:
        path = f"{photo.digest[:8]}/{path}"
    return replace(photo, path=path, local=True)
