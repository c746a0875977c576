"""Trains `toy_resnet/`, the keras-hub preset that pipeline tests use instead of a real backbone.

It learns from drawn leaves whose seeds no test uses. Run: python tests/toy/train_toy_backbone.py
"""

from pathlib import Path

import cv2
import keras
import keras_hub
import numpy as np

from kcotton.datasets.synthetic import CLASSES, draw_leaf

IMAGE_SIZE, IMAGE_COUNT, FIRST_SEED = 96, 480, 10_000


def train_toy_backbone(output_directory):
    keras.utils.set_random_seed(0)
    labels = np.arange(IMAGE_COUNT) % len(CLASSES)
    leaves = (
        draw_leaf(CLASSES[label], np.random.default_rng(seed))[0]
        for seed, label in enumerate(labels, FIRST_SEED)
    )
    size = (IMAGE_SIZE, IMAGE_SIZE)
    images = np.array([cv2.resize(leaf, size, interpolation=cv2.INTER_AREA) for leaf in leaves])
    backbone = keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64, 16, 24, 32],
        stackwise_num_blocks=[1, 1, 1, 1],
        stackwise_num_strides=[1, 2, 2, 2],
        block_type="basic_block",
    )
    converter = keras_hub.layers.ResNetImageConverter(scale=1 / 127.5, offset=-1.0)
    model = keras.Sequential(
        [
            keras.layers.RandomFlip(),
            converter,
            backbone,
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(len(CLASSES), activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, labels, batch_size=16, epochs=10, validation_split=0.2, verbose=2)
    backbone.save_to_preset(output_directory)
    converter.save_to_preset(output_directory)


if __name__ == "__main__":
    train_toy_backbone(Path(__file__).parent / "toy_resnet")
