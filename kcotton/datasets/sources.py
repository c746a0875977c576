"""Opens `--data` values, or a survey's source, as one sample table."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kcotton.datasets import kaggle
from kcotton.datasets.archives import is_archive, strip_archive_suffix
from kcotton.datasets.dataset import Dataset, Design, Photo, get_canonical_spellings, normalize_name
from kcotton.datasets.directory_names import find_split_name, is_generic_name, parse_split_name
from kcotton.datasets.discovery import find_photos
from kcotton.datasets.groups import link_groups
from kcotton.datasets.label_resolution import inherit_aliases, is_stored, resolve_labels
from kcotton.datasets.label_schema import LabelSchema
from kcotton.datasets.listing import list_directory, pop_mask_directory
from kcotton.datasets.reading import read_source
from kcotton.datasets.review_history import read_class_renames, select_renames
from kcotton.datasets.synthetic import get_sample_directory
from kcotton.datasets.tables.columns import NO_COLUMN, SURVEY_ROLES, LabelHints
from kcotton.recipe.schema import Data
from kcotton.utils.arguments import format_argument
from kcotton.utils.errors import KcottonError, suggest_choice


def open_dataset(
    settings: Data,
    cache: Path,
    kaggle_versions: Mapping[str, int] | None = None,
    *,
    schema: LabelSchema | None = None,
    run_settings: Data | None = None,
    healthy: Sequence[str] | None = None,
) -> Dataset:
    """Read the labeled photos of every source.

    Args:
        settings: The sources, and how to read them.
        cache: Where archives are unpacked.
        kaggle_versions: Pins the versions that a run first read.
        schema: A trained model's schema, to which the labels and grades are converted. A
            plain one converts nothing.
        run_settings: The `data` section of that model's run. Its label columns, separator and
            grade column apply to a table that has them, unless `settings` names others.
        healthy: The value of `not_sure.healthy`.
    """
    hints = LabelHints(schema or LabelSchema(), run_settings or Data())
    sources = settings.sources or [str(get_sample_directory(cache))]
    parts = [
        _open_source(source, settings, cache, kaggle_versions or {}, hints) for source in sources
    ]
    if not settings.sources:
        parts = [replace(parts[0], synthetic=True)]
    _check_settings_apply(parts, settings)
    parts = _resolve_source_splits(parts, settings.sources)
    settings = _inherit_class_renames(parts, settings)
    settings = inherit_aliases(parts, settings, hints.settings.aliases, hints.schema)
    parts = resolve_labels(parts, settings, None if hints.schema.is_plain else schema, healthy)
    names = [get_source_name(source) for source in settings.sources] or ["sample"]
    parts = [
        _subsample_dataset(_normalize_names(part, name, settings), settings)
        for part, name in zip(parts, _deduplicate_names(names), strict=True)
    ]
    return parts[0] if len(parts) == 1 else _merge_datasets(parts, settings.group_scope)


def open_survey_samples(source: Path, cache: Path, columns: Mapping[str, str]) -> Dataset:
    """Read a survey's photos, which need no labels.

    A file has several rows if several phone logs list it, or a table lists it under several
    designs. A design cell is None if its column is absent or empty. A photo outside any plot's
    directory is in a plot with the source's name.

    Args:
        source: A directory, archive or table.
        cache: Where archives are unpacked.
        columns: The heading for each role in `SURVEY_ROLES` that the user named, or `none`.
    """
    for role in columns:
        if role not in SURVEY_ROLES:
            raise KcottonError(
                f"{format_argument('columns')} has no role {role!r}. "
                f"{suggest_choice(role, SURVEY_ROLES)}"
            )
    if not source.exists():
        raise KcottonError(f"{source} does not exist.")
    dataset = read_source(source.absolute(), Data(), cache, str(source), columns)
    if not dataset.photos:
        example = "".join(f" {file.path}: {file.reason}." for file in dataset.skipped_files[:1])
        raise KcottonError(f"No photo of {source} was found.{example}")
    name = get_source_name(str(source))
    designs = [photo.design for photo in dataset.photos]
    if not dataset.has_table or columns.get("plot") == NO_COLUMN:
        designs = [design if any(design[:3]) else design._replace(plot=name) for design in designs]
    spellings_by_column = [
        get_canonical_spellings(set(filter(None, cells))) for cells in zip(*designs, strict=True)
    ]
    photos = [
        replace(
            photo,
            source=name,
            design=Design(
                *(
                    names.get(cell or "")
                    for names, cell in zip(spellings_by_column, design, strict=True)
                )
            ),
        )
        for photo, design in zip(dataset.photos, designs, strict=True)
    ]
    return replace(dataset, photos=photos)


def open_table(table: Path, cache: Path, schema: LabelSchema | None = None) -> Dataset:
    """Read only the labels of a table, without using its plots and plants as groups."""
    return open_dataset(Data(sources=[str(table)], group_column="none"), cache, schema=schema)


def list_unlabeled_photos(paths: Iterable[str]) -> list[Photo]:
    """Return each distinct file in `paths`, and each photo under its directories."""
    return [Photo(str(file), file, label="") for file in dict.fromkeys(find_photos(paths))]


def _inherit_class_renames(parts: list[Dataset], settings: Data) -> Data:
    """Add an alias for each class in `parts` that the review of a source's table renamed."""
    renames = read_class_renames(settings.sources)
    if not renames:
        return settings
    target_by_key = {normalize_name(name): target for name, target in settings.aliases.items()}
    aliases = {}
    for part in parts:
        for name, new_name in select_renames(renames, part.classes).items():
            if normalize_name(name) not in target_by_key:
                aliases[name] = target_by_key.get(normalize_name(new_name), new_name)
                part.notes.append(
                    f"{name!r} is read as {aliases[name]!r}, as the review renamed it."
                )
    # The review saw the classes after `settings.aliases`, so it may have renamed their targets.
    for name, target in settings.aliases.items():
        new_target = renames.get(normalize_name(target), target)
        aliases[name] = target if normalize_name(new_target) in target_by_key else new_target
    return settings.model_copy(update={"aliases": aliases})


