import json
import shutil

import keras
import numpy as np
import pytest
from helpers import TINY, run_command
from PIL import Image, ImageDraw

import kcotton
from kcotton.annotations.label_maps import (
    BACKGROUND,
    IGNORE,
    LABEL_COLORS,
    LEAF,
    LESION,
    compute_severity,
)
from kcotton.evaluation.severity import compute_concordance
from kcotton.layers.decision import Severity
from kcotton.tasks.scores import NO_LEAF, NOT_MEASURED, UNFAMILIAR
from kcotton.training.segmentation_trainer import compute_segmentation_loss

SMALL = {key: value for key, value in TINY.items() if key != "model.hidden"} | {
    "split.folds": 0,
    "severity.steps": 120,
    "severity.views": 40,
    "not_sure.unfamiliar": 0,
}


def draw_leaf(number, diseased):
    """A leaf of its own shape on a noisy ground, and its label map."""
    random, labels = np.random.default_rng(number), Image.new("L", (192, 128))
    canvas = ImageDraw.Draw(labels)
    canvas.ellipse([*random.integers(4, 30, 2), *((188, 124) - random.integers(0, 26, 2))], LEAF)
    for _ in range(random.integers(1, 5) * diseased):
        canvas.circle(random.uniform((60, 48), (130, 80)).tolist(), random.uniform(6, 16), LESION)
    labels = np.asarray(labels)
    colors = np.array([(200, 200, 190), (50, 120, 40), (140, 80, 30)])[labels]
    noise = random.normal(0, 14, (32, 48, 1)).repeat(4, 0).repeat(4, 1)
    return (colors + noise).clip(0, 255).astype("uint8"), labels


@pytest.fixture(scope="session")
def drawn(made_once):
    def write_dataset(directory):
        for number in range(32):
            name = "rust" if number % 2 else "healthy"
            photo, labels = draw_leaf(number, number % 2)
            for kind, pixels in (("photos", photo), ("masks", LABEL_COLORS[labels]))[
                : 1 + (number < 16)
            ]:
                (directory / kind / name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(directory / kind / name / f"{number}.png")

    return made_once("drawn", write_dataset)


@pytest.fixture(scope="session")
def run(drawn, made_once):
    settings = SMALL | {"data.masks": str(drawn / "masks"), "export.formats": "web"}
    return made_once(
        "severity", lambda out: kcotton.run("severity", drawn / "photos", out, settings=settings)
    )


def test_unseen_leaves_are_measured_by_every_interface(run, tmp_path, phone):
    photo, labels = draw_leaf(101, True)
    Image.fromarray(photo).save(file := tmp_path / "leaf.png")
    done = run_command("predict", run, file, "--json", "--masks-out", tmp_path / "masks")
    severity = json.loads(done.stdout)[0]["severity"]
    assert severity == pytest.approx(compute_severity(labels), abs=0.03)
    mask = np.asarray(Image.open(tmp_path / "masks/leaf.png"))
    assert (mask == LABEL_COLORS[labels]).all(axis=-1).mean() > 0.93
    in_keras = kcotton.predict(run / "model.keras", photo).to_pandas()["severity"][0]
    assert in_keras == pytest.approx(severity, abs=0.003)
    overall = kcotton.survey(run, tmp_path / "masks", out=tmp_path / "survey")["overall"]
    assert "severity" in overall

    phone.goto((run / "export/web/index.html").as_uri())
    phone.get_by_text("Ready.").wait_for()
    phone.locator("#files").set_input_files(file)
    shown = phone.get_by_text("Lesions cover about").inner_text().split()[3]
    assert float(shown.rstrip("%")) == pytest.approx(100 * severity, abs=0.3)

    scored = json.loads((run / "metrics.json").read_text())["severity"]
    assert scored["leaves"] == 16
    assert json.loads((run / "training.json").read_text())["severity"]["masks"] == 16
    assert scored["concordance"] > 0.8
    assert (run / "paper/concordance.pdf").is_file()


def test_predicted_masks_do_not_overwrite_user_files(run, drawn, tmp_path):
    user_masks = shutil.copytree(drawn / "masks/rust", tmp_path / "own")
    with pytest.raises(kcotton.KcottonError, match="did not write it"):
        kcotton.predict(run, drawn / "photos/rust", masks_out=user_masks)
    photos = [
        shutil.copy(drawn / "photos/rust/1.png", directory) for directory in (tmp_path, user_masks)
    ]
    kcotton.predict(run, photos, masks_out=tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("1.png"))) == 2


@pytest.mark.slow
def test_teaching_keeps_severity(run, tmp_path):
    (tmp_path / "new/scab").mkdir(parents=True)
    Image.fromarray(draw_leaf(200, True)[0]).save(tmp_path / "new/scab/1.png")
    taught = kcotton.teach(run, tmp_path / "new", tmp_path / "t", settings={"severity.steps": 10})
    assert taught["severity"]["leaves"] == 16
    assert "too few masks of <b>scab</b>" in (tmp_path / "t/report.html").read_text()


def test_lesions_alone_are_refused_before_training(sample, tmp_path):
    with pytest.raises(kcotton.KcottonError, match="needs a few outlines"):
        kcotton.run("severity", sample, tmp_path / "run", settings=SMALL)
    assert not (tmp_path / "run/audit.json").exists()


@pytest.mark.backends
def test_severity_is_a_sentinel_without_leaf_or_for_ood_input():
    labels = np.array([[LEAF] * 3 + [LESION], [BACKGROUND] * 4, [LEAF] * 4]).reshape(3, 2, 2)
    scores = np.array([[1, 0], [1, 0], [0.1, UNFAMILIAR]], "float32")
    severities = keras.ops.convert_to_numpy(
        Severity()([np.eye(3, dtype="float32")[labels], scores])
    )
    assert severities.ravel() == pytest.approx([0.25, NO_LEAF, NOT_MEASURED])


@pytest.mark.backends
def test_ignored_pixels_do_not_affect_loss():
    shares = np.eye(IGNORE + 1, IGNORE, dtype="float32")
    targets = keras.ops.array(shares[np.array([[[LEAF, LESION], [BACKGROUND, IGNORE]]])])
    logits = np.random.default_rng(0).normal(size=(1, 2, 2, 3)).astype("float32")

    def compute_loss(row, column):
        changed = logits.copy()
        changed[0, row, column] = (0, 0, 9)
        return keras.ops.convert_to_numpy(compute_segmentation_loss(targets, changed)).item()

    baseline = keras.ops.convert_to_numpy(compute_segmentation_loss(targets, logits)).item()
    assert compute_loss(1, 1) == pytest.approx(baseline)
    assert compute_loss(0, 0) > baseline + 1


def test_concordance_falls_with_bias():
    true = np.array([1.0, 2, 3])
    assert compute_concordance(true, true) == 1
    # Twice the covariance of 2/3, over two such variances and a squared bias of 1.
    assert compute_concordance(true, true + 1) == pytest.approx(4 / 7)
