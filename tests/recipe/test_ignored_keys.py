"""A recipe key is either obeyed or refused."""

import pytest

from kcotton import KcottonError
from kcotton.recipe.loader import apply_settings, dump_recipe, list_builtin_recipes, load_recipe


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("best", {"model.weights.dinov2-small": "w"}, "Did you mean 'dinov2_small'"),
        ("backbones", {"model.weights": {"vgg19": "w"}}, "names no backbone"),
        ("quick", {"finetune.epochs": 3}, "needs finetune.blocks"),
        ("papers/attention", {"finetune.rate": 0.1}, "needs finetune.blocks"),
        ("quick", {"distil.size": 96}, "needs a distil.student"),
        ("quick", {"model.detectors": 2}, "needs model.fusion=peaks"),
        ("concat", {"model.pool_first": True}, "cross_attention"),
        ("concat", {"model.mask_share": 0.5}, "masked_concat"),
    ],
)
def test_ineffective_override_is_refused(recipe, settings, message):
    with pytest.raises(KcottonError, match=message):
        load_recipe(recipe, settings)


@pytest.mark.parametrize(
    "text",
    [
        "finetune: {epochs: 3}",
        "model: {weights: {vit-base: w}}",
        "variants: {short: {finetune.epochs: 3}}",
    ],
)
def test_ineffective_key_in_file_is_refused(tmp_path, text):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(KcottonError, match=r"no effect|no backbone"):
        load_recipe(tmp_path / "recipe.yaml")


def test_effective_and_disabled_keys_are_accepted():
    assert all(map(load_recipe, list_builtin_recipes()))
    student = load_recipe("tiny", {"finetune.blocks": 0, "model.weights.mobilenetv4": "w"})
    assert student.finetune.epochs == load_recipe("tiny").finetune.epochs != 5
    assert student.model.weights == {"mobilenetv4": "w"}
    assert load_recipe("backbones", {"model.weights.resnet18": "w"}).model.weights
    assert not load_recipe("cottonleafnet", {"finetune.blocks": 0}).tunes_model
    assert load_recipe("best", {"model.fusion": "concat"}).model.fusion == "concat"


def test_stored_recipe_with_ineffective_keys_opens(tmp_path):
    stored = apply_settings(load_recipe("quick"), {"finetune.epochs": 3, "model.weights.typo": "w"})
    (tmp_path / "recipe.yaml").write_text(dump_recipe(stored))
    assert load_recipe(tmp_path / "recipe.yaml").model_dump() == stored.model_dump()
    with pytest.raises(KcottonError, match="no effect"):
        load_recipe(tmp_path / "recipe.yaml", {"finetune.epochs": 4})