def _check_settings_apply(parts: list[Dataset], settings: Data) -> None:
    """Raise if a column or layout setting applies to no source. `photos.zip` has applied both."""
    if settings.layout and all(part.has_table for part in parts):
        raise KcottonError(
            f"data.layout={settings.layout} would have no effect, since the data was read from a "
            "table. Remove data.layout, or give the directory of photos as the data."
        )
    if any(part.has_table or is_stored(part) for part in parts):
        if settings.grade_column not in (None, NO_COLUMN) and not any(
            part.schema.grades for part in parts
        ):
            raise KcottonError(
                f"No photo has a grade in data.grade_column={settings.grade_column}."
            )
        return
    for key in ("path_column", "label_column", "grade_column", "group_column", "split_column"):
        if (value := getattr(settings, key)) and value != NO_COLUMN:
            raise KcottonError(
                f"data.{key}={value} would have no effect, since the data was read from its "
                "directories. Give the table itself as the data."
                + (" If the classes are grades, set data.grade_order." * (key == "grade_column"))
            )


def _resolve_source_splits(parts: list[Dataset], sources: list[str]) -> list[Dataset]:
    """Return `parts` with splits assigned from `sources`, or cleared if there is only one split.

    `train.csv` alone is the whole dataset. Together with `test.csv`, it is the training split.
    """
    if len(parts) > 1:
        parts = list(map(_assign_split, parts, _get_source_splits(sources)))
    if len({photo.split or "train" for part in parts for photo in part.photos}) > 1:
        for part, source in zip(parts, sources, strict=False):
            if split := _get_only_split(part):
                part.notes.append(f"All of {source} is in the {split} split.")
        return parts
    return [
        replace(part, photos=[replace(photo, split=None) for photo in part.photos])
        # A run's `photos.zip` has its final splits.
        if _get_only_split(part) and not part.photos[0].stored_from
        else part
        for part in parts
    ]


def _get_only_split(dataset: Dataset) -> str | None:
    splits = {photo.split for photo in dataset.photos}
    return splits.pop() if len(splits) == 1 else None


def _get_source_splits(sources: list[str]) -> list[str | None]:
    """Return the split that each source's path names, by the rule for sibling directories."""
    names = list(map(get_source_name, sources))
    source_splits = list(map(find_split_name, names))
    for index, source in enumerate(sources):
        # As in `train/images` and `train/labels.csv`.
        path = Path(source).expanduser().absolute()
        if is_generic_name(names[index]) or path.is_file() or names.count(names[index]) > 1:
            source_splits[index] = source_splits[index] or parse_split_name(path.parent.name)
    is_split_level = "train" in source_splits and len(set(source_splits) - {None}) > 1
    return source_splits if is_split_level else list(map(parse_split_name, names))


def _assign_split(dataset: Dataset, split: str | None) -> Dataset:
    """Return `dataset` with `split` assigned to each photo that has no split."""
    photos = [replace(photo, split=photo.split or split) for photo in dataset.photos]
    return replace(dataset, photos=photos)


def _deduplicate_names(names: list[str]) -> list[str]:
    return [
        f"{name}-{number}" if names.count(name) > 1 else name
        for number, name in enumerate(names, 1)
    ]


