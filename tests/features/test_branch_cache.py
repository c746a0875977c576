"""The cache of pretrained branches, and the feature keys that depend on it."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import TOY_BACKBONE, create_random_classifier, create_toy_branch, create_toy_photos

from kcotton.evaluation.cost import count_parameters
from kcotton.features import branch_cache
from kcotton.features.branch_cache import (
    BranchSpec,
    compute_tap_digests,
    get_cached_branch,
    open_branch,
    resolve_branch,
)
from kcotton.features.saving import save_classifier
from kcotton.features.store import clear_entries
from kcotton.models.classifier import Classifier

SPECS = [BranchSpec("resnet18", 32), BranchSpec("resnet50", 32)]


@pytest.fixture
def built_names(monkeypatch):
    """Replace the catalog's backbones with toy branches, and record each build."""
    names = []

    def load_branch(name, size, weights):
        names.append(name)
        branch = create_toy_branch(name, 6, 8, seed=int(name[-2:]))
        branch.trainable = False
        return branch

    monkeypatch.setattr(branch_cache, "load_branch", load_branch)
    return names


def replace_branches(classifier, branches):
    return Classifier.from_components(
        branches, classifier.head, classifier.detectors, classifier.decision
    )


@pytest.mark.backends
def test_warm_save_builds_no_branch_and_equals_cold_save(cache, built_names, tmp_path):
    photos = create_toy_photos(12)
    cold = create_random_classifier([open_branch(spec, cache) for spec in SPECS], photos)
    warm = replace_branches(cold, [open_branch(spec, cache) for spec in SPECS])
    save_classifier(warm, tmp_path / "model.keras")
    assert built_names == ["resnet18", "resnet50"]
    assert not any("model" in vars(get_cached_branch(branch)) for branch in warm.branches)
    assert count_parameters(warm) == count_parameters(cold)

    loaded = Classifier.load(tmp_path / "model.keras")
    expected = keras.ops.convert_to_numpy(cold.model(photos))
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(loaded.model(photos)), expected)
    for placeholder, branch in zip(warm.branches, loaded.branches, strict=True):
        assert not branch.trainable_weights
        taps = ["map", "pooled"]
        assert compute_tap_digests(branch, taps) == compute_tap_digests(placeholder, taps)
    assert len(clear_entries(cache, "resnet18")) == 1


@pytest.mark.parametrize(
    "damage", ["truncate", "overwrite weights", pytest.param("delete", marks=pytest.mark.slow)]
)
def test_damaged_entry_is_rebuilt(damage, cache, built_names, tmp_path):
    branch = open_branch(SPECS[0], cache)
    classifier = create_random_classifier([branch], create_toy_photos(12))
    placeholder = open_branch(SPECS[0], cache)
    file = get_cached_branch(placeholder).file
    data, kernel = file.read_bytes(), branch.get_weights()[0]
    file.unlink()
    if damage == "truncate":
        file.write_bytes(data[:1000])
    elif damage == "overwrite weights":
        file.write_bytes(data.replace(kernel.tobytes(), bytes(kernel.nbytes)))

    save_classifier(replace_branches(classifier, [placeholder]), tmp_path / "model.keras")
    (saved,) = Classifier.load(tmp_path / "model.keras").branches
    np.testing.assert_array_equal(saved.get_weights()[0], kernel)
    repaired = resolve_branch(open_branch(SPECS[0], cache))
    np.testing.assert_array_equal(repaired.get_weights()[0], kernel)
    assert len(built_names) == 2


def test_key_covers_size_blend_revision_and_local_file_contents(tmp_path):
    weights_directory = Path(shutil.copytree(TOY_BACKBONE, tmp_path / "toy_resnet"))
    local_spec = BranchSpec(str(weights_directory), 32)
    assert local_spec.compute_key() == BranchSpec(TOY_BACKBONE, 32).compute_key()
    specs = [
        local_spec,
        BranchSpec("resnet18", 32),
        BranchSpec("resnet18", 64),
        BranchSpec("resnet18", 32, blend=True),
        BranchSpec("resnet18", 32, weights=str(weights_directory)),
        BranchSpec("hf://owner/name@" + "a" * 40, 32),
        BranchSpec("hf://owner/name@" + "a" * 40, 32, weights="hf://owner/name@" + "b" * 40),
    ]
    keys = [spec.compute_key() for spec in specs]
    weights_file = next(weights_directory.glob("*.h5"))
    weights_file.write_bytes(weights_file.read_bytes()[::-1])
    keys.append(local_spec.compute_key())
    assert all(keys)
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "source", ["hf://owner/name", "hf://owner/name@main", "kaggle://a/b/keras/c", "preset://name"]
)
def test_unpinned_source_has_no_key(source):
    assert BranchSpec(source, 32).compute_key() is None
    assert BranchSpec("resnet18", 32, weights=source).compute_key() is None


def test_tap_digest_changes_only_downstream_of_a_changed_layer():
    branch, taps = create_toy_branch("b", 4, 8, 0), ["pool", "pooled"]
    pretrained = compute_tap_digests(branch, taps)
    layer = branch.get_layer("last")
    layer.bias.assign(layer.bias + 1e-3)
    fine_tuned = compute_tap_digests(branch, taps)
    linear = compute_tap_digests(create_toy_branch("b", 4, 8, 0, signed=True), taps)
    assert pretrained["pool"] == fine_tuned["pool"] == linear["pool"]
    assert len({digests["pooled"] for digests in (pretrained, fine_tuned, linear)}) == 3
