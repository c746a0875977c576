"""Runs a model's branches once per image, so that the CAMs need only its head.

The functions are compiled with TensorFlow, so other backends call them via `tensorflow_process`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from kcotton.backbones.branch import MAP, POOLED
from kcotton.datasets.dataset import normalize_name
from kcotton.layers.core import Tensor
from kcotton.models.classifier import Classifier, get_vector_taps, run_branches
from kcotton.models.head import Tap, apply_head, create_member_model, get_head_taps
from kcotton.models.runner import Runner
from kcotton.recipe.schema import Explain
from kcotton.tasks.scores import Scores
from kcotton.utils.errors import KcottonError, suggest_choice
from kcotton.xai import targets

# By default, deletion, insertion and ScoreCAM each need a multiple of this many forward passes.
_BATCH_SIZE = 6
# The ablated copies of the head's inputs are created 32 MB at a time.
_ABLATION_CHUNK_VALUES = 2**23


def open_explainer(keras_file: Path) -> "Explainer":
    """Return the explainer of `keras_file`. Compilation is slow, so the last two are cached."""
    return _load_explainer(keras_file, keras_file.stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)
def _load_explainer(keras_file: Path, modified_ns: int) -> "Explainer":
    return Explainer(Classifier.load(keras_file))


class Explainer:
    """The compiled forward, head and gradient functions of one model."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.task = classifier, classifier.task
        self.target_names = targets.list_target_names(self.task)
        self.branch_names = [branch.name for branch in classifier.branches]
        self.head_taps = get_head_taps(classifier.head)
        self.detail_functions: dict[str, Callable[..., list[Tensor]]] = {}
        """The compiled function of the `detail` method, cached by branch name."""
        self._member_model = create_member_model(classifier.head)

        photo = keras.Input(classifier.model.input_shape[1:])
        taps = run_branches(classifier.branches, photo)
        logits = apply_head(classifier.head, taps)
        scores = classifier.compute_scores(taps, logits)
        self._shapes = {tap: tensor.shape[1:] for tap, tensor in taps.items()}
        self._taps_and_scores = Runner(keras.Model(photo, [*taps.values(), scores]), batch=1)
        self._logits = Runner(
            keras.Model(photo, logits), _BATCH_SIZE, bfloat16_branches=classifier.branches
        )
        self._head = tf.function(self._broadcast_head, autograph=False, jit_compile=True)

    @property
    def is_voting_ensemble(self) -> bool:
        return self._member_model is not None

    def get_class_index(self, name: str | None) -> int | None:
        """Return the index of `name` in `target_names`."""
        if name is None:
            return None
        keys = [normalize_name(target_name) for target_name in self.target_names]
        if normalize_name(name) not in keys:
            hint = suggest_choice(name, self.target_names)
            raise KcottonError(f"The model has no class {name!r}. {hint}")
        return keys.index(normalize_name(name))

    def compute_activations(
        self, pixels: np.ndarray, target: int | None = None, settings: Explain = Explain()
    ) -> "Activations":
        """Run one forward pass on a preprocessed image.

        `target` indexes `target_names`. It defaults to the top class or, with none, the grade.
        """
        *values, output = self._taps_and_scores(pixels[None])
        scores = Scores(output, task=self.task)
        if target is None:
            target = targets.select_targets(scores)[0]
        taps = dict(zip(self._shapes, values, strict=True))
        return Activations(self, pixels, taps, scores, target, settings)

    def predict_logits(self, photos: np.ndarray) -> np.ndarray:
        """Return the calibrated logits of `photos`, from the whole model."""
        decision = self.classifier.decision
        # Layers of formats 1 and 2 have only a temperature.
        scales, offsets = np.array(getattr(decision, "logit_scaling", ()) or (1, 0), "float32")
        return np.asarray(self._logits(photos)[0] / decision.temperature * scales + offsets)

    def predict_probabilities(self, photos: np.ndarray) -> np.ndarray:
        """Return a score from 0 to 1 for each of `target_names`."""
        probabilities = self.task.compute_probabilities(self.predict_logits(photos))
        return targets.compute_target_scores(self.task, probabilities)

    def compute_head_logits(self, taps: Mapping[Tap, Tensor]) -> Tensor:
        """Return the logit of each of `target_names`, computed from `taps`.

        For a voting ensemble this is the mean of the members' logits, since its output saturates.
        """
        if self._member_model:
            logits = keras.ops.mean(apply_head(self._member_model, taps), axis=1)
        else:
            logits = apply_head(self.classifier.head, taps)
        return keras.ops.matmul(logits, targets.create_target_matrix(self.task))

    def predict_head_logits(self, taps: Mapping[Tap, np.ndarray]) -> np.ndarray:
        """Apply `compute_head_logits` to arrays. `taps` with batch size 1 are broadcast."""
        return self._head([taps[tap] for tap in self.head_taps]).numpy()

    def _broadcast_head(self, inputs: list[Tensor]) -> Tensor:
        batch_size = max(x.shape[0] for x in inputs)
        repeated = [tf.broadcast_to(x, (batch_size, *x.shape[1:])) for x in inputs]
        return self.compute_head_logits(dict(zip(self.head_taps, repeated, strict=True)))

    def compute_map_gradients(
        self, taps: Mapping[Tap, np.ndarray], one_hot: np.ndarray
    ) -> list[Tensor]:
        """Return the gradient of the `one_hot` class's logit for each branch's feature map."""
        return self._gradient_function([taps[tap] for tap in self._shapes], one_hot)

    @cached_property
    def _gradient_function(self) -> Callable[[list[np.ndarray], np.ndarray], list[Tensor]]:
        def compute_gradients(values: list[Tensor], one_hot: Tensor) -> list[Tensor]:
            taps = dict(zip(self._shapes, values, strict=True))
            maps = [taps[Tap(name, MAP)] for name in self.branch_names]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(maps)
                # Pooled again under the tape, so that the gradient reaches the maps.
                for name, feature_map in zip(self.branch_names, maps, strict=True):
                    taps[Tap(name, POOLED)] = tf.reduce_mean(feature_map, axis=(1, 2))
                logit = tf.reduce_sum(self.compute_head_logits(taps) * one_hot)
            return tape.gradient(logit, maps)

        return tf.function(compute_gradients, autograph=False)

    @cached_property
    def baselines(self) -> dict[Tap, np.ndarray]:
        """Each of the head's inputs at its mean over the training photos."""
        taps = get_vector_taps(self.classifier.branches)
        split_indices = np.cumsum([self._shapes[tap][0] for tap in taps])[:-1]
        vectors = np.split(self.classifier.detectors.typical.numpy(), split_indices)
        means = dict(zip(taps, vectors, strict=True))
        for name in self.branch_names:
            means[Tap(name, MAP)] = means[Tap(name, POOLED)]
        return {tap: means[tap] for tap in self.head_taps}