def _normalize_names(dataset: Dataset, name: str, settings: Data) -> Dataset:
    """Return `dataset` with its source's `name`, and one spelling for each plant."""
    plants = {}
    if settings.subfolders == "group":
        plants = get_canonical_spellings({photo.group for photo in dataset.photos if photo.group})
    photos = [
        replace(photo, group=plants.get(photo.group or ""), source=photo.source or name)
        for photo in dataset.photos
    ]
    return replace(dataset, photos=photos)


def get_source_name(source: str) -> str:
    if kaggle_dataset := kaggle.parse_source(source):
        return kaggle_dataset.name.partition("/")[2]
    path = Path(source).expanduser().resolve()
    if path.is_dir():
        return path.name
    return strip_archive_suffix(path.name) if is_archive(path.name) else path.stem


def _open_source(
    source: str, settings: Data, cache: Path, kaggle_versions: Mapping[str, int], hints: LabelHints
) -> Dataset:
    if kaggle_dataset := kaggle.parse_source(source):
        directory, version = kaggle.download_dataset(kaggle_dataset, kaggle_versions)
        versions = {kaggle_dataset.name: version} if version else {}
        dataset = read_source(directory, settings, cache, source, hints=hints)
        return replace(dataset, kaggle_versions=versions)
    path = Path(source).expanduser()
    if not path.exists():
        raise KcottonError(f"{source} does not exist.")
    return read_source(path.absolute(), settings, cache, source, hints=hints)


def _merge_datasets(parts: list[Dataset], group_scope: str) -> Dataset:
    """Concatenate sources. Each path is prefixed with its source's name."""
    linked_photos, group_notes = link_groups([part.photos for part in parts], group_scope)
    parts = [
        replace(part, photos=photos) for part, photos in zip(parts, linked_photos, strict=True)
    ]
    merged_dataset = Dataset([], schema=parts[0].schema)
    # A review's table lists photos that it corrects, which must not be counted twice.
    other_source_files = set()
    if any(part.corrections for part in parts):
        uncorrected_parts = [part for part in parts if not part.corrections]
        other_source_files = {
            photo.file.resolve() for part in uncorrected_parts for photo in part.photos
        }
    for part in parts:
        for photo in part.photos:
            if not part.corrections or photo.file.resolve() not in other_source_files:
                merged_dataset.photos.append(replace(photo, path=f"{photo.source}/{photo.path}"))
        prefix = f"{part.photos[0].source}/" if part.photos else ""
        merged_dataset.skipped |= {prefix + path: reason for path, reason in part.skipped.items()}
        merged_dataset.corrections |= part.corrections
        merged_dataset.declined += part.declined
        merged_dataset.kaggle_versions |= part.kaggle_versions
        merged_dataset.class_mappings |= part.class_mappings
        merged_dataset.notes += part.notes
        if part.masks:
            merged_dataset.notes.append(
                f"To use the masks in {part.masks}, name them in explain.masks."
            )
    merged_dataset.notes += group_notes
    return merged_dataset


def _subsample_dataset(dataset: Dataset, settings: Data) -> Dataset:
    """Apply `data.per_class` and `data.imbalance` to one source."""
    indices_by_class = defaultdict(list)
    for index, photo in enumerate(dataset.photos):
        indices_by_class[photo.label].append(index)
    rng = np.random.default_rng(0)
    sampled_indices: list[int] = []
    for _, class_indices in sorted(indices_by_class.items()):
        count = max(1, round(len(class_indices) * rng.uniform(settings.imbalance, 1)))
        sampled_indices += rng.permutation(class_indices)[:count][: settings.per_class].tolist()
    if len(sampled_indices) == len(dataset.photos):
        return dataset
    counts = f"{len(sampled_indices)} of a source's {len(dataset.photos)}"
    note = f"Sampled {counts} photos, as the recipe asks."
    photos = [dataset.photos[index] for index in sorted(sampled_indices)]
    return replace(dataset, photos=photos, notes=[*dataset.notes, note])


UNLABELLED = "unlabelled"


def open_unlabeled_with_masks(settings: Data) -> Dataset | None:
    """Read an unlabeled dataset with masks from the only source in `settings`.

    Return None unless masks are set, and the source is one directory of photos and no table.
    """
    if not (settings.masks or settings.mask_classes) or len(settings.sources) != 1:
        return None
    source = Path(settings.sources[0])
    if not source.is_dir():
        return None
    listing = list_directory(source)
    masks = pop_mask_directory(listing)
    if listing.others or len({file.parent for file in listing.photos.values()}) != 1:
        return None
    photos = [
        Photo(path, file, UNLABELLED, source=source.name) for path, file in listing.photos.items()
    ]
    note = "The photos have no classes, so a model can learn only their severity."
    return Dataset(photos, notes=[note], masks=masks)
