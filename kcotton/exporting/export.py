"""The export stage: converts a model, then reopens each file and checks it against Keras."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from kcotton.exporting.metadata import list_label_files
from kcotton.exporting.records import (
    SAVED_MODEL,
    Agreement,
    CheckSet,
    Converted,
    ExportChecks,
    ExportedFile,
    list_file_names,
)
from kcotton.exporting.verify import is_decided, verify_agreement
from kcotton.features.image_cache import ImageCache
from kcotton.image.decoding import Preprocessor
from kcotton.inference.named_outputs import split_scores
from kcotton.inference.predictor import LitePredictor, Predictor
from kcotton.model_selection.split_table import SplitTable
from kcotton.recipe.catalog import ENHANCED_EXPORT_ERROR
from kcotton.recipe.schema import Export, Recipe
from kcotton.tasks.factory import create_task
from kcotton.tasks.scores import Scores
from kcotton.training.records import Training
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import compute_file_digest, compute_fingerprint, get_disk_usage, write_text
from kcotton.utils.progress import log_info
from kcotton.utils.tensorflow_process import TensorFlowChild
from kcotton.utils.usage import measure_median_ms

# One batch suffices to verify a float file. An int8 file is verified sequentially, by batch.
_BATCH_SIZE, _MAX_INT8_ROWS = 24, 400
# TensorFlow's guide to quantization asks for 100 to 500 samples.
CALIBRATION_PHOTOS = 128
_CONVERT_MODULE = "kcotton.exporting.convert"
_TEST_PHOTO = "test_photo.png"
# Two files of one conversion run the same operators, so they agree to within float rounding.
_EQUALITY_TOLERANCE, _EQUALITY_PHOTO_COUNT = 1e-5, 3


def export_model(
    model: Path,
    recipe: Recipe,
    training: Training,
    table: SplitTable,
    images: ImageCache,
    output_directory: Path,
    converter: TensorFlowChild,
    previous: tuple[Path, ExportChecks] | None = None,
) -> ExportChecks:
    """Write the recipe's formats of the `.keras` file `model` to `output_directory`.

    `previous` is the directory and the record of an earlier export. Its files are copied where the
    model and the settings would produce them again.
    """
    if recipe.model.enhance and not recipe.distil.student:
        raise KcottonError(ENHANCED_EXPORT_ERROR)
    settings, preprocessor = _resolve_settings(recipe), Preprocessor(recipe.saved_size)

    def read_pixels(rows: np.ndarray) -> np.ndarray:
        return np.array([images.get(photo, preprocessor) for photo in table.get_photos(rows)])

    rows = _select_check_rows(table, settings.precision)
    pixels = read_pixels(rows[:_BATCH_SIZE])
    Image.fromarray(pixels[0]).save(output_directory / _TEST_PHOTO)
    task = create_task(table.schema, training.classes)
    for file_name, text in list_label_files(task).values():
        write_text(output_directory / file_name, text)

    names = list_file_names(settings)
    model_digest, files = _compute_digest(model), {}
    if previous and previous[1].model_digest == model_digest:
        files = _copy_unchanged_files(*previous, output_directory, settings)
    if missing_names := [name for name in names if name not in files]:
        calibration_rows = rows[:0]
        if settings.precision == "int8":
            calibration_rows = table.sample_balanced_rows(
                table.get_rows("train"), CALIBRATION_PHOTOS
            )
        model, output_directory = model.absolute(), output_directory.absolute()
        # Cached features are rounded, which only the int8 tolerances allow. They give no severity.
        uses_cache = settings.precision == "int8" and not training.severity
        conversion_result: Converted = converter.call(
            _CONVERT_MODULE,
            "convert",
            model,
            output_directory,
            settings,
            pixels[:0] if uses_cache and SAVED_MODEL not in missing_names else pixels,
            read_pixels(calibration_rows),
            missing_names,
        )

        @functools.cache
        def load_batch(start: int) -> tuple[np.ndarray, Scores]:
            if not start and conversion_result.keras is not None:
                return pixels, conversion_result.keras
            batch_rows = rows[start : start + _BATCH_SIZE]
            batch, photos = read_pixels(batch_rows), table.get_photos(batch_rows)
            if uses_cache:
                return batch, converter.call(
                    _CONVERT_MODULE, "score_cached_features", model, photos, images
                )
            return batch, converter.call(_CONVERT_MODULE, "score_with_keras", model, batch)

        check_set = CheckSet(
            labels=task.encode_labels(table.labels[rows]),
            copies=table.copies[rows],
            held_out=~np.isin(table.splits[rows], training.trained_on),
        )
        lite_paths = [output_directory / name for name in missing_names if name != SAVED_MODEL]
        files |= _check_tflite_files(lite_paths, check_set, load_batch, settings)
        if SAVED_MODEL in missing_names:
            files[SAVED_MODEL] = _check_saved_model(
                output_directory, conversion_result, check_set, settings.max_drop
            )
    first_record = files[names[0]]
    return ExportChecks(
        photos=first_record.photos,
        keras_accuracy=first_record.keras_accuracy,
        files={name: files[name] for name in names},
        model_digest=model_digest,
        max_drop=settings.max_drop,
    )


def _resolve_settings(recipe: Recipe) -> Export:
    """Return `recipe.export`, with the TFLite files that the web format requires added."""
    settings = recipe.export
    if "web" not in settings.formats:
        return settings
    update = {"formats": [*settings.formats, "tflite"], "heatmap": recipe.can_export_heatmap}
    return settings.model_copy(update=update)


def _select_check_rows(table: SplitTable, precision: str) -> np.ndarray:
    """Return the row indices of `table` on which a file of this `precision` is verified.

    Test rows precede validation rows, since only they are always held out. The first row is the
    same at every precision, and becomes `test_photo.png`.
    """
    splits = table.get_rows("test"), table.get_rows("val")
    balanced_rows = np.concatenate(
        [table.sample_balanced_rows(rows, _BATCH_SIZE) for rows in splits]
    )
    if precision != "int8":
        return balanced_rows[:_BATCH_SIZE]
    shuffled_rows = np.concatenate([np.random.default_rng(0).permutation(rows) for rows in splits])
    rows = np.concatenate([balanced_rows[:1], shuffled_rows[shuffled_rows != balanced_rows[0]]])
    is_duplicate = np.ones(len(rows), bool)
    is_duplicate[np.unique(table.copies[rows], return_index=True)[1]] = False
    return np.concatenate([rows[~is_duplicate], rows[is_duplicate]])[:_MAX_INT8_ROWS]


def _copy_unchanged_files(
    source_directory: Path, checks: ExportChecks, output_directory: Path, settings: Export
) -> dict[str, ExportedFile]:
    """Copy the files whose records in `checks` are valid for `settings`. Return those records."""
    test_photo = source_directory / _TEST_PHOTO
    if (
        checks.max_drop is None
        or checks.max_drop > settings.max_drop
        or not test_photo.is_file()
        or test_photo.read_bytes() != (output_directory / _TEST_PHOTO).read_bytes()
    ):
        return {}
    files = {}
    for name in list_file_names(settings):
        record, path = checks.files.get(name), source_directory / name
        precision = "float32" if name == SAVED_MODEL else settings.precision
        if record and record.precision == precision and record.digest == _compute_digest(path):
            (shutil.copytree if path.is_dir() else shutil.copyfile)(path, output_directory / name)
            log_info(f"{name} is unchanged, so it is not converted again.")
            files[name] = record
    return files


def _compute_digest(path: Path) -> str:
    """Return the content digest of the file or directory `path`. A missing path hashes as empty."""
    files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    return compute_fingerprint([compute_file_digest(file) for file in files])


def _check_tflite_files(
    paths: list[Path],
    check_set: CheckSet,
    load_batch: Callable[[int], tuple[np.ndarray, Scores]],
    settings: Export,
) -> dict[str, ExportedFile]:
    """Verify the TFLite files at `paths`, and return their records by file name.

    A file whose scores equal those of the last verified file reuses its `Agreement`. `load_batch`
    returns the pixels and Keras's scores for the batch that starts at a given row.
    """
    files: dict[str, ExportedFile] = {}
    last_verified: tuple[Scores, Agreement] | None = None
    for path in paths:
        predictor, pixels = LitePredictor(path), load_batch(0)[0]
        sample_scores = predictor.score(pixels[:_EQUALITY_PHOTO_COUNT])
        if not (last_verified and _are_scores_equal(sample_scores, last_verified[0])):
            last_verified = (
                sample_scores,
                verify_file_in_batches(path.name, predictor, check_set, load_batch, settings),
            )
        latency_ms = measure_median_ms(functools.partial(predictor.score, pixels[:1]))
        record = _create_file_record(
            path, settings.precision, last_verified[1], sample_scores, latency_ms
        )
        runtime_fields = predictor.metadata.model_dump(include={"operators", "oldest_runtime"})
        files[path.name] = record.model_copy(update=runtime_fields)
    return files


def _are_scores_equal(first: Scores, second: Scores) -> bool:
    pairs = zip(first.outputs, second.outputs, strict=True)
    return all(np.allclose(*pair, rtol=0, atol=_EQUALITY_TOLERANCE) for pair in pairs)


def verify_file_in_batches(
    name: str,
    predictor: Predictor,
    check_set: CheckSet,
    load_batch: Callable[[int], tuple[np.ndarray, Scores]],
    settings: Export,
) -> Agreement:
    """Score batches until `is_decided` is true, then return the result of `verify_agreement`."""
    file_batches, keras_batches, scored_count = [], [], 0
    while True:
        pixels, reference_scores = load_batch(scored_count)
        # A batch ends at the last distinct photo, since the duplicates after it may not be needed.
        batch_size = (
            check_set.distinct_count - scored_count
            if scored_count < check_set.distinct_count
            else len(pixels)
        )
        file_batches.append(predictor.score(pixels[:batch_size]))
        keras_batches.append(reference_scores[:batch_size])
        scores, keras_scores = Scores.concatenate(file_batches), Scores.concatenate(keras_batches)
        scored_count = len(scores)
        if scored_count == len(check_set) or is_decided(
            settings.precision, scores, keras_scores, check_set, settings.max_drop
        ):
            return verify_agreement(
                name,
                settings.precision,
                scores,
                keras_scores,
                check_set[:scored_count],
                settings.max_drop,
            )


def _check_saved_model(
    output_directory: Path, conversion_result: Converted, check_set: CheckSet, max_drop: float
) -> ExportedFile:
    scores, keras_scores = conversion_result.saved_model, conversion_result.keras
    assert scores is not None
    assert keras_scores is not None
    agreement = verify_agreement(
        SAVED_MODEL, "float32", scores, keras_scores, check_set[: len(scores)], max_drop
    )
    return _create_file_record(
        output_directory / SAVED_MODEL,
        "float32",
        agreement,
        scores,
        conversion_result.saved_model_ms,
    )


def _create_file_record(
    path: Path, precision: str, agreement: Agreement, scores: Scores, latency_ms: float
) -> ExportedFile:
    return ExportedFile(
        **dict(agreement),
        precision=precision,
        size_mb=get_disk_usage(path) / 1e6,
        latency_ms=latency_ms,
        example=np.hstack([*split_scores(scores.values, scores.task).values()])[0].tolist(),
        digest=_compute_digest(path),
    )
