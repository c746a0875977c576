"""Runs a Keras or TFLite model on photos. With a TFLite file, Keras is never imported."""

import abc
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kcotton.datasets.healthy import get_format_1_healthy_classes, get_healthy_classes
from kcotton.datasets.inputs import PhotoInput
from kcotton.datasets.label_schema import LabelSchema
from kcotton.image.decoding import Preprocessor, UnreadablePhotoError
from kcotton.inference.mask_files import get_mask_paths, write_mask
from kcotton.inference.named_outputs import join_outputs
from kcotton.inference.prediction import Prediction
from kcotton.tasks.factory import load_task
from kcotton.tasks.scores import Scores
from kcotton.tasks.single_label import SINGLE_LABEL
from kcotton.tasks.task import Task
from kcotton.utils import backend
from kcotton.utils.errors import KcottonError
from kcotton.utils.native_logs import suppress_native_logs
from kcotton.utils.parallel import get_worker_count, map_in_threads
from kcotton.utils.progress import show_progress
from kcotton.utils.records import Record

if TYPE_CHECKING:
    from kcotton.models.classifier import Classifier

LITE_METADATA_FILE = "kcotton.json"
_MAX_METADATA_BYTES = 10**7
# Photos decoded ahead of the model: a GPU's whole batch.
_BATCH_SIZE = 64


class Predictor(abc.ABC):
    """A loaded model. Any number of threads may share it."""

    classes: list[str]
    healthy: list[str]
    """The subset of `classes` that are not diseases."""
    preprocessor: Preprocessor
    measures_severity: bool
    task: Task = SINGLE_LABEL

    @property
    def schema(self) -> LabelSchema:
        return self.task.schema

    @abc.abstractmethod
    def score(self, pixels: np.ndarray) -> Scores:
        """Return the model's output for a batch of preprocessed photos."""

    def create_prediction(self, path: str, scores: Scores) -> Prediction:
        """Return the prediction for `path` from a single row of this model's `scores`."""
        return Prediction.from_scores(path, scores, self.classes, self.healthy)

    def predict(
        self, photos: Sequence[PhotoInput], masks_out: Path | None = None
    ) -> Iterator[Prediction]:
        """Yield a prediction for each photo. An unreadable one has a `reason`, and no label."""
        if masks_out and not self.measures_severity:
            raise KcottonError(
                f"Cannot write to {masks_out}. "
                "This model predicts no masks. Train one with recipes/severity.yaml."
            )
        mask_paths = get_mask_paths(photos, masks_out) if masks_out else {}
        results = self.iter_scores(photos, lambda photo: self.preprocessor.read(photo.data))
        for photo, result in zip(photos, results, strict=True):
            if isinstance(result, UnreadablePhotoError):
                yield Prediction.from_read_error(photo.name, result.reason, self.schema)
                continue
            if mask_paths and result.regions is not None:
                write_mask(mask_paths[photo.name], photo, result.regions[0])
            yield self.create_prediction(photo.name, result)

    def iter_scores[T](
        self, photos: Sequence[T], read: Callable[[T], np.ndarray]
    ) -> Iterator[Scores | UnreadablePhotoError]:
        """Yield each photo's scores. `read` returns preprocessed pixels, prefetched in threads."""

        def read_or_get_error(photo: T) -> np.ndarray | UnreadablePhotoError:
            try:
                return read(photo)
            except UnreadablePhotoError as error:
                return error

        with show_progress("Predicting", len(photos), shown=len(photos) > 16) as advance:
            for batch in batched(
                map_in_threads(read_or_get_error, photos, _BATCH_SIZE), _BATCH_SIZE
            ):
                readable = [result for result in batch if isinstance(result, np.ndarray)]
                rows = iter(self.score(np.stack(readable)).split_rows() if readable else ())
                for result in batch:
                    yield result if isinstance(result, UnreadablePhotoError) else next(rows)
                advance(len(batch))


class LiteMetadata(Record):
    """What kcotton attaches to a TFLite file, as `LITE_METADATA_FILE`."""

    classes: list[str]
    healthy: list[str] | None = None
    precision: str
    operators: dict[str, int]
    """The version that the file needs of each built-in operator."""
    oldest_runtime: str
    outputs: tuple[str, ...] = ("scores",)
    """In order. After those of `named_outputs.py` may come `heatmap`, `severity` and `regions`."""
    task: dict[str, Any] | None = None
    """The result of `Task.get_config`. A file for one class per photo has none."""


