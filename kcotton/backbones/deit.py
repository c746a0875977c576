"""timm's DeiT-Small weights in keras-hub's ViT, which is the same network.

Touvron et al. 2021, arXiv:2012.12877.
"""

import keras
import keras_hub
import numpy as np

from kcotton.backbones import branch
from kcotton.backbones.checkpoints import Tensors, copy_torch_weights, read_tensors
from kcotton.backbones.transformers import unroll_vit


def load_pretrained(source: str, size: int) -> keras.Model:
    tensors = read_tensors(source)
    backbone = keras_hub.models.ViTBackbone(
        (224, 224, 3), patch_size=16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536
    )
    embedding = backbone.get_layer("vit_patching_and_embedding")
    embedding.class_token.assign(tensors["cls_token"])
    embedding.position_embedding.set_weights([tensors["pos_embed"][0]])
    copy_torch_weights(embedding.patch_embedding, tensors, "patch_embed.proj")
    encoder = backbone.get_layer("vit_encoder")
    for index, block in enumerate(encoder.encoder_layers):
        key = f"blocks.{index}"
        copy_torch_weights(block.layer_norm_1, tensors, f"{key}.norm1")
        _copy_attention_weights(block.mha, tensors, f"{key}.attn")
        copy_torch_weights(block.layer_norm_2, tensors, f"{key}.norm2")
        copy_torch_weights(block.mlp.dense_1, tensors, f"{key}.mlp.fc1")
        copy_torch_weights(block.mlp.dense_2, tensors, f"{key}.mlp.fc2")
    copy_torch_weights(encoder.layer_norm, tensors, "norm")
    photo, x = branch.create_normalized_input(size, *branch.IMAGENET)
    return branch.build_branch(photo, *unroll_vit(backbone, x))


def _copy_attention_weights(layer: keras.Layer, tensors: Tensors, key: str) -> None:
    kernels = [*np.split(tensors[f"{key}.qkv.weight"], 3), tensors[f"{key}.proj.weight"]]
    biases = [*np.split(tensors[f"{key}.qkv.bias"], 3), tensors[f"{key}.proj.bias"]]
    projections = (layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense)
    for dense, kernel, bias in zip(projections, kernels, biases, strict=True):
        dense.set_weights([kernel.T.reshape(dense.kernel.shape), bias.reshape(dense.bias.shape)])
