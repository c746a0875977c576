"""The inputs and outputs of the export stage. `export/checks.json` holds one `ExportChecks`."""

from dataclasses import dataclass

import numpy as np

from kcotton.model_selection.split_table import compute_inverse_frequency_weights
from kcotton.recipe.schema import Export
from kcotton.tasks.scores import Scores
from kcotton.utils.records import Record

MODEL_TFLITE, HEATMAP_TFLITE, SAVED_MODEL = "model.tflite", "heatmap.tflite", "saved_model"


def list_file_names(settings: Export) -> list[str]:
    """Return the file names of the models that `settings` requests."""
    is_requested = {
        MODEL_TFLITE: "tflite" in settings.formats,
        HEATMAP_TFLITE: settings.heatmap,
        SAVED_MODEL: "saved_model" in settings.formats,
    }
    return [name for name, requested in is_requested.items() if requested]


@dataclass(frozen=True)
class CheckSet:
    """The test and validation rows that an exported file may be scored on, in that order."""

    labels: np.ndarray
    copies: np.ndarray
    """The duplicate group ID of each row."""
    held_out: np.ndarray
    """Which rows the model did not train on. Only those count in a reported accuracy."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> "CheckSet":
        return CheckSet(self.labels[rows], self.copies[rows], self.held_out[rows])

    @property
    def weights(self) -> np.ndarray:
        """The sample weights, which sum to 1 within each duplicate group."""
        return compute_inverse_frequency_weights(self.copies)

    @property
    def distinct_count(self) -> int:
        return len(np.unique(self.copies))


@dataclass(frozen=True)
class Converted:
    """The first batch's scores from the models that only TensorFlow can run."""

    keras: Scores | None
    saved_model: Scores | None = None
    saved_model_ms: float = 0.0


class Agreement(Record):
    accuracy: float
    difference: float
    """The largest difference between the file's probabilities and Keras's."""
    same_answer: float
    """The fraction of photos that get Keras's answer, "not sure" included."""
    keras_accuracy: float | None = None
    """Keras's accuracy on the photos that `accuracy` is from."""
    photos: int | None = None
    """The distinct held-out photo count for `accuracy` and `keras_accuracy`."""
    compared_photos: int | None = None
    """The distinct photo count for `difference`, `same_answer` and the verification."""


class ExportedFile(Agreement):
    precision: str
    size_mb: float
    latency_ms: float
    example: list[float]
    """The output for `test_photo.png`. Named outputs are concatenated in the file's order."""
    operators: dict[str, int] | None = None
    oldest_runtime: str | None = None
    digest: str | None = None
    """The content digest. A later export copies the file only if this still matches."""


class ExportChecks(Record):
    photos: int
    """The held-out photo count for `keras_accuracy` and the first file's accuracy."""
    keras_accuracy: float
    files: dict[str, ExportedFile]
    model_digest: str | None = None
    """The digest of the `.keras` file that was exported."""
    max_drop: float | None = None
    """The `export.max_drop` that the files passed."""
    web_mb: float | None = None
    """The size of `web/index.html`, which embeds one of the TFLite files."""
