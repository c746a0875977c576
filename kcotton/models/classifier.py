"""The whole model: photo, branches, head and decision."""

import contextlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
from packaging.version import Version

from kcotton.backbones.branch import MAP, PHOTO, list_output_taps, list_vector_taps
from kcotton.datasets.healthy import get_format_1_healthy_classes
from kcotton.image.decoding import Preprocessor
from kcotton.layers.core import Tensor
from kcotton.layers.decision import Severity
from kcotton.models.head import Tap, apply_head, get_head_taps
from kcotton.models.segmenter import SEGMENTER
from kcotton.tasks.factory import load_task
from kcotton.utils import backend
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import write_atomically
from kcotton.utils.native_logs import suppress_native_logs

# Layer names in saved models, which must not change.
DETECTORS_LAYER, DECISION = "strangeness", "decision"


def get_vector_taps(branches: Sequence[keras.Model]) -> list[Tap]:
    """Return the taps of every vector output, which the detectors read."""
    return [Tap(branch.name, name) for branch in branches for name in list_vector_taps(branch)]


def get_map_taps(head: keras.Model) -> list[Tap]:
    """Return the feature maps that `head` reads. The damage detector reads them too."""
    return [tap for tap in get_head_taps(head) if tap.name == MAP]


def get_detector_taps(
    branches: Sequence[keras.Model], head: keras.Model, detectors: keras.Layer
) -> list[Tap]:
    """Return the taps that are the inputs of `detectors`, in order."""
    return [*get_vector_taps(branches), *get_map_taps(head)[: detectors.map_count]]


def run_branches(branches: Sequence[keras.Model], photo: Tensor) -> dict[Tap, Tensor]:
    """Apply `branches` to `photo`, and return their output tensors by tap."""
    tensors = {}
    for branch in branches:
        for name, tensor in zip(list_output_taps(branch), branch(photo), strict=True):
            tensors[Tap(branch.name, name)] = tensor
    return tensors


def _compute_scores(
    branches: Sequence[keras.Model],
    head: keras.Model,
    detectors: keras.Layer,
    decision: keras.Layer,
    taps: Mapping[Tap, Tensor],
    logits: Tensor,
) -> Tensor:
    detector_taps = get_detector_taps(branches, head, detectors)
    return decision([logits, detectors([taps[tap] for tap in detector_taps])])


def build_severity_outputs(
    segmenter: keras.Model, photo: Tensor, taps: Mapping[Tap, Tensor], scores: Tensor
) -> list[Tensor]:
    """Return the `severity` and `regions` output tensors."""
    inputs = {tap: photo if tap.name == PHOTO else taps[tap] for tap in get_head_taps(segmenter)}
    regions = keras.layers.Softmax(name="regions")(apply_head(segmenter, inputs))
    return [Severity(name="severity")([regions, scores]), regions]


def _check_keras_version(file: Path) -> None:
    """Raise KcottonError if a later Keras version than this one saved `file`."""
    with contextlib.suppress(ValueError, KeyError, OSError, zipfile.BadZipFile):
        with zipfile.ZipFile(file) as archive, archive.open("metadata.json") as stream:
            saved_version = json.loads(stream.read(10**4))["keras_version"]
        if Version(saved_version) > Version(keras.__version__):
            raise KcottonError(
                f"{file} was saved by Keras {saved_version}, and Keras {keras.__version__} "
                "cannot read it. Upgrade Keras, or use the run's TFLite file."
            )


class Classifier:
    """Exposes the parts of the saved Keras model, which takes RGB 0-255 and gives `Scores`."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.head = model.get_layer("head")
        self.detectors, self.decision = model.get_layer(DETECTORS_LAYER), model.get_layer(DECISION)
        # The head's inputs keep the recipe's order, which `model.layers` does not.
        branch_names = dict.fromkeys(tap.branch for tap in get_head_taps(self.head))
        self.branches = [model.get_layer(name) for name in branch_names]
        self.segmenter = next((layer for layer in model.layers if layer.name == SEGMENTER), None)
        self.classes = list(self.decision.classes)
        self.task = load_task(getattr(self.decision, "task_config", None), self.classes)
        self.healthy = get_format_1_healthy_classes(self.classes)
        if self.decision.healthy is not None:
            self.healthy = [self.classes[index] for index in self.decision.healthy]
        self.preprocessor = Preprocessor(model.input_shape[1], self.decision.enhance)

    @classmethod
    def from_components(
        cls,
        branches: Sequence[keras.Model],
        head: keras.Model,
        detectors: keras.Layer,
        decision: keras.Layer,
        segmenter: keras.Model | None = None,
    ) -> "Classifier":
        photo = keras.Input(branches[0].input_shape[1:], name=PHOTO)
        taps = run_branches(branches, photo)
        scores = _compute_scores(branches, head, detectors, decision, taps, apply_head(head, taps))
        outputs = (
            [scores, *build_severity_outputs(segmenter, photo, taps, scores)]
            if segmenter
            else scores
        )
        return cls(keras.Model(photo, outputs, name="kcotton"))

    @classmethod
    def load(cls, file: Path) -> "Classifier":
        try:
            with backend.KERAS_LOCK, suppress_native_logs():
                return cls(keras.saving.load_model(file, compile=False, safe_mode=True))
        except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
            _check_keras_version(file)
            raise KcottonError(f"{file} is not a valid kcotton model: {error!s:.300}") from error

    def save(self, file: Path) -> None:
        with write_atomically(file) as temporary_file:
            self.model.save(temporary_file)

    def compute_scores(self, taps: Mapping[Tap, Tensor], logits: Tensor) -> Tensor:
        """Compute the model's scores from its taps and logits."""
        return _compute_scores(
            self.branches, self.head, self.detectors, self.decision, taps, logits
        )
