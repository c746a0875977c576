"""`FeatureExtractor` and `compute_model_embeddings`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, TOY_BACKBONE
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kcotton import FeatureExtractor, KcottonError
from kcotton.inference.cached_model import compute_model_embeddings
from kcotton.inference.gallery import Gallery
from kcotton.models.runner import Runner


@pytest.fixture
def paths(sample):
    return sorted((sample / "images").rglob("*.png"))


@pytest.fixture
def extractor():
    return FeatureExtractor(TOY_BACKBONE, image_size=TINY["model.size"])


def test_pipeline_cross_validates_with_groups(extractor, paths):
    pipeline = make_pipeline(extractor, StandardScaler(), LogisticRegression())
    labels, groups = [path.parent.name for path in paths], [path.stem for path in paths]
    scores = cross_val_score(pipeline, paths, labels, groups=groups, cv=GroupKFold(2))
    assert scores.mean() > 0.6


def test_paths_images_arrays_and_tables_give_equal_features(extractor, paths):
    paths = [paths[20], paths[0], paths[20]]
    expected = extractor.fit_transform(paths)
    assert expected.dtype == "float32"
    assert np.array_equal(expected[0], expected[2])
    assert not np.allclose(expected[0], expected[1])
    images = [Image.open(path) for path in paths]
    for photos in (
        np.array(list(map(str, paths))),
        pd.DataFrame({"path": paths}),
        images,
        np.stack(images),
        [paths[0].read_bytes(), np.asarray(images[1]) / 255, images[2]],
    ):
        np.testing.assert_allclose(extractor.transform(photos), expected, atol=1e-4)


def test_clone_pickle_and_pandas_output(extractor, paths):
    pooled = extractor.transform(paths[:2])
    extractor.set_params(taps=("pooled", "middle1")).fit()
    restored = pickle.loads(pickle.dumps(clone(extractor)))
    assert restored.get_params() == extractor.get_params()
    table = restored.set_output(transform="pandas").transform(pd.Series(paths[:2], index=[7, 3]))
    assert table.index.tolist() == [7, 3]
    assert table.columns[pooled.shape[1]] == "toy_resnet_middle1_0"
    np.testing.assert_allclose(table.filter(like="pooled"), pooled, atol=1e-4)


def test_invalid_input_error_names_the_cause(extractor, paths, tmp_path):
    (tmp_path / "truncated.png").write_bytes(paths[0].read_bytes()[:200])
    for photos, message in (
        ([paths[0], tmp_path / "truncated.png"], "truncated.png"),
        ([paths[0], tmp_path / "missing.png"], "missing.png"),
        ([paths[0].parent], paths[0].parent.name),
        ([paths[0], b"text"], "<photo 1>"),
        ([paths[0], None], "<photo 1>"),
        (str(paths[0]), "in a list"),
        (np.zeros((8, 8, 3), "uint8"), "in a list"),
        ([], "at least one"),
    ):
        with pytest.raises(KcottonError, match=message):
            extractor.transform(photos)
    with pytest.raises(KcottonError, match="taps='map'"):
        extractor.set_params(taps="map").fit()
    with pytest.raises(KcottonError, match="dinov2_small"):
        FeatureExtractor("dinov2_smal").fit()


def test_extractor_and_saved_model_read_the_training_cache(trained, extractor, paths, monkeypatch):
    monkeypatch.delattr(Runner, "__call__")
    assert len(extractor.transform(paths)) == len(paths)
    embeddings = compute_model_embeddings(trained / "model.keras", paths)
    gallery = Gallery.load(trained / "gallery.npz").embeddings
    distances = np.abs(gallery[:, None] - embeddings).max(axis=-1)
    assert distances.min(axis=1).max() < 1e-3
