"""Every backbone against its PyTorch reference."""

import huggingface_hub
import numpy as np
import pytest
from helpers import create_random_classifier, create_toy_branch

from kcotton import KcottonError
from kcotton.backbones import load_branch
from kcotton.backbones.branch import IMAGENET, blend_feature_map, list_blocks, slice_branch
from kcotton.backbones.checkpoints import download_hub_model
from kcotton.datasets.synthetic import draw_leaf
from kcotton.evaluation.cost import count_multiply_adds
from kcotton.inference.predictor import LitePredictor
from kcotton.models import bfloat16
from kcotton.models.runner import Runner
from kcotton.recipe.catalog import BACKBONES
from kcotton.recipe.schema import Export

PHOTO = draw_leaf("bacterial_blight", np.random.default_rng(0))[0][None, :224, :224].astype(
    "float32"
)
TORCHVISION = {"squeezenet": "squeezenet1_1", "shufflenetv2": "shufflenet_v2_x1_0"}
# Their published weights may be out of reach, so a random checkpoint stands in.
RANDOM = {*TORCHVISION, "vgg19", "resnet101"}
# A transformer, a CNN that keras-hub converts, and a CNN that kcotton ports. The rest are slow.
DEFAULT_REFERENCES = ("dinov2_small", "resnet18", "mobilenetv4")


def load_reference(name, directory):
    """Return the PyTorch feature function, its input statistics, and its weights path."""
    import timm
    import torch
    import torchvision
    import transformers

    repository = BACKBONES[name].source.removeprefix("hf://").partition("@")[0]
    if name in ("vit_base", "dinov2_small"):
        model = transformers.AutoModel.from_pretrained(
            repository, attn_implementation="eager"
        ).eval()
        return (
            lambda x: model(x).last_hidden_state[:, 1:],
            (0.5, 0.5) if name == "vit_base" else IMAGENET,
            None,
        )
    torch.manual_seed(0)
    if name in TORCHVISION:
        model = torchvision.models.get_model(TORCHVISION[name])
        features = torch.nn.Sequential(*list(model.children())[:-1])
    else:
        model = timm.create_model(repository.removeprefix("timm/"), pretrained=name not in RANDOM)
        features = model.forward_features
    weights = None
    if name in RANDOM:
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.data.uniform_(0.3, 0.8)
                module.bias.data.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.5, 1.5)
            # By default a deep network's output hardly depends on the photo.
            elif isinstance(module, torch.nn.Conv2d) and name == "shufflenetv2":
                torch.nn.init.kaiming_normal_(module.weight)
                module.weight.data *= 1.4
        if name in TORCHVISION:
            torch.save(model.state_dict(), weights := directory / "weights.pth")
        else:
            timm.models.save_for_hf(model, weights := directory, safe_serialization=True)
    model.eval()
    to_positions = (
        (lambda y: y[:, 1:]) if name == "deit_small" else (lambda y: y.permute(0, 2, 3, 1))
    )
    return lambda x: to_positions(features(x)), IMAGENET, weights and str(weights)


@pytest.mark.reference
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in DEFAULT_REFERENCES else pytest.mark.slow)
        for name in BACKBONES
    ],
)
def test_map_and_multiply_adds_match_the_reference(name, tmp_path):
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    function, (mean, deviation), weights = load_reference(name, tmp_path)
    x = torch.tensor((PHOTO / 255 - mean) / deviation, dtype=torch.float32).permute(0, 3, 1, 2)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as flops:
        expected = function(x).detach().numpy()
    branch = load_branch(name, 224, weights)
    with count_multiply_adds(branch) as counts:
        actual = Runner(branch, 1)(PHOTO)[0]
    assert np.abs(actual.reshape(expected.shape) - expected).max() < 1e-3 * np.abs(expected).max()
    assert sum(counts.values()) == pytest.approx(flops.get_total_flops() / 2, rel=0.02)
    assert slice_branch(branch, ["map"], list_blocks(branch)[-2]).weights or name == "vgg19"