@dataclass
class Activations:
    """The outputs of one forward pass on one image, and the index of the target to explain."""

    explainer: Explainer
    pixels: np.ndarray
    taps: dict[Tap, np.ndarray]
    scores: Scores
    target: int
    settings: Explain

    def get_feature_map(self, branch: str) -> np.ndarray:
        """Return the feature map of `branch`, `[rows, columns, channels]`."""
        return self.taps[Tap(branch, MAP)][0]

    @cached_property
    def one_hot_target(self) -> np.ndarray:
        return np.eye(len(self.explainer.target_names), dtype="float32")[self.target]

    @property
    def contrast(self) -> np.ndarray:
        return targets.create_contrast(self.explainer.task, self.target)

    @property
    def target_score(self) -> float:
        """The target's column of `Explainer.predict_probabilities`, for this image."""
        scores = targets.compute_target_scores(self.explainer.task, self.scores.all_probabilities)
        return float(scores[0, self.target])

    def predict_binary_logits(self, photos: np.ndarray) -> np.ndarray:
        """Return two logits for each of `photos`, whose softmax is `[1 - score, score]`."""
        scores = self.explainer.predict_probabilities(photos)[:, self.target]
        return np.log(np.stack([1 - scores, scores], axis=1).clip(1e-30)).astype("float32")

    @cached_property
    def gradients(self) -> dict[str, np.ndarray]:
        """The gradient of the target's logit with respect to each branch's feature map."""
        gradients = self.explainer.compute_map_gradients(self.taps, self.one_hot_target)
        arrays = (gradient.numpy()[0] for gradient in gradients)
        return dict(zip(self.explainer.branch_names, arrays, strict=True))

    def ablate_channels(self, branch: str) -> tuple[float, np.ndarray]:
        """Return the target's logit, and its value with each channel of `branch` set to 0."""
        explainer = self.explainer
        # Zeroing a channel commutes with average pooling, and the pooled vector is much smaller.
        tap = Tap(branch, POOLED if (branch, POOLED) in explainer.head_taps else MAP)
        channel_count = self.taps[tap].shape[-1]
        value_count = sum(self.taps[head_tap].size for head_tap in explainer.head_taps)
        chunk_size = max(1, _ABLATION_CHUNK_VALUES // value_count)
        ablated_logits = []
        for start in range(0, channel_count, chunk_size):
            channels = np.arange(start, min(start + chunk_size, channel_count))
            ablated_inputs = np.repeat(self.taps[tap], len(channels), axis=0)
            ablated_inputs[np.arange(len(channels)), ..., channels] = 0
            ablated_logits.append(explainer.predict_head_logits(self.taps | {tap: ablated_inputs}))
        logit = explainer.predict_head_logits(self.taps)[0, self.target]
        return logit, np.concatenate(ablated_logits)[:, self.target]

    @cached_property
    def branch_shares(self) -> dict[str, float]:
        """Each branch's normalized Shapley value for the logits weighted by `contrast`."""
        names, branch_count = self.explainer.branch_names, len(self.explainer.branch_names)
        if branch_count == 1:
            return {names[0]: 1.0}
        # A row for each coalition of branches. An absent branch is replaced by its baseline.
        coalitions = np.array(list(itertools.product((False, True), repeat=branch_count)))
        inputs = {}
        for tap, baseline in self.explainer.baselines.items():
            is_present = coalitions[:, names.index(tap.branch)]
            inputs[tap] = np.array(
                [np.where(flag, self.taps[tap][0], baseline) for flag in is_present]
            )
        logits = self.explainer.predict_head_logits(inputs)
        margin = logits @ self.contrast

        coalition_sizes = coalitions.sum(axis=1, keepdims=True) - coalitions
        weight_by_size = np.array(
            [1 / branch_count / math.comb(branch_count - 1, size) for size in range(branch_count)]
        )
        signs = np.where(coalitions, 1, -1)
        shapley_values = (margin @ (signs * weight_by_size[coalition_sizes])).clip(min=0)
        if not shapley_values.any():
            shapley_values = np.ones(branch_count)
        return dict(zip(names, (shapley_values / shapley_values.sum()).tolist(), strict=True))
