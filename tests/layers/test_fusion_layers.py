"""Each fusion layer against its formula."""

import keras
import numpy as np
import pytest
from scipy.special import expit, softmax

from kcotton.layers import (
    AlphaFusion,
    AverageFusion,
    ConcatFusion,
    CrossAttentionFusion,
    MaskedConcatFusion,
    PeakFusion,
)

pytestmark = pytest.mark.backends


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def assert_close(tensor, expected):
    np.testing.assert_allclose(keras.ops.convert_to_numpy(tensor), expected, atol=1e-4)


def test_concat_alpha_and_average_formulas():
    a, b = sample_normal(2, 3), sample_normal(2, 3, seed=1)
    assert_close(ConcatFusion()([a, b]), np.hstack([a, b]))
    assert_close(AverageFusion()([a, b]), np.log((softmax(a, 1) + softmax(b, 1)) / 2))
    layer = AlphaFusion()
    assert_close(layer([a, b]), (a + b) / 2)
    layer.alpha_logit.assign(np.float32(1.5))
    assert_close(layer([a, b]), expit(1.5) * b + (1 - expit(1.5)) * a)


def test_peaks_formula_with_undefined_map_size():
    maps = [sample_normal(2, 3, 3, 4), sample_normal(2, 2, 2, 4)]
    inputs = [keras.Input((None, None, 4)) for _ in maps]
    output = keras.Model(inputs, PeakFusion()(inputs)).predict_on_batch(maps)
    assert_close(output, sum(np.log(np.exp(values).mean((1, 2))) for values in maps))


def test_mask_selects_highest_variance_features_of_leading_rows():
    a, b = sample_normal(40, 4) * [1, 9, 1, 5], sample_normal(40, 2) * [1, 7]
    a[30:, 0] *= 999
    layer = MaskedConcatFusion(keep_fraction=0.5, sample_count=30)
    layer.adapt([a, b])
    assert_close(layer([a, b]), np.hstack([a[:, [1, 3]], b[:, [1]]]))
    for features in (a, [a], [b, a], [a[:1], b[:1]]):
        with pytest.raises(ValueError, match="`features` must be"):
            layer.adapt(features)


def test_mask_without_adapt_raises_before_and_after_loading(tmp_path):
    inputs = [keras.Input((4,)), keras.Input((6,))]
    model = keras.Model(inputs, MaskedConcatFusion()(inputs))
    model.save(tmp_path / "model.keras")
    for unadapted in (model, keras.saving.load_model(tmp_path / "model.keras")):
        with pytest.raises(ValueError, match=r"Call `layer\.adapt"):
            unadapted.predict_on_batch([sample_normal(2, 4), sample_normal(2, 6)])


@pytest.mark.parametrize("pool_first", [False, True])
@pytest.mark.parametrize("positions", [(3, 3), (4,), ()], ids=["map", "tokens", "vector"])
def test_cross_attention_formula(pool_first, positions):
    inputs = [sample_normal(1, 2, 2, 5), sample_normal(1, *positions, 7)]
    layer = CrossAttentionFusion(4, 1, pool_first)
    output = layer(inputs)
    sequences = [values.reshape(-1, values.shape[-1]) for values in inputs]
    if pool_first:
        sequences = [tokens.mean(0, keepdims=True) for tokens in sequences]
    x, context = (
        tokens @ dense.get_weights()[0]
        for tokens, dense in zip(sequences, layer.project, strict=True)
    )
    query, key, value, out = (kernel.reshape(4, 4) for kernel in layer.attention.get_weights()[::2])
    attended = softmax(x @ query @ (context @ key).T / 2, 1) @ context @ value @ out
    assert_close(output[0], np.r_[x.mean(0), attended.mean(0)])


@pytest.mark.parametrize(
    ("layer_class", "argument", "value"),
    [
        (CrossAttentionFusion, "num_heads", 0),
        (CrossAttentionFusion, "width", 10),
        (MaskedConcatFusion, "keep_fraction", 30),
        (MaskedConcatFusion, "sample_count", 1),
    ],
)
def test_invalid_argument_is_named(layer_class, argument, value):
    with pytest.raises(ValueError, match=f"Received: {argument}={value}"):
        layer_class(**{argument: value})
