"""The shipped recipes as they are, on the real photos. About an hour on two cores."""

import re

import keras
import numpy as np
import pytest
import yaml
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import kcotton
from kcotton.recipe.loader import dump_recipe, expand_variants, list_builtin_recipes, load_recipe

pytestmark = pytest.mark.slow
STAND_INS = {
    "squeezenet": "mobilenetv4",
    "shufflenetv2": "resnet18",
    "vgg19": "densenet121",
    "resnet101": "resnet50",
}


def test_every_fusion_generalizes_to_held_out_photos(real_data, tmp_path):
    runs = kcotton.run("fusions", real_data / "cotton4", tmp_path / "study")["runs"]
    assert len(runs) == 5
    assert min(run["accuracy"] for run in runs) >= 0.92


def test_field_page_fits_and_its_model_agrees_with_keras(real_data, tmp_path):
    result = kcotton.run("field", real_data / "cotton4", tmp_path / "run")
    assert (tmp_path / "run/export/web/index.html").stat().st_size <= 32e6
    assert result["cv"]["photo_accuracy"] > 0.93
    photos = sorted((real_data / "cotton4").glob("*/*"))[::7]
    lite_labels, keras_labels = (
        np.array([item.label for item in kcotton.predict(tmp_path / "run" / name, photos)])
        for name in ("export/model.tflite", "model.keras")
    )
    assert np.mean(lite_labels == keras_labels) >= 0.99


def test_tiny_model_meets_mobile_limits(real_data, tmp_path):
    result = kcotton.run("tiny", real_data / "cotton4", tmp_path / "run")
    assert (tmp_path / "run/export/model.tflite").stat().st_size <= 5e6
    assert result["val"]["accuracy"] > 0.85


def test_best_outperforms_fused_model_on_held_out_photos(real_data, tmp_path):
    best, concat = (
        kcotton.run(name, real_data / "cotton4", tmp_path / name, until="evaluate")["cv"]
        for name in ("best", "concat")
    )
    assert best["photo_accuracy"] > concat["photo_accuracy"] > 0.88


@pytest.mark.parametrize(
    "name", [name for name in list_builtin_recipes() if name.startswith("papers/")]
)
def test_paper_recipes_run(name, sample, tmp_path):
    """Tiny, and with backbones that can be downloaded anywhere in place of the others."""
    text = dump_recipe(load_recipe(name)).replace("COTTON6", str(sample / "images"))
    recipe = yaml.safe_load(re.sub("|".join(STAND_INS), lambda found: STAND_INS[found[0]], text))
    for outside in recipe["evaluate"].get("outside", {}).values():
        outside["map"] = {}
    recipe.setdefault("data", {})["aliases"] = {}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    tiny = {"model.size": 64, "train.epochs": 2, "explain.photos": 1}
    study = load_recipe(name)
    if any(run.finetune.blocks for run in (study, *expand_variants(study).values())):
        tiny["finetune.epochs"] = 1
    result = kcotton.run(tmp_path / "recipe.yaml", sample, tmp_path / "run", settings=tiny)
    assert len(result["runs"]) == len(recipe["variants"]) if recipe["variants"] else result["test"]
    assert (tmp_path / "run/report.html").is_file()


def test_library_builds_and_explains_the_published_models(sample):
    paths = sorted(sample.glob("images/*/0[0-2].png"))
    images = np.array([Image.open(path).resize((224, 224)) for path in paths[:2]], "float32")
    model = kcotton.create_model(
        ["densenet121", "vit_base"], fusion="concat", num_classes=4, image_size=224
    )
    assert model.output_shape == (None, 4)
    assert not model.get_layer("vit_base").trainable_weights
    heatmaps = kcotton.compute_cam(model, images, method="eigencam")
    assert (heatmaps.shape, heatmaps.max()) == ((2, 224, 224), 1)
    assert kcotton.score_heatmaps(heatmaps, heatmaps >= 0.5)["iou"].tolist() == [1, 1]

    fusion = keras.layers.Concatenate()
    model = kcotton.create_model(["resnet18", "mobilenetv2"], fusion=fusion, num_classes=4)
    assert tuple(model(images).shape) == (2, 4)
    assert set(kcotton.create_backbone("dinov2_small")(images)) == {"feature_map", "pooled"}

    labels = [path.parent.name for path in paths]
    pipeline = make_pipeline(kcotton.FeatureExtractor("dinov2_small"), LogisticRegression())
    assert pipeline.fit(paths, labels).score(paths, labels) == 1
