"""`suggest` and `review`, which select photos to label and collect their labels."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kcotton.active_learning.class_mapping import check_schema
from kcotton.active_learning.label_table import LabelTable, read_rows_with_digest
from kcotton.active_learning.pool import Pool, SuspectLabel, group_copies
from kcotton.active_learning.selection import predict_pool, select_informative_rows
from kcotton.active_learning.session import ReviewSession
from kcotton.api.arguments import (
    PathLike,
    PathLikes,
    check_optional_path,
    check_path,
    check_positive_integer,
    check_strings,
)
from kcotton.datasets.dataset import Dataset, Design, Photo
from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.sources import list_unlabeled_photos, open_dataset
from kcotton.features.image_cache import ImageCache
from kcotton.inference.gallery import Gallery
from kcotton.model_selection.near_duplicates import find_near_duplicates
from kcotton.pipeline.context import RunContext, scan_dataset
from kcotton.recipe.schema import Data
from kcotton.storage.run_directory import RunDirectory
from kcotton.surveying.sample_table import read_rows, read_sample_order
from kcotton.utils.arguments import format_argument
from kcotton.utils.environment import Environment, read_environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.plurals import format_count
from kcotton.utils.progress import log_warning

if TYPE_CHECKING:
    import pandas as pd

MAX_POOL_SIZE = 100_000
_CHECKED_FILE = "checked.csv"


@dataclass(frozen=True)
class Suggestion:
    """A photo that is worth labelling."""

    path: str

    def __fspath__(self) -> str:
        return self.path


class Suggestions(list[Suggestion]):
    """A list of `Suggestion`. Each can be opened or passed on like a path."""

    def to_pandas(self) -> "pd.DataFrame":
        """Return a table with the column `path`."""
        import pandas as pd

        return pd.DataFrame({"path": [suggestion.path for suggestion in self]})


def suggest(
    run: PathLike, photos: PathLikes, count: int = 20, labels: PathLike | None = None
) -> Suggestions:
    """Pick the photos that are most worth labelling.

    Args:
        run: A trained run's directory.
        photos: Unlabelled files or directories.
        count: How many to pick. No two are copies of one photo.
        labels: A table of those labelled so far. They are learnt from, and not picked again.

    Returns:
        A list of photos, each with a `path`. They are the hard ones, so a model's accuracy on them
        is not its accuracy in the field.

    Example:
        >>> [photo.path for photo in kcotton.suggest("runs/mine", "unlabelled", count=25)]
    """
    photo_paths, count = check_strings(photos, "photos"), check_positive_integer(count, "count")
    label_table = check_optional_path(labels, "labels")
    run_directory = RunDirectory.open(check_path(run, "run"), needs="train")
    images = ImageCache(read_environment().cache)
    labels_by_digest = (
        _read_labels_by_digest(label_table, run_directory, images) if label_table else {}
    )
    pool = _open_pool(run_directory, photo_paths, images)
    selected_rows = select_informative_rows(
        pool, predict_pool(pool, labels_by_digest), labels_by_digest, count
    )
    if len(selected_rows) < count:
        subject = format_count(len(selected_rows), "distinct photo is", "distinct photos are")
        log_warning(f"only {subject} left to label")
    return Suggestions(Suggestion(pool.photos[row].path) for row in selected_rows)


def review(
    run: PathLike,
    photos: PathLikes = (),
    labels: PathLike | None = None,
    host: str = "127.0.0.1",
    port: int = 7860,
    password: str | None = None,
    allowed_hosts: str | tuple[str, ...] = (),
    sample: PathLike | None = None,
    masks: PathLike | None = None,
) -> None:
    """Serve the labelling page until interrupted.

    Args:
        run: A run's or an audit's directory. The page also shows the labels that it doubts.
        photos: Unlabelled files or directories.
        labels: The CSV file that keeps the decisions. By default it is the run's `labels.csv`
            or, with `sample`, `checked.csv` beside that file.
        host: `0.0.0.0` lets other devices in.
        port: The port to listen on.
        password: What visitors must give, with any user name. With a non-loopback `host` and no
            password, one is generated and printed.
        allowed_hosts: Names that a proxy on this machine passes on.
        sample: A survey's `sample.csv`, to label in its random order in place of `photos`.
        masks: A directory for masks. With it, the page outlines leaves and lesions in place of
            labelling.

    Example:
        >>> kcotton.review("runs/mine", "unlabelled", labels="labels.csv")
    """
    from kcotton.web.hosting import Address, host_app
    from kcotton.web.review import MAX_REQUEST_BYTES, build_review_app

    run_path, photo_paths = check_path(run, "run"), check_strings(photos, "photos")
    table, sample_table = (
        check_optional_path(labels, "labels"),
        check_optional_path(sample, "sample"),
    )
    address = Address(host, port, password, check_strings(allowed_hosts, "allowed_hosts"))
    if mask_directory := check_optional_path(masks, "masks"):
        from kcotton.api.outlining import serve_outlining

        if table or sample_table:
            raise KcottonError(
                f"{format_argument('masks')} saves masks and no labels, so it cannot be combined "
                f"with {format_argument('labels' if table else 'sample')}."
            )
        serve_outlining(run_path, photo_paths, mask_directory, address)
        return
    host_app(
        lambda: build_review_app(
            open_review(run_path, photo_paths, table, read_environment(), sample_table)
        ),
        address,
        MAX_REQUEST_BYTES,
    )


def open_review(
    run: Path,
    photo_paths: list[str],
    labels: Path | None,
    environment: Environment,
    sample: Path | None = None,
) -> ReviewSession:
    run_directory, images = RunDirectory.open(run, needs="audit"), ImageCache(environment.cache)
    audit, is_trained = run_directory.read_audit(), run_directory.is_stage_finished("train")
    classes = run_directory.read_training().classes if is_trained else list(audit.classes)
    default_table = sample.with_name(_CHECKED_FILE) if sample else run_directory / "labels.csv"
    table = LabelTable(labels or default_table, audit.schema)
    table.check_usable()
    if sample:
        if photo_paths:
            raise KcottonError(
                f"{format_argument('sample')} specifies the photos, so `photos` must be empty."
            )
        if any(row.guess for row in table.read()):
            raise KcottonError(
                f"{table.file} has labels from a review without {format_argument('sample')}, which "
                f"are not a random sample. Name a new file with {format_argument('labels')}."
            )
        photos = _open_sample_photos(sample, table.schema, images)
        return ReviewSession(classes, None, [], table, photos)
    suspects = _find_suspect_labels(run_directory, environment)
    if not photo_paths and not suspects and not table.read():
        raise KcottonError(f"{run} has no suspect labels, so `photos` must not be empty.")
    if is_trained:
        pool = _open_pool(run_directory, photo_paths, images) if photo_paths else None
        return ReviewSession(classes, pool, suspects, table)
    copy_groups = []
    if photo_paths:
        photos = scan_dataset(Dataset(_list_pool_photos(photo_paths)), images, []).photos
        copy_groups = group_copies(photos, find_near_duplicates(photos, images)[0])
    return ReviewSession(classes, None, suspects, table, audit_photos=copy_groups)


def _read_labels_by_digest(
    table: Path, run_directory: RunDirectory, images: ImageCache
) -> dict[str, str]:
    """Return the canonical text of each photo in `table` by digest, or "" if its row has none."""
    schema, recipe = run_directory.read_audit().schema, run_directory.read_recipe()
    dataset = open_dataset(
        Data(sources=[str(table)], group_column="none"),
        images.cache,
        schema=schema,
        run_settings=recipe.data,
        healthy=recipe.not_sure.healthy,
    )
    check_schema(dataset.schema, schema)
    digest_rows = read_rows_with_digest(table)
    # A row with a digest refers to that content, not to the file that is now at its path.
    unlabeled_paths = dataset.skipped.keys() - {row.path for row in digest_rows}
    unlabeled_files = [table.parent / path for path in sorted(unlabeled_paths)]
    dataset.photos += [
        Photo(str(file), file, label="") for file in unlabeled_files if file.is_file()
    ]
    photos = images.scan_dataset(dataset).photos if dataset.photos else []
    labels = {row.digest: "" for row in digest_rows}
    return labels | {photo.digest: photo.label for photo in photos} | dataset.corrections


def _open_sample_photos(sample: Path, schema: LabelSchema, images: ImageCache) -> list[Photo]:
    """Return the photos of the unlabelled rows in the table `sample`, in the survey's order."""
    rows, order = read_rows(sample, schema), read_sample_order(sample.parent)
    positions = {
        digest: (rank + 0.5) / len(batch)
        for batch in reversed(order.batches)
        for rank, digest in enumerate(batch)
    }
    # The user may have sorted the table. A sample of 0.3.0 has only its row order.
    rows.sort(key=lambda row: positions.get(order.digests.get(row.path, ""), 1))
    photos = [
        Photo(
            row.path,
            sample.parent / row.path,
            label="",
            design=Design(*(row.cells.get(name) or None for name in Design._fields)),
        )
        for row in rows
        if row.path and not row.labels and not row.grade
    ]
    return scan_dataset(Dataset(photos), images, []).photos


