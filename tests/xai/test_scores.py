import json
import shutil

import matplotlib
import numpy as np
import pytest
from helpers import create_toy_classifier, create_toy_photos, read_rows, run_command
from PIL import Image

import kcotton
from kcotton.image.overlay import overlay_heatmap
from kcotton.xai import faithfulness
from kcotton.xai.explainer import Explainer
from kcotton.xai.heatmaps import compute_concentration
from kcotton.xai.localization import rank_pixels, score_against_mask, score_heatmaps
from kcotton.xai.ranking import rank_methods
from kcotton.xai.records import ExplainedPhoto


def test_mask_scores_match_known_values():
    heatmap, mask = np.arange(10).reshape(2, 5) / 9, np.isin(np.arange(10), (0, 9)).reshape(2, 5)
    expected = {"pointing_game": 1, "iou": 1 / 6, "auc": 0.5, "localisation": 0.5, "mean": 13 / 24}
    assert score_against_mask(heatmap, mask) == pytest.approx(expected)


def test_score_heatmaps_accepts_every_binary_mask_encoding():
    heatmap, mask = np.arange(10).reshape(2, 5), np.isin(np.arange(10), (0, 9)).reshape(2, 5)
    expected = {"pointing_game": 1, "iou": 1 / 6, "auc": 0.5, "localization_accuracy": 0.5}
    for masks in ([mask], mask * 255, mask[None, ..., None] * 1.0, mask.tolist()):
        assert score_heatmaps(heatmap, masks).to_dict("records") == [pytest.approx(expected)]


def test_score_heatmaps_resizes_heatmaps_and_gives_nan_for_empty_inputs():
    heatmap = np.array([[1.0, 0], [1, 0]])
    mask = heatmap.repeat(4, 0).repeat(3, 1)
    scores = score_heatmaps([heatmap, heatmap, heatmap * 0], [mask, mask * 0, mask])
    assert scores["iou"][0] == 1
    assert scores[1:].isna().all(axis=None)
    assert score_heatmaps([], []).shape == (0, 4)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (np.ones((2, 2, 3)), "same length"),
        (np.arange(6).reshape(1, 2, 3), "must be binary"),
        (np.ones((1, 3, 2)), "transposed"),
        (np.ones((1, 2, 3, 3)), r"shape \[height, width\]"),
        (np.full((1, 2, 3), np.nan), "NaN"),
        (None, "numeric array"),
    ],
)
def test_score_heatmaps_rejects_invalid_masks(masks, message):
    with pytest.raises(kcotton.KcottonError, match=message):
        score_heatmaps(np.ones((1, 2, 3)), masks)


def test_ties_are_not_broken_by_position():
    heatmap = np.zeros(1000)
    heatmap[500] = 1
    order = rank_pixels(heatmap)
    assert order[0] == 500
    assert 400 < order[1:200].mean() < 600


def test_overlay_maps_the_maximum_to_the_top_color():
    heatmap = np.array([[0, 1]], "float32")
    top = matplotlib.colormaps["plasma"](1.0, bytes=True)[:3]
    assert overlay_heatmap(Image.new("RGB", (2, 1), "red"), heatmap).getpixel((1, 0)) == top
    assert (compute_concentration(heatmap), compute_concentration(heatmap * 0)) == (0.5, None)


def test_randomize_kernels_restores_the_weights():
    explainer, photo = Explainer(create_toy_classifier()), create_toy_photos(1)[0]
    before = explainer.compute_activations(photo).scores.values
    with faithfulness.randomize_kernels(explainer):
        assert not np.allclose(
            explainer.compute_activations(photo).scores.values, before, atol=1e-3
        )
    assert np.array_equal(explainer.compute_activations(photo).scores.values, before)


@pytest.mark.backends
def test_detail_localizes_lesions_in_held_out_photos(trained, sample, tmp_path):
    held_out = [
        sample / row["path"] for row in read_rows(trained / "split.csv") if row["split"] != "train"
    ]
    photos = [file for file in held_out if file.parent.name.endswith(("blight", "healthy"))]
    result = kcotton.explain(trained, photos, ["detail"], sample / "masks", tmp_path / "x")
    detail, centre, noise = (result["methods"][name] for name in ("detail", "centre", "random"))
    assert result["empty_masks"] == len(photos) / 2
    assert detail["auc"] > max(0.75, noise["auc"])
    assert detail["localisation"] > 0.5 > noise["localisation"]
    assert detail["faithfulness"] > noise["faithfulness"]
    assert centre["randomised_likeness"] == pytest.approx(1)
    assert detail["randomised_likeness"] < 0.8


def test_overlays_follow_the_exif_orientation(trained, sample, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.open(sample / "images/synthetic_healthy/00.png").resize((300, 100)).save(
        tmp_path / "a.jpg", exif=exif
    )
    (tmp_path / "b.jpg").touch()
    process = run_command(
        "explain",
        trained,
        tmp_path,
        "--method=gradcam",
        "--set=explain.masks=synthetic",
        "--out",
        tmp_path / "x",
        "--json",
    )
    result = json.loads(process.stdout)
    assert Image.open(tmp_path / "x/001-a/gradcam.png").size == (100, 300)
    assert (result["masks"], len(result["skipped"])) == ("synthetic", 1)
    assert "The masks are synthetic" in (tmp_path / "x/report.html").read_text()


@pytest.mark.parametrize(
    ("differences", "groups", "beats"),
    [
        ([0.2, 0.3, 0.25, 0.35] * 3, range(12), True),
        ([0.2, -0.2, 0.3, -0.1] * 3, range(12), False),
        ([0.2, 0.3, 0.25, 0.35] * 3, [0] * 12, None),
    ],
)
def test_beats_controls_requires_a_significant_difference_across_groups(differences, groups, beats):
    photos = [
        ExplainedPhoto.model_construct(
            group=group,
            empty=[],
            scores={
                "gradcam": {"faithfulness": 0.3 + difference},
                "centre": {"faithfulness": 0.3},
                "random": {"faithfulness": 0.0},
            },
        )
        for difference, group in zip(differences, groups, strict=True)
    ]
    ranking = rank_methods(photos, ["random", "centre", "gradcam"])
    assert (list(ranking.methods) == ["gradcam", "centre", "random"]) == (beats is not None)
    actual = {name: summary.beats_controls for name, summary in ranking.methods.items()}
    assert actual == {"gradcam": beats, "centre": None, "random": None}


def test_duplicates_are_scored_as_one_group(trained, sample, tmp_path):
    photo = Image.open(shutil.copy(sample / "images/synthetic_bacterial_blight/00.png", tmp_path))
    for quality in (80, 90, 95):
        photo.save(tmp_path / f"{quality}.jpg", quality=quality)
    result = kcotton.explain(trained, tmp_path, "gradcam", out=tmp_path / ".maps")
    assert (len(result["photos"]), len(result["scores"]["faithfulness"]["gradcam"])) == (4, 1)
    assert result["methods"]["gradcam"]["beats_controls"] is None
