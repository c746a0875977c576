import keras
import numpy as np
import pytest

from kcotton.annotations.label_maps import IGNORE, LEAF, LESION
from kcotton.backbones.branch import MAP, PHOTO, SCALES
from kcotton.models.segmenter import build_segmenter
from kcotton.training.segmentation_cells import sample_cells


def create_fractions():
    labels = np.full((32, 32), LEAF)
    labels[4:8, 10:16] = LESION
    return (np.eye(IGNORE, dtype="uint8") * 255)[labels]


def test_importance_weights_restore_lesion_fraction():
    pixels, rng = np.zeros((64, 64, 3), "uint8"), np.random.default_rng(0)
    targets = sample_cells([], pixels, create_fractions(), 4, 4096, rng).targets[..., LESION]
    assert (targets > 0).mean() > 1.5 * 24 / 1024
    assert targets.mean() == pytest.approx(24 / 1024, rel=0.03)


@pytest.mark.backends
def test_sampled_model_matches_dense_model():
    photo = keras.Input((64, 64, 3), name=PHOTO)
    taps = [
        keras.layers.AveragePooling2D(stride, name=name)(photo)
        for name, stride in zip((*SCALES, MAP), (4, 8, 16, 32), strict=True)
    ]
    models = build_segmenter([keras.Model(photo, taps, name="branch")])
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, *x.shape[1:])).astype("float32") for x in models.dense.inputs]
    dense = keras.ops.convert_to_numpy(models.dense(inputs))

    coarse_maps, *fine_maps, pixels = inputs
    examples, expected = [], []
    for index in range(2):
        maps = [values[index] for values in fine_maps]
        cells = sample_cells(maps, pixels[index], create_fractions(), models.context_size, 99, rng)
        examples.append([coarse_maps[index], *cells.get_chunk(slice(None))[:-1]])
        # The random pixel values identify each cell.
        corners = pixels[index, ::4, ::4, 0]
        positions = [np.argwhere(corners == cell[0, 0, 0])[0] for cell in cells.pixels]
        expected.append([dense[index, 2 * y : 2 * y + 2, 2 * x : 2 * x + 2] for y, x in positions])
    sampled = models.sampled([np.stack(values) for values in zip(*examples, strict=True)])
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(sampled).reshape(2, -1, 2, 2, 3), expected, atol=1e-4
    )
