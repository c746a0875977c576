"""A model's branches as training sees them: read from the cache, up to the tuned blocks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import keras
import numpy as np

from kcotton.backbones.branch import (
    MAP,
    PHOTO,
    depends_on_tap,
    list_blocks,
    list_output_taps,
    list_vector_taps,
    slice_branch,
)
from kcotton.features.branch_cache import BranchSpec, open_branch
from kcotton.features.extract import BranchFeatures, View, cast_to_float32
from kcotton.features.image_cache import ImageCache
from kcotton.layers.core import Tensor, flatten_layers
from kcotton.models.fusions import HeadConfig
from kcotton.models.head import Tap
from kcotton.models.runner import Runner
from kcotton.recipe.catalog import get_branch_name
from kcotton.recipe.schema import Augment, Model
from kcotton.training.hardware import copy_model
from kcotton.utils.environment import Cluster


@dataclass(frozen=True)
class Resources:
    """Caches and processes for training. None of them affects the result."""

    images: ImageCache
    """The photos' pixels, and the feature cache's directory."""
    cluster: Cluster = field(default_factory=Cluster)
    map_backbones: Collection[str] = ()
    """Backbones whose maps are cached even if the head does not read them."""
    loaded_branches: Sequence[keras.Model] = ()
    """Pretrained branches that need not be loaded again."""


@dataclass(frozen=True)
class Tuning:
    """Which part of each branch is fine-tuned."""

    last_blocks: int | str
    """A number, or `all`."""
    from_photo: bool = False
    """Whether the blocks before those are computed at each step too, instead of being cached."""

    def get_last_frozen_tap(self, branch: keras.Model) -> str:
        block_outputs = list_blocks(branch)
        if isinstance(self.last_blocks, int) and self.last_blocks < len(block_outputs):
            return block_outputs[-self.last_blocks - 1]
        return PHOTO

    def get_input_tap(self, branch: keras.Model) -> str:
        return PHOTO if self.from_photo else self.get_last_frozen_tap(branch)


@dataclass(frozen=True)
class Graph:
    """Keras tensors for some taps, their inputs, and the function that feeds those inputs."""

    inputs: list[Tensor]
    taps: dict[Tap, Tensor]
    feed: Callable[[Sequence[View]], list[np.ndarray]]


@dataclass(frozen=True)
class Encoder:
    """Branches, and the extractors that read their cached taps."""

    branches: list[keras.Model]
    """Frozen ones may be placeholders; see `features.branch_cache`."""
    extractors: Mapping[str, BranchFeatures]
    """By branch. They always hold the pretrained weights, whatever is tuned."""
    computed_from: Mapping[str, str] = field(default_factory=dict)
    """For each tuned branch, the tap after which the cache no longer applies."""

    def cache_features(self, views: Sequence[View], cluster: Cluster = Cluster()) -> None:
        """Compute and cache the missing features of `views` for every branch."""
        for extractor in self.extractors.values():
            extractor.cache_features(views, cluster)

    def create_trainable_copy(self, tuning: Tuning) -> "Encoder":
        """Return a copy of the encoder in which the blocks that `tuning` selects are trainable."""
        copies = [copy_model(branch) for branch in self.branches]
        for branch in copies:
            for layer in flatten_layers(
                slice_branch(branch, [MAP], tuning.get_last_frozen_tap(branch))
            ):
                # Only this keeps the moving statistics fixed inside a model that is training.
                layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
        computed_from = {branch.name: tuning.get_input_tap(branch) for branch in copies}
        return Encoder(copies, self.extractors, computed_from)

    def select_branches(self, indices: Sequence[int]) -> "Encoder":
        return replace(self, branches=[self.branches[index] for index in indices])

    def read_taps(self, taps: Sequence[Tap], views: Sequence[View]) -> list[np.ndarray]:
        """Return one array per tap in `taps`, with one row per view in `views`."""
        if not self.computed_from:
            return [cast_to_float32(values) for values in self._read_cache(taps, views)]
        graph, run = self._all_outputs
        values = dict(zip(graph.taps, run(*graph.feed(views)), strict=True))
        return [values[tap] for tap in taps]

    def build_graph(self, requested_taps: Collection[Tap]) -> Graph:
        """Return the smallest graph from cached taps to `requested_taps`."""
        inputs: dict[Tap, Tensor] = {}
        taps: dict[Tap, Tensor] = {}

        def create_cached_input(branch: keras.Model, name: str) -> Tensor:
            shape = branch.get_layer(name).output.shape[1:]
            # Maps are fed in float16. Casting them on the host would slow each step.
            dtype = "float16" if len(shape) > 1 and name != PHOTO else "float32"
            inputs[Tap(branch.name, name)] = tensor = keras.Input(shape, dtype=dtype)
            return keras.ops.cast(tensor, "float32")

        for branch in self.branches:
            names = [
                name
                for name in (*list_output_taps(branch), PHOTO)
                if (branch.name, name) in requested_taps
            ]
            start = self.computed_from.get(branch.name)
            computed = [name for name in names if start and depends_on_tap(branch, name, start)]
            tensors = {
                name: create_cached_input(branch, name) for name in names if name not in computed
            }
            if start and computed:
                tail = slice_branch(branch, computed, start)
                outputs = keras.tree.flatten(tail(create_cached_input(branch, start)))
                tensors |= dict(zip(computed, outputs, strict=True))
            taps |= {Tap(branch.name, name): tensor for name, tensor in tensors.items()}
        sources = list(inputs)
        return Graph(list(inputs.values()), taps, lambda views: self._read_cache(sources, views))

    @cached_property
    def _all_outputs(self) -> tuple[Graph, Runner]:
        requested_taps = [
            Tap(branch.name, name) for branch in self.branches for name in list_output_taps(branch)
        ]
        graph = self.build_graph(requested_taps)
        outputs = [keras.layers.Identity()(tensor) for tensor in graph.taps.values()]
        return graph, Runner(keras.Model(graph.inputs, outputs))

    def _read_cache(self, taps: Sequence[Tap], views: Sequence[View]) -> list[np.ndarray]:
        values, photos = [], None
        for tap in taps:
            if tap.name != PHOTO:
                values.append(self.extractors[tap.branch].get(tap.name, views))
                continue
            # Branches that all start at the photo share one rendering of it.
            if photos is None:
                photos = self.extractors[tap.branch].get(PHOTO, views)
            values.append(photos)
        return values


def load_encoder(
    settings: Model, augmentation: Augment, tuning: Tuning | None, resources: Resources
) -> Encoder:
    """Return the pretrained branches, each with an extractor for the taps that training reads."""
    loaded = {branch.name: branch for branch in resources.loaded_branches}
    head_config = HeadConfig(**settings.head_arguments)
    branches, extractors = [], {}
    for backbone in settings.backbones:
        name = get_branch_name(backbone)
        # Fine-tuning starts from one cached block, so it cannot use a blend of several.
        blend = settings.blend and not tuning
        spec = BranchSpec(backbone, settings.size, settings.weights.get(name), blend)
        if name in loaded:
            branch = loaded[name]
        elif tuning:
            branch = spec.build_branch()
        else:
            branch = open_branch(spec, resources.images.cache)
        taps = list_vector_taps(branch) + head_config.select_taps(list_output_taps(branch))
        if backbone in resources.map_backbones:
            taps.append(MAP)
        if tuning:
            taps.append(tuning.get_input_tap(branch))
        branches.append(branch)
        extractors[name] = BranchFeatures(
            branch, taps, resources.images, augmentation, settings.enhance
        )
    return Encoder(branches, extractors)
