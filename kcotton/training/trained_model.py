"""The result of one fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import keras
import numpy as np

from kcotton.features.extract import View
from kcotton.layers.decision import Detectors
from kcotton.models.classifier import get_detector_taps, get_vector_taps
from kcotton.models.head import Tap, apply_head, get_head_taps
from kcotton.training.encoder import Encoder
from kcotton.training.records import Epoch
from kcotton.utils import backend

_BATCH_SIZE = 64


@dataclass(frozen=True)
class TrainedModel:
    """It owns every weight that was trained, so later fits leave it as it is."""

    encoder: Encoder
    head: keras.Model
    detectors: Detectors
    history: list[Epoch]
    teacher: "TrainedModel | None" = None

    def predict(self, views: Sequence[View]) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and the detector scores of `views`."""
        taps = get_detector_taps(self.encoder.branches, self.head, self.detectors)
        results = [
            (logits, keras.ops.convert_to_numpy(self.detectors([values[tap] for tap in taps])))
            for logits, values in _run_batches(self.encoder, self.head, views, taps)
        ]
        logits, detector_scores = map(np.concatenate, zip(*results, strict=True))
        return logits, detector_scores


def compute_logits(encoder: Encoder, head: keras.Model, views: Sequence[View]) -> np.ndarray:
    """Return the logits of `head` for `views`."""
    return np.concatenate([logits for logits, _ in _run_batches(encoder, head, views, [])])


def _run_batches(
    encoder: Encoder, head: keras.Model, views: Sequence[View], extra_taps: Sequence[Tap]
) -> Iterator[tuple[np.ndarray, dict[Tap, np.ndarray]]]:
    """Yield the logits of each batch of `views`, and the values of its taps, from one pass."""
    taps = list(dict.fromkeys([*get_head_taps(head), *extra_taps]))
    for batch in batched(views, _BATCH_SIZE):
        values = dict(zip(taps, encoder.read_taps(taps, batch), strict=True))
        # The head runs eagerly, since compiling it takes longer than the forward pass.
        with backend.disable_gradients():
            logits = keras.ops.convert_to_numpy(apply_head(head, values))
        yield logits, values


def read_vectors(encoder: Encoder, views: Sequence[View]) -> list[np.ndarray]:
    """Return the vector taps of `encoder` for `views`, without reading feature maps."""
    taps = get_vector_taps(encoder.branches)
    results = [encoder.read_taps(taps, batch) for batch in batched(views, _BATCH_SIZE)]
    return list(map(np.concatenate, zip(*results, strict=True)))