class LitePredictor(Predictor):
    def __init__(self, file: Path) -> None:
        from ai_edge_litert.interpreter import Interpreter

        try:
            with zipfile.ZipFile(file) as archive, archive.open(LITE_METADATA_FILE) as stream:
                self.metadata = LiteMetadata.model_validate_json(stream.read(_MAX_METADATA_BYTES))
            self.task = load_task(self.metadata.task, self.metadata.classes)
            # Given a path, LiteRT could not open one with accents on Windows.
            content = file.read_bytes()
            with suppress_native_logs():
                self._interpreter = Interpreter(
                    model_content=content, num_threads=get_worker_count()
                )
                self._interpreter.allocate_tensors()
        except (zipfile.BadZipFile, KeyError, ValueError, RuntimeError) as error:
            raise KcottonError(f"{file} is not a valid kcotton TFLite file ({error}).") from None
        self._input = self._interpreter.get_input_details()[0]
        outputs = zip(self.metadata.outputs, self._interpreter.get_output_details(), strict=False)
        self._outputs = {name: output["index"] for name, output in outputs if name != "heatmap"}
        self.measures_severity = "severity" in self.metadata.outputs
        self._lock = threading.Lock()
        self.classes = self.metadata.classes
        if self.metadata.healthy is None:
            self.healthy = get_format_1_healthy_classes(self.classes)
        else:
            self.healthy = get_healthy_classes(self.classes, self.metadata.healthy)
        self.preprocessor = Preprocessor(int(self._input["shape"][1]))

    def score(self, pixels: np.ndarray) -> Scores:
        rows = []
        for photo in pixels:
            with self._lock:
                self._interpreter.set_tensor(self._input["index"], photo[None].astype("float32"))
                self._interpreter.invoke()
                outputs = {
                    name: self._interpreter.get_tensor(index)
                    for name, index in self._outputs.items()
                }
            rows.append(join_outputs(outputs, self.task))
        return Scores.concatenate(rows)


class KerasPredictor(Predictor):
    def __init__(self, classifier: "Classifier") -> None:
        from kcotton.models.runner import Runner

        self.classes, self.preprocessor = classifier.classes, classifier.preprocessor
        self.healthy, self.measures_severity = classifier.healthy, classifier.segmenter is not None
        self.task = classifier.task
        with backend.KERAS_LOCK:
            self._single_runner = Runner(classifier.model, batch=1, allow_xla=False)
            self._batch_runner = Runner(classifier.model)

    def score(self, pixels: np.ndarray) -> Scores:
        # A batch is padded to its full size, which would waste most of it on one or two photos.
        runner = self._single_runner if len(pixels) < 3 else self._batch_runner
        return Scores(*runner(pixels), task=self.task)


def open_predictor(model: str | Path) -> Predictor:
    """Return the fastest predictor for a run directory, a `.keras` file or a `.tflite` file."""
    file = find_model_file(model)
    if file.suffix.lower() == ".tflite":
        return LitePredictor(file)
    backend.import_keras()
    from kcotton.models.classifier import Classifier

    return KerasPredictor(Classifier.load(file))


def find_model_file(model: str | Path) -> Path:
    """Return `model` if it is a file, else that directory's model file, preferring TFLite."""
    path = Path(model).expanduser()
    if path.is_dir():
        for name in ("export/model.tflite", "model.tflite", "model.keras"):
            if (path / name).is_file():
                return path / name
        raise KcottonError(
            f"{path} contains no trained model. Run its recipe again to finish it or, "
            "for a study, name one of the runs inside it."
        )
    if not path.exists():
        raise KcottonError(f"{path} does not exist.")
    if path.suffix.lower() not in (".keras", ".tflite"):
        raise KcottonError(f"{path} is not a run directory, a .keras file or a .tflite file.")
    return path


def find_keras_file(model: str | Path) -> Path | None:
    """Return the Keras file, which heatmaps need, or None if there is only a TFLite file."""
    file = find_model_file(model)
    if file.suffix.lower() == ".keras":
        return file.absolute()
    keras_file = Path(model).expanduser() / "model.keras"
    return keras_file.absolute() if keras_file.is_file() else None
