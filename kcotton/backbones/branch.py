"""A branch is one backbone, with the normalisation that it expects. It takes RGB 0-255.

A tap is a named layer whose output can be read or cached: each of the branch's outputs, and the end
of each block. A branch is one flat functional model, so it can be cut at any tap, even once saved.
"""

from collections.abc import Sequence

import keras
import numpy as np
from keras import layers

from kcotton.layers.core import FeatureMap, GlobalStdPooling1D, Tensor

PHOTO, MAP, POOLED, TOKEN = "photo", "map", "pooled", "class_token"
# Averages of earlier blocks, by depth. Their texture features separate plant species.
INTERMEDIATE_TAPS = {"middle1": 1 / 2, "middle2": 2 / 3, "middle3": 5 / 6}
# The standard deviation of a transformer's tokens at the last of these blocks.
SPREAD = "spread"
# A CNN's earlier maps, from fine to coarse. Only a branch that measures severity has these taps.
SCALES = ("scale1", "scale2", "scale3")
# In a branch whose map is a blend of several blocks, the last of them.
_LAST_OF_BLEND = "last_norm"
# The name suffix of a transformer block's first residual sum, which does not end the block.
HALF_BLOCK = "_attended"
# The mean and standard deviation of ImageNet's pixels, as torchvision and timm give them.
IMAGENET = (np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225]))


