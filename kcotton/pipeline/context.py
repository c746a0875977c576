"""The state that the stages of one run share, and the loading of its dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from kcotton.annotations.masks import compute_mask_source_digest
from kcotton.datasets.class_mappings import merge_class_mappings
from kcotton.datasets.dataset import Dataset, Origin, Photo
from kcotton.datasets.grades import find_healthy_texts
from kcotton.datasets.photo_archive import join_relative_path, write_photo_archive
from kcotton.datasets.sources import list_unlabeled_photos, open_dataset, open_unlabeled_with_masks
from kcotton.datasets.summary import check_counts, describe_dataset
from kcotton.datasets.tables.sheets import SUFFIXES as TABLE_SUFFIXES
from kcotton.evaluation.gain import Baseline
from kcotton.features.image_cache import ImageCache
from kcotton.image.decoding import Preprocessor
from kcotton.model_selection.assignments import attach_assignments
from kcotton.model_selection.audit import PreviousSplit
from kcotton.model_selection.records import Audit
from kcotton.recipe import catalog
from kcotton.recipe.loader import apply_settings
from kcotton.recipe.schema import Data, Recipe
from kcotton.storage.migration import compute_format_1_audit_key
from kcotton.storage.run_directory import PHOTOS, RunDirectory
from kcotton.utils.arguments import format_argument
from kcotton.utils.dataframes import get_base_directory
from kcotton.utils.environment import Environment
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_stamp, compute_fingerprint
from kcotton.utils.plurals import format_count
from kcotton.utils.progress import log_info, log_warning

_MAX_NAMED_FILES = 10


@dataclass(frozen=True)
class RunContext:
    recipe: Recipe
    directory: RunDirectory
    environment: Environment
    dataset: Dataset
    images: ImageCache
    previous_split: PreviousSplit | None = None
    """The split that a new audit must preserve."""
    map_backbones: frozenset[str] = frozenset()
    """Backbones whose maps another run of the same study needs."""
    chosen_on_validation: bool = False
    """Whether a study picked this run's backbones by their validation scores."""
    baseline: Baseline | None = None
    """In teaching, the parent model's predictions."""
    loaded_branches: Sequence[Any] = ()
    """Pretrained branches that are already in memory."""
    parent_masks: Mapping[str, np.ndarray] = field(default_factory=dict)
    """In teaching, the old run's label maps, by digest."""
    class_mappings: Mapping[str, str] = field(default_factory=dict)
    """The accumulated mappings from labels to classes, which are saved with the model."""

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, directory: RunDirectory, environment: Environment
    ) -> "RunContext":
        """Open the recipe's data, and read every photo once."""
        previous_split = read_stored_split(directory)
        kaggle_versions = previous_split.audit.kaggle_versions if previous_split else {}
        images = ImageCache(environment.cache)
        dataset = open_training_dataset(recipe, images, kaggle_versions)
        recipe = inherit_split_settings(recipe, dataset)
        mappings = merge_class_mappings(dataset.class_mappings, recipe.data.aliases)
        return cls(
            recipe, directory, environment, dataset, images, previous_split, class_mappings=mappings
        )

    @classmethod
    def from_stored_run(
        cls, recipe: Recipe, directory: RunDirectory, environment: Environment, sources: list[str]
    ) -> "RunContext":
        """Open a finished run with its `photos.zip`, or with the photos in `sources`."""
        if sources:
            paths = [
                str(Path(source).absolute()) if Path(source).exists() else source
                for source in sources
            ]
            recipe = apply_settings(recipe, {"data.sources": paths})
        images = ImageCache(environment.cache)
        if sources or not (directory / PHOTOS).is_file():
            dataset = _load_audited_photos(recipe.data, directory.read_audit(), images)
        else:
            dataset = images.scan_dataset(
                open_dataset(Data(sources=[str(directory / PHOTOS)]), images.cache)
            )
            dataset.photos = [
                _locate_original(photo, recipe, directory) for photo in dataset.photos
            ]
        mappings = directory.read_class_mappings()
        return cls(recipe, directory, environment, dataset, images, class_mappings=mappings)

    def save_photo_archive(self) -> None:
        """Write `photos.zip`: the audited sample table, and a copy of each photo."""
        image_size = max(self.recipe.model.size, self.recipe.saved_size)
        photos = attach_assignments(
            self.dataset.photos, self.directory.read_audit(), self.recipe.split
        )
        dataset = replace(self.dataset, photos=photos, class_mappings=dict(self.class_mappings))
        write_photo_archive(self.directory / PHOTOS, dataset, image_size)

    def replace_directory(self, directory: Path) -> "RunContext":
        return replace(self, directory=RunDirectory(directory))

    @property
    def masks(self) -> str | None:
        """The masks for heatmaps: `explain.masks`, or else those that came with the data."""
        if self.recipe.explain.masks or not self.dataset.masks:
            return self.recipe.explain.masks
        return str(self.dataset.masks)

    @property
    def severity_masks(self) -> str | None:
        """The masks for severity: `data.masks`, or else the dataset's own."""
        return get_severity_mask_source(self.recipe, self.dataset)

    def compute_input_digest(self, stage: str) -> str:
        """Return a digest of the user's files that `stage` reads."""
        mask_classes = sorted(self.recipe.data.mask_classes.items())
        if stage == "audit" and self.severity_masks:
            mask_stamp = compute_mask_source_digest(Path(self.severity_masks))
            return compute_fingerprint(self.dataset.identity, mask_stamp, mask_classes)
        if stage == "audit":
            return compute_fingerprint(self.dataset.identity)
        model = self.recipe.model
        backbones = [*model.backbones, self.recipe.distil.student]
        local_files: dict[str, list[str | None]] = {
            "train": [
                # A catalogue name is never a path, even if a directory of that name exists.
                *(name for name in backbones if name not in catalog.BACKBONES),
                *model.weights.values(),
                self.severity_masks,
            ],
            "evaluate": [outside.source for outside in self.recipe.evaluate.outside.values()],
            "explain": [None if self.masks == "synthetic" else self.masks],
            "export": [self.recipe.export.wording],
        }
        stamp = compute_file_stamp([Path(name) for name in local_files[stage] if name])
        if stage == "explain" and mask_classes:
            return compute_fingerprint(stamp, mask_classes)
        if stage == "train" and self.dataset.declined:
            return compute_fingerprint(
                stamp, sorted(photo.origin.digest for photo in self.dataset.declined)
            )
        return stamp

    def has_same_files(self, stage: str) -> bool:
        """Return whether the recorded input digest of `stage` matches the current one."""
        recorded = self.directory.state.stages[stage].key
        if recorded == self.compute_input_digest(stage):
            return True
        if stage != "audit":
            return False
        stored = self.directory.read_recipe()
        # Format 2's audit did not read masks, so its key does not cover them.
        is_format_2_key = recorded == compute_fingerprint(self.dataset.identity)
        if is_format_2_key and stored.measures_severity and not self.recipe.data.mask_classes:
            return True
        return recorded == compute_format_1_audit_key(self.dataset, stored.split)