def _find_suspect_labels(
    run_directory: RunDirectory, environment: Environment
) -> list[SuspectLabel]:
    """Return the photos with conflicting labels, then the high-confidence misclassifications."""
    audit = run_directory.read_audit()
    is_evaluated = run_directory.is_stage_finished("evaluate")
    mistakes = run_directory.read_evaluation().mistakes if is_evaluated else []
    misclassified = [sample for sample in mistakes if sample.likely_wrong_label]
    if not audit.conflicts and not misclassified:
        return []
    try:
        dataset = RunContext.from_stored_run(
            run_directory.read_recipe(), run_directory, environment, []
        ).dataset
    except KcottonError as error:
        log_warning(f"the run's suspect labels cannot be shown. {error}")
        return []
    duplicate_ids = {row.path: row.copies for row in audit.images}
    photos_by_id = defaultdict(list)
    for photo in dataset.photos:
        photos_by_id[duplicate_ids[photo.path]].append(photo)
    suspects = [
        SuspectLabel(photos_by_id[duplicate_ids[min(labels)]], None, None)
        for labels in audit.conflicts
    ]
    return suspects + [
        SuspectLabel(photos_by_id[duplicate_ids[sample.path]], sample.predicted, sample.confidence)
        for sample in misclassified
    ]


def _list_pool_photos(photo_paths: list[str]) -> list[Photo]:
    unlabeled_photos = list_unlabeled_photos(photo_paths)
    if not 0 < len(unlabeled_photos) <= MAX_POOL_SIZE:
        raise KcottonError(
            f"`photos` must contain 1 to {MAX_POOL_SIZE:,} photos, not {len(unlabeled_photos):,}."
        )
    return unlabeled_photos


def _open_pool(run_directory: RunDirectory, photo_paths: list[str], images: ImageCache) -> Pool:
    unlabeled_photos = _list_pool_photos(photo_paths)
    classifier = run_directory.load_classifier()
    from kcotton.inference.cached_model import compute_scores_and_embeddings

    photos = scan_dataset(Dataset(unlabeled_photos), images, [classifier.preprocessor]).photos
    duplicate_ids, scene_ids = find_near_duplicates(photos, images)
    scores, embeddings = compute_scores_and_embeddings(classifier, photos, images)
    training_digests = {row.digest for row in run_directory.read_audit().images}
    return Pool(
        photos,
        embeddings,
        scores,
        duplicate_ids,
        scene_ids,
        trained_on=np.array([photo.digest in training_digests for photo in photos]),
        gallery=Gallery.load(run_directory / "gallery.npz"),
    )