def create_normalized_input(size: int, mean: np.ndarray, std: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return a branch's input tensor, and that tensor normalized with `mean` and `std`."""
    photo = keras.Input((size, size, 3), name=PHOTO)
    scale = np.round(1 / std / 255, 10).tolist()
    offset = np.round(-mean / std, 10).tolist()
    return photo, layers.Rescaling(scale, offset, name="normalise")(photo)


def build_branch(photo: Tensor, features: Tensor, token: Tensor = None) -> keras.Model:
    """Return the branch from `photo` to the feature map `features`, with the standard outputs."""
    feature_map = FeatureMap(name=MAP)(features)
    taps = [feature_map, layers.GlobalAveragePooling2D(name=POOLED)(feature_map)]
    if token is not None:
        taps.append(layers.Flatten(name=TOKEN)(token))
    trunk = keras.Model(photo, feature_map)
    if block_names := list_blocks(trunk):
        for name, depth in INTERMEDIATE_TAPS.items():
            block_output = trunk.get_layer(get_block_at_depth(block_names, depth)).output
            if len(block_output.shape) == 4:
                taps.append(layers.GlobalAveragePooling2D(name=name)(block_output))
                continue
            block_output = _normalize_tokens(block_output, f"{name}_norm")
            taps.append(layers.GlobalAveragePooling1D(name=name)(block_output))
        if len(block_output.shape) == 3:
            taps.append(GlobalStdPooling1D(name=SPREAD)(block_output))
    return keras.Model(photo, taps)


def blend_feature_map(branch: keras.Model) -> keras.Model:
    """Return the transformer with a map that averages its last block and its `INTERMEDIATE_TAPS`.

    The last block's features are semantic. Earlier blocks retain the texture of lesions.
    """
    layer_names = {layer.name for layer in branch.layers}
    if SPREAD not in layer_names or _LAST_OF_BLEND in layer_names:
        return branch
    grid_size = branch.get_layer(MAP).output.shape[1]
    block_outputs = [branch.get_layer(f"{name}_norm").output for name in INTERMEDIATE_TAPS]
    block_outputs.append(
        _normalize_tokens(branch.get_layer(list_blocks(branch)[-1]).output, _LAST_OF_BLEND)
    )
    blend = FeatureMap(name=MAP)(
        reshape_to_grid(layers.Average(name="blend")(block_outputs), grid_size)
    )
    replacements = {MAP: blend, POOLED: layers.GlobalAveragePooling2D(name=POOLED)(blend)}
    taps = [
        replacements.get(name, branch.get_layer(name).output) for name in list_output_taps(branch)
    ]
    return keras.Model(branch.inputs[0], taps, name=branch.name)


def _normalize_tokens(tokens: Tensor, name: str) -> Tensor:
    """Apply layer normalization, since a few high-norm tokens would dominate an average."""
    return layers.LayerNormalization(center=False, scale=False, name=name)(tokens)


def reshape_to_grid(tokens: Tensor, grid_size: int) -> Tensor:
    """Reshape the patch tokens to a map, and drop the leading class and register tokens."""
    tokens = layers.Cropping1D((tokens.shape[1] - grid_size * grid_size, 0), name="patches")(tokens)
    return layers.Reshape((grid_size, grid_size, tokens.shape[-1]), name="grid")(tokens)


def add_scale_taps(branch: keras.Model) -> keras.Model:
    """Return the same branch and weights, with the taps `SCALES` as further outputs."""
    if SCALES[0] in list_output_taps(branch):
        return branch
    block_outputs = [branch.get_layer(name).output for name in list_finer_blocks(branch)]
    scales = [
        layers.Identity(name=name)(output)
        for name, output in zip(SCALES, block_outputs, strict=False)
    ]
    return keras.Model(branch.inputs[0], [*branch.outputs, *scales], name=branch.name)


def list_finer_blocks(branch: keras.Model) -> list[str]:
    """Return a CNN's last block at each of the three resolutions above its map's."""
    shapes = {name: branch.get_layer(name).output.shape for name in list_blocks(branch)}
    map_size = branch.get_layer(MAP).output.shape[1]
    block_by_grid_size = {shape[1]: name for name, shape in shapes.items() if len(shape) == 4}
    return [name for grid_size, name in block_by_grid_size.items() if grid_size > map_size][
        -len(SCALES) :
    ]


def list_vector_taps(branch: keras.Model) -> list[str]:
    """Return the names of the outputs that are vectors."""
    return [name for name in list_output_taps(branch) if name not in (MAP, *SCALES)]


def list_output_taps(branch: keras.Model) -> list[str]:
    """Return the names of an unsliced branch's outputs, in order."""
    layer_names = {layer.name for layer in branch.layers}
    return [
        name
        for name in (MAP, POOLED, TOKEN, *INTERMEDIATE_TAPS, SPREAD, *SCALES)
        if name in layer_names
    ]


def get_tap_shapes(branch: keras.Model) -> dict[str, tuple[int, ...]]:
    """Return the shape of each output tap, without the batch axis."""
    return {tap: tuple(branch.get_layer(tap).output.shape[1:]) for tap in list_output_taps(branch)}


def inline_model(network: keras.Model, x: Tensor, torch_padding: bool = False) -> Tensor:
    """Apply copies of `network`'s layers to `x`.

    For stride 2, Keras pads one edge and PyTorch both; `torch_padding` is for weights that
    were trained with symmetric padding.
    """

    tensors = {id(network.inputs[0]): x}
    for layer in network.operations[1:]:
        inputs = keras.tree.map_structure(lambda tensor: tensors[id(tensor)], layer.input)
        tensors[id(layer.output)] = _apply_copy(layer, inputs, torch_padding)
    return tensors[id(network.outputs[0])]


def _apply_copy(layer: keras.Layer, x: Tensor, torch_padding: bool) -> Tensor:
    """Apply a copy of `layer`, with the same weights, to `x`."""
    config = layer.get_config()
    if torch_padding:
        if isinstance(layer, layers.ZeroPadding2D):
            return x
        kernel_size = config.get("kernel_size", config.get("pool_size", (0,)))[0]
        if kernel_size > 2 and config["strides"][0] == 2:
            x = layers.ZeroPadding2D(kernel_size // 2, name=f"{layer.name}_pad")(x)
            config["padding"] = "valid"
    # Random initializers take seconds on JAX, and `set_weights` overwrites their values.
    config |= {key: "zeros" for key in config if key.endswith("_initializer")}
    copy = type(layer).from_config(config)
    x = copy(x)
    copy.set_weights(layer.get_weights())
    return x


def slice_branch(
    branch: keras.Model, output_taps: Sequence[str], start: str = PHOTO
) -> keras.Model:
    """Return the submodel from the tap `start` to `output_taps`. It shares `branch`'s weights."""
    tensors = [branch.get_layer(tap).output for tap in output_taps]
    return keras.Model(branch.get_layer(start).output, tensors, name=branch.name)


def depends_on_tap(branch: keras.Model, tap: str, start: str) -> bool:
    """Return whether `tap` is computed from `start`."""
    return any(layer.name == start for layer in slice_branch(branch, [tap]).layers)


def list_blocks(branch: keras.Model) -> list[str]:
    """Return the taps that end a block: merges and poolings that every path goes through."""
    is_blend = any(layer.name == _LAST_OF_BLEND for layer in branch.layers)
    operations = slice_branch(branch, [_LAST_OF_BLEND if is_blend else MAP]).operations[1:]
    last_consumer_index = {}
    for index, operation in enumerate(operations):
        for tensor in keras.tree.flatten(operation.input):
            last_consumer_index[id(tensor)] = index
    block_names, max_consumer_index = [], -1
    for index, operation in enumerate(operations):
        ends_block = isinstance(operation, layers.Add | layers.Concatenate | layers.MaxPooling2D)
        # keras-hub wraps some whole blocks in a layer.
        ends_block |= type(operation).__name__.endswith("Block")
        if ends_block and max_consumer_index <= index and not operation.name.endswith(HALF_BLOCK):
            block_names.append(operation.name)
        max_consumer_index = max(
            max_consumer_index, last_consumer_index.get(id(operation.output), -1)
        )
    return block_names


def get_block_at_depth(block_names: Sequence[str], depth: float) -> str:
    """Return the block that ends nearest to `depth`, a fraction from 0 to 1."""
    return block_names[max(0, round(depth * len(block_names)) - 1)]