def check_output_directory(recipe: Recipe, output_directory: Path) -> None:
    """Raise `KcottonError` if `output_directory` is inside one of `recipe.data.sources`."""
    for source in recipe.data.sources:
        if output_directory.resolve().is_relative_to(Path(source).resolve()):
            raise KcottonError(
                f"The run directory {output_directory} is inside the data, where its images would "
                f"become a class. Choose another with {format_argument('out')}."
            )


def get_severity_mask_source(recipe: Recipe, dataset: Dataset) -> str | None:
    """Return `data.masks`, or the masks beside `images/` if the recipe has a use for them."""
    uses_masks = recipe.severity.measure or recipe.data.mask_classes
    return recipe.data.masks or (str(dataset.masks) if uses_masks and dataset.masks else None)


def read_stored_split(directory: RunDirectory) -> PreviousSplit | None:
    """Return the split stored in a run, or in the first variant of a study."""
    for run in (
        directory,
        *(RunDirectory(directory / name) for name in directory.state.variants or ()),
    ):
        if "audit" in run.state.stages and (run / "audit.json").is_file():
            return PreviousSplit(run.read_audit(), run.read_recipe().split)
    return None


def open_training_dataset(
    recipe: Recipe, images: ImageCache, kaggle_versions: Mapping[str, int] | None = None
) -> Dataset:
    """Describe and validate the dataset of `recipe`, then decode every photo once."""
    listed = open_unlabeled_with_masks(recipe.data)
    if listed and recipe.stages == ["audit"]:
        log_info(describe_dataset(listed))
        return scan_dataset(listed, images, [])
    listed = listed or open_dataset(
        recipe.data, images.cache, kaggle_versions, healthy=recipe.not_sure.healthy
    )
    has_masks = bool(get_severity_mask_source(recipe, listed))
    # Corrections match by digest, so their class counts are known only after the scan.
    if not listed.corrections:
        log_info(describe_dataset(listed, recipe.not_sure.healthy))
        check_counts(listed, recipe.split, has_masks)
    preprocessors = [Preprocessor(recipe.model.size)] if "train" in recipe.stages else []
    dataset = scan_dataset(listed, images, preprocessors)
    if listed.corrections:
        corrected_files = format_count(len(dataset.corrected_paths), "file")
        notes = [*dataset.notes, f"Corrections changed {corrected_files}."]
        log_info(describe_dataset(replace(dataset, notes=notes), recipe.not_sure.healthy))
    check_counts(dataset, recipe.split, has_masks)
    dataset = _attach_format_2_assignments(dataset, recipe.data.sources)
    # In a study, each variant applies its own settings.
    return dataset if recipe.variants else apply_not_sure_settings(dataset, recipe, images)


