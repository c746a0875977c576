"""Rebuilds keras-hub's vision transformers as flat graphs, which can be sliced at any block.

ViT is Dosovitskiy et al. 2021, arXiv:2010.11929; DINOv2 is Oquab et al. 2023, arXiv:2304.07193.
"""

from typing import NamedTuple

import cv2
import keras
import numpy as np

from kcotton.backbones.branch import HALF_BLOCK, reshape_to_grid
from kcotton.layers.core import Tensor, Tokens
from kcotton.utils.errors import KcottonError

type MapAndToken = tuple[Tensor, Tensor]


class Block(NamedTuple):
    norm1: keras.Layer
    attention: keras.Layer
    norm2: keras.Layer
    expand: keras.Layer
    project: keras.Layer


def unroll_vit(backbone: keras.Model, x: Tensor) -> MapAndToken:
    """Apply the layers of the ViT `backbone` to `x`. Return the feature map and class token."""
    embedding = backbone.get_layer("vit_patching_and_embedding")
    encoder = backbone.get_layer("vit_encoder")
    positions = embedding.position_embedding.get_weights()[0]
    prefix_tokens = positions[:0]
    if backbone.use_class_token:
        prefix_tokens, positions = embedding.class_token.numpy()[0] + positions[:1], positions[1:]
    blocks = [
        Block(
            block.layer_norm_1, block.mha, block.layer_norm_2, block.mlp.dense_1, block.mlp.dense_2
        )
        for block in encoder.encoder_layers
    ]
    return _build_encoder(
        x, embedding.patch_embedding, prefix_tokens, positions, blocks, encoder.layer_norm
    )


def unroll_dinov2(backbone: keras.Model, x: Tensor) -> MapAndToken:
    """Apply the layers of the DINOv2 `backbone` to `x`. Return the feature map and class token."""
    if backbone.use_swiglu_ffn:
        raise KcottonError("DINOv2 models with SwiGLU blocks (`use_swiglu_ffn`) are not supported.")
    embedding = backbone.embeddings
    positions = embedding.position_embeddings.numpy()[0]
    prefix_tokens = embedding.cls_token.numpy()[0] + positions[:1]
    if backbone.num_register_tokens:
        prefix_tokens = np.concatenate([prefix_tokens, embedding.register_tokens.numpy()[0]])
    blocks = []
    for block in backbone.encoder.layers:
        attention = block.attention.attention
        # Layer scale follows a linear layer, so it folds into that layer exactly.
        for dense, scale in (
            (attention.output_dense, block.layer_scale1),
            (block.mlp.fc2, block.layer_scale2),
        ):
            dense.set_weights([weight * scale.get_weights()[0] for weight in dense.get_weights()])
        blocks.append(Block(block.norm1, attention, block.norm2, block.mlp.fc1, block.mlp.fc2))
    norm = keras.layers.LayerNormalization(epsilon=backbone.layernorm.epsilon)
    norm.build((None, None, backbone.hidden_dim))
    norm.set_weights(backbone.layernorm.get_weights())
    return _build_encoder(
        x, embedding.patch_embeddings.projection, prefix_tokens, positions[1:], blocks, norm
    )


def _build_encoder(
    x: Tensor,
    patch_embedding: keras.Layer,
    prefix_tokens: np.ndarray,
    position_embeddings: np.ndarray,
    blocks: list[Block],
    norm: keras.Layer,
) -> MapAndToken:
    if x.shape[1] % patch_embedding.strides[0]:
        raise KcottonError(
            f"The image size must be a multiple of this transformer's patch size, "
            f"{patch_embedding.strides[0]}. Received: {x.shape[1]} "
            "(`image_size`, or a recipe's model.size)"
        )
    patch_embedding.name, norm.name = "embed", "final_norm"
    x = patch_embedding(x)
    grid_size = x.shape[1]
    token_layer = Tokens(len(prefix_tokens), name="tokens")
    x = token_layer(x)
    token_layer.set_weights(
        [prefix_tokens[None], _resize_position_embeddings(position_embeddings, grid_size)[None]]
    )
    for block_number, block in enumerate(blocks, 1):
        for role, layer in block._asdict().items():
            layer.name = f"block{block_number}_{role}"
        y = block.norm1(x)
        x = keras.layers.Add(name=f"block{block_number}{HALF_BLOCK}")([x, block.attention(y, y)])
        y = block.project(block.expand(block.norm2(x)))
        x = keras.layers.Add(name=f"block{block_number}")([x, y])
    x = norm(x)
    class_token_crop = keras.layers.Cropping1D((0, x.shape[1] - 1), name="first")
    return reshape_to_grid(x, grid_size), class_token_crop(x) if len(prefix_tokens) else None


def _resize_position_embeddings(positions: np.ndarray, grid_size: int) -> np.ndarray:
    # OpenCV's bicubic kernel matches PyTorch's; Keras's differs between backends.
    source_size = round(len(positions) ** 0.5)
    planes = positions.T.reshape(-1, source_size, source_size)
    return np.stack(
        [
            cv2.resize(plane, (grid_size, grid_size), interpolation=cv2.INTER_CUBIC)
            for plane in planes
        ],
        -1,
    )