@pytest.mark.reference
def test_blended_map_is_mean_of_four_normalized_blocks():
    import torch
    import transformers

    photo = PHOTO[:, 84:140, 84:140]
    x = torch.tensor((photo / 255 - IMAGENET[0]) / IMAGENET[1]).float().permute(0, 3, 1, 2)
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    states = model(x, output_hidden_states=True).hidden_states
    normalised = [torch.layer_norm(states[block], [384], eps=1e-3) for block in (6, 8, 10, 12)]
    expected = torch.stack(normalised).mean(0)[:, 1:].detach().numpy()

    plain = load_branch("dinov2_small", 56)
    branch = blend_feature_map(plain)
    actual, pooled, *_ = branch(photo)
    np.testing.assert_allclose(np.reshape(actual, expected.shape), expected, atol=5e-3)
    np.testing.assert_allclose(pooled, expected.mean(1), atol=5e-3)
    assert list_blocks(branch) == list_blocks(plain)
    assert blend_feature_map(branch) is branch


def test_bfloat16_runner_does_not_modify_model(monkeypatch):
    monkeypatch.setattr(bfloat16, "should_use_bfloat16", lambda branch: True)
    branch, photo = load_branch("dinov2_small", 28), PHOTO[:, 98:126, 98:126]
    start = slice_branch(branch, ["block2"])
    exact = np.array(start(photo)[0])
    rounded = Runner(start, 1, bfloat16_branches=[branch])(photo)[0]
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.03
    assert np.array_equal(start(photo)[0], exact)


@pytest.mark.slow
@pytest.mark.reference
@pytest.mark.parametrize("name", BACKBONES)
def test_float32_export_agrees_with_keras(name, tmp_path):
    from kcotton.exporting.convert import convert

    weights = load_reference(name, tmp_path)[2] if name in RANDOM else None
    photos = np.array([draw_leaf("curl_virus", np.random.default_rng(n))[0] for n in range(12)])
    photos = photos[:, 56:168, 56:168].astype("float32")
    create_random_classifier([load_branch(name, 112, weights)], photos).save(tmp_path / "m.keras")
    converted = convert(
        tmp_path / "m.keras", tmp_path, Export(formats="tflite"), photos, photos[:0]
    )
    lite = LitePredictor(tmp_path / "model.tflite")
    assert np.ptp(converted.keras.values[:, 0]) > 0.01
    np.testing.assert_allclose(lite.score(photos).values, converted.keras.values, atol=1e-3)
    assert "CUSTOM" not in lite.metadata.operators


@pytest.mark.backends
def test_sliced_branch_gives_same_map():
    branch, photo = create_toy_branch("b", 4, 8, 0), PHOTO[:, :32, :32]
    assert list_blocks(branch) == ["pool", "pool2"]
    middle = Runner(slice_branch(branch, ["pool"]), 1)(photo)
    np.testing.assert_allclose(
        Runner(slice_branch(branch, ["map"], "pool"), 1)(*middle)[0],
        Runner(branch, 1)(photo)[0],
        atol=1e-5,
    )


def test_truncated_weights_raise_error(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"\x40\0\0\0\0\0\0\0{")
    with pytest.raises(KcottonError, match="Could not load the pretrained weights of mobilenetv2"):
        load_branch("mobilenetv2", 96, str(tmp_path))


def test_incomplete_cached_model_is_downloaded_at_pinned_commit(tmp_path, monkeypatch):
    fetched = []

    def download(repository, revision, allow_patterns):
        fetched.append((repository, revision))
        (tmp_path / "preprocessor_config.json").write_text("{}")
        return tmp_path

    weights = str(tmp_path / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: weights)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    for _ in range(2):
        assert download_hub_model(BACKBONES["vit_base"].source) == tmp_path
    ((repository, commit),) = fetched
    assert (repository, len(commit)) == ("google/vit-base-patch16-224", 40)