def apply_not_sure_settings(dataset: Dataset, recipe: Recipe, images: ImageCache) -> Dataset:
    """Validate `not_sure.healthy`, and add the photos of `not_sure.decline` to the dataset."""
    find_healthy_texts(dataset, recipe.not_sure.healthy)
    if not recipe.not_sure.decline:
        return dataset
    listed = Dataset([], declined=list_unlabeled_photos(recipe.not_sure.decline))
    scanned = scan_dataset(listed, images, [])
    declined = [*dataset.declined, *scanned.declined]
    return replace(dataset, declined=declined, skipped=dataset.skipped | scanned.skipped)


def inherit_split_settings(recipe: Recipe, dataset: Dataset) -> Recipe:
    """Take the seed and shares that the recipe does not set from the split in `photos.zip`."""
    stored = next((photo.assignment.settings for photo in dataset.photos if photo.assignment), None)
    if not stored:
        return recipe
    inherited = {
        f"split.{key}": getattr(stored, key)
        for key in ("seed", "val", "test")
        if key not in recipe.split.model_fields_set
    }
    recipe = apply_settings(recipe, inherited)
    differences = [
        f"split.{key}={value}" for key, value in stored if value != getattr(recipe.split, key)
    ]
    if differences:
        log_info(
            f"Keeping the groups in {PHOTOS}. To repeat its split and folds too, "
            f"set {', '.join(differences)}."
        )
    else:
        log_info(f"Keeping the groups, split and folds in {PHOTOS} (split.seed={stored.seed}).")
    return recipe


def _attach_format_2_assignments(dataset: Dataset, sources: list[str]) -> Dataset:
    """Attach the parent run's groups and split to photos from a format 2 `photos.zip`."""
    for source in map(Path, sources):
        run = RunDirectory(source.parent)
        if source.name == PHOTOS and run.is_stage_finished("audit") and run.state.format == 2:
            assigned = attach_assignments(dataset.photos, run.read_audit(), run.read_recipe().split)
            dataset = replace(
                dataset,
                photos=[
                    new if new.assignment else old
                    for old, new in zip(dataset.photos, assigned, strict=True)
                ],
                class_mappings=run.read_class_mappings() | dataset.class_mappings,
            )
    return dataset


def _locate_original(photo: Photo, recipe: Recipe, directory: RunDirectory) -> Photo:
    """Point `photo.origin.file` at the user's file, if it is still in one of `data.sources`."""
    candidates, is_merged = [photo.origin.file], len(recipe.data.sources) > 1
    for source in map(Path, recipe.data.sources):
        if is_merged and not photo.source.startswith(source.stem):
            continue
        path = photo.path.removeprefix(f"{photo.source}/") if is_merged else photo.path
        is_table = source.suffix.lower() in TABLE_SUFFIXES
        candidates.append((get_base_directory(source) if is_table else source) / path)
    placeholder = join_relative_path((directory / PHOTOS).absolute(), photo.path)
    file = next(filter(Path.is_file, candidates), placeholder)
    return replace(photo, stored_from=Origin(file, photo.origin.digest))


def scan_dataset(listed: Dataset, images: ImageCache, preprocessors: list[Preprocessor]) -> Dataset:
    """Decode every photo once, and log a warning for those that are unreadable."""
    dataset = images.scan_dataset(listed, preprocessors)
    unreadable = [file for file in dataset.skipped_files if file.path not in listed.skipped]
    for file in unreadable[:_MAX_NAMED_FILES]:
        log_warning(f"skipped {file.path}: {file.reason}")
    if len(unreadable) > _MAX_NAMED_FILES:
        log_warning(f"skipped {len(unreadable) - _MAX_NAMED_FILES} more files that cannot be read")
    return dataset


def _load_audited_photos(settings: Data, audit: Audit, images: ImageCache) -> Dataset:
    """Load the photos that `audit` lists, with its labels in place of the source's."""
    rows = {row.path: row for row in audit.images}
    unsampled = settings.model_copy(update={"per_class": None, "imbalance": 1})
    if not audit.schema.grades:
        unsampled = unsampled.model_copy(update={"aliases": {}})
    error_message = "These are not the photos that the run was trained on."
    # A table takes no layout. The layout "class" lists every photo, whatever the directories mean.
    for layout in dict.fromkeys((settings.layout, None, "class")):
        try:
            data = unsampled.model_copy(update={"layout": layout})
            source_photos = open_dataset(data, images.cache, audit.kaggle_versions).photos
            # Before format 3, a table's absolute cell was the sample's path.
            source_photos = [
                replace(photo, path=photo.file.as_posix())
                if photo.file.as_posix() in rows
                else photo
                for photo in source_photos
            ]
            photos = [
                replace(photo, label=rows[photo.path].label)
                for photo in source_photos
                if photo.path in rows
            ]
            if len(photos) < len(rows):
                continue
            dataset = images.scan_dataset(Dataset(photos, schema=audit.schema))
        except KcottonError as error:
            if layout == settings.layout:
                error_message = str(error)
            continue
        digest_matches = [
            rows[photo.path].digest in (None, photo.origin.digest) for photo in dataset.photos
        ]
        if sum(digest_matches) == len(rows):
            return dataset
    raise KcottonError(
        f"{error_message} This needs the run's photos: name them with {format_argument('data')} "
        f"(for teach, {format_argument('originals')})."
    )
