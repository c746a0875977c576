import pytest
from helpers import run_command, run_python

from kcotton import KcottonError
from kcotton.recipe.loader import (
    dump_recipe,
    expand_variants,
    list_builtin_recipes,
    load_recipe,
    parse_settings,
)


def load_recipe_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    return load_recipe(tmp_path / "mine.yaml")


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_shipped_recipe_starts_with_command_and_loads_as_copy(name, tmp_path):
    text = list_builtin_recipes()[name].read_text()
    assert text.startswith(f"# kcotton run recipes/{name}.yaml")
    recipe = load_recipe(name)
    assert load_recipe_text(tmp_path, text) == recipe
    assert load_recipe_text(tmp_path, dump_recipe(recipe)).model_dump() == recipe.model_dump()


def test_extends_and_set_override_in_order(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: alpha.yaml\nsplit: {seed: 1, folds: 3}")
    recipe = load_recipe(
        tmp_path / "mine.yaml", parse_settings(["split.seed=7", "train.rate=1e-4"])
    )
    assert (recipe.model.fusion, recipe.split.folds, recipe.split.seed) == ("alpha", 3, 7)
    assert recipe.train.rate == 0.0001


def test_head_defaults_depend_on_fusion():
    variants = {"a": {"model.fusion": "peaks"}, "b": {"model": {"fusion": "peaks", "hidden": 8}}}
    recipes = expand_variants(load_recipe("concat", {"variants": variants | {"c": {}}}))
    heads = [(recipe.model.hidden, recipe.model.dropout) for recipe in recipes.values()]
    assert heads == [([], 0), ([8], 0), ([512, 256], 0.3)]


def test_settings_override_variants():
    variants = expand_variants(load_recipe("fusions", {"train.epochs": 2}))
    assert {variant.train.epochs for variant in variants.values()} == {2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipe_loads_in_each_encoding(tmp_path, encoding):
    assert (
        load_recipe_text(tmp_path, "# é\r\nmodel:\r\nsplit:\r\n  seed: 3\r\n", encoding).split.seed
        == 3
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("split: {fold: 3}", "Did you mean 'split.folds'"),
        ("folds: 3", "Did you mean 'split.folds'"),
        ("model: {backbones: [densenet]}", "Did you mean 'densenet121'"),
        ("model: {fusion: alpha, backbones: [resnet18]}", "needs two backbones"),
        ("train: {rate: .nan}", "train.rate"),
        ("split: {seed: 1}\nsplit: {folds: 2}", "appears again on line 2"),
        ("a: !!python/object/apply:print [1]", "Cannot read"),
        ("a: &x [1]\nb: *x", "aliases"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("#" * 200_000, "too large"),
        ("extends: mine.yaml", "extends itself"),
        ("- 1", "key: value"),
        ("", "key: value"),
        ("variants: {../up: {}}", "letters, digits"),
        ("variants: {one: {split.seed: 2}}", "must share"),
        ("model: {fusion: cross_attention, class_token: true}", "cannot use class_token"),
        ("model: {fusion: peeks}", "Did you mean 'peaks'[^\n]*$"),
        ("format: 99", "newer kcotton"),
        ("model: {enhance: true}", "distil.student"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_recipe_error_names_cause(tmp_path, text, message):
    with pytest.raises(KcottonError, match=message):
        load_recipe_text(tmp_path, text)


def test_recipe_error_imports_no_heavy_library():
    code = """
import json, sys, kcotton.cli.commands
try:
    kcotton.run("concat", settings={"split.fold": 1})
except kcotton.KcottonError:
    print(json.dumps([m for m in ("keras", "matplotlib", "numpy", "sklearn") if m in sys.modules]))
"""
    assert run_python(code) == []


def test_recipes_command_lists_and_never_overwrites(tmp_path):
    assert "papers/fusion" in run_command("recipes").stdout
    run_command("recipes", "alpha", "--out", tmp_path / "a.yaml")
    assert load_recipe(tmp_path / "a.yaml").model.fusion == "alpha"
    assert (
        "exists"
        in run_command("recipes", "concat", "--out", tmp_path / "a.yaml", check=False).stderr
    )
