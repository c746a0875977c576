import os
import shutil
import socket
import subprocess

import keras
import numpy as np
import pytest
from helpers import KCOTTON, TINY, TOY_BACKBONE, format_set_options, get_probabilities, read_rows
from scipy.special import softmax

import kcotton
from kcotton.backbones import load_branch
from kcotton.datasets.dataset import Photo
from kcotton.model_selection.split_table import SplitTable
from kcotton.models.classifier import Classifier
from kcotton.models.runner import Runner
from kcotton.recipe.loader import load_recipe
from kcotton.recipe.schema import Augment, Phase
from kcotton.tasks.single_label import SINGLE_LABEL
from kcotton.training.batches import Batch, BatchDataset
from kcotton.training.cutmix import apply_cutmix
from kcotton.training.fuse_batchnorm import fuse_batchnorm
from kcotton.training.hardware import use_training_copy
from kcotton.training.loop import compile_model, fit_phase
from kcotton.training.objectives import create_member_loss
from kcotton.training.sampler import Sampler
from kcotton.utils import backend

pytestmark = pytest.mark.usefixtures("fast_runs")

LOSSES = [create_member_loss(SINGLE_LABEL)]
ONE_FIT = TINY | {"split.folds": 0}
TUNED = ONE_FIT | {"finetune.blocks": 1, "finetune.epochs": 2, "finetune.batch": 16}


def test_duplicates_get_no_extra_views_or_weight():
    copies = np.array([0] * 20 + [1])
    photos = [Photo(str(n), None, "a", digest=f"{n:x}") for n in range(21)]
    table = SplitTable(photos, np.array(["a"] * 21), *[copies] * 5)
    sampler, rows = Sampler(table, load_recipe("concat", {"augment.views": 3})), np.arange(21)
    assert [view.photo.path for view in sampler.get_all_views(rows) if view.number] == ["20", "20"]
    assert np.bincount(copies[sampler.sample_epoch(rows, [0])[1]]).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("distinct_count", "settings", "expected_view_count", "expected_batch_size"),
    [
        (64, {}, 1, 11),
        (63, {}, 3, 32),
        (64, {"augment.views": 3}, 3, 32),
        (64, {"augment.views": 1}, 1, 32),
        (64, {"finetune.blocks": 1}, 3, 32),
        (64, {"distil.student": "mobilenetv4"}, 3, 32),
    ],
)
def test_auto_views_depend_on_distinct_photos_in_smallest_class(
    distinct_count, settings, expected_view_count, expected_batch_size
):
    labels, rows = np.repeat(["a", "b"], 100), np.arange(200)
    copies = rows.clip(max=99 + distinct_count)
    photos = [Photo(str(row), None, labels[row], digest=f"{row:x}") for row in rows]
    table = SplitTable(photos, labels, copies, copies, rows < 0, np.full(200, "train"), rows % 5)
    sampler = Sampler(table, load_recipe("best", settings))
    assert len(sampler.sample_epoch(rows, [0])[0]) == expected_view_count * (100 + distinct_count)
    assert any(view.number for view in sampler.get_all_views(rows)) == (expected_view_count > 1)
    assert sampler.scale_batch_size(32) == expected_batch_size


def test_temperature_is_recovered():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (4000, 3))
    labels = (softmax(logits, 1).cumsum(1) < random.random((4000, 1))).sum(1)
    assert SINGLE_LABEL.fit_temperature(logits * 3, labels, np.ones(4000)) == pytest.approx(
        3, rel=0.07
    )


def test_cutmix_keeps_photo_map_and_target_aligned():
    maps = np.arange(8 * 16, dtype="float32").reshape(8, 4, 4, 1)
    photos = maps.repeat(8, 1).repeat(8, 2).repeat(3, 3)
    geometric_only = Augment(rotation=180, brightness=0, colour=0)
    for seed in range(10):
        mixed, (answers, hints) = apply_cutmix(photos, [np.eye(8), maps], geometric_only, [seed])
        np.testing.assert_array_equal(mixed, hints.repeat(8, 1).repeat(8, 2).repeat(3, 3))
        sources = np.eye(8)[hints.astype(int).reshape(8, 16) // 16].mean(1)
        np.testing.assert_allclose(answers, sources)
    assert not np.array_equal(answers, np.eye(8))
    upright = geometric_only.model_copy(update={"flips": "none", "rotation": 0})
    hints = apply_cutmix(photos, [np.eye(8), maps], upright, [0])[1][1]
    np.testing.assert_array_equal(hints % 16, maps % 16)


def fit_toy_model(phase, checkpoint=None, advance=lambda _: None, flipped=False):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((2,))
    logits = keras.layers.Dense(2, kernel_initializer="zeros")(
        keras.layers.Dropout(0.3, seed=1)(inputs)
    )
    model = keras.Model(inputs, keras.layers.Reshape((1, 2))(logits))
    x = np.eye(2, dtype="float32")[np.arange(10) % 2]

    def build_dataset(y):
        return BatchDataset(lambda indices: Batch([x[indices]], [y[indices]]), np.ones(10), 4)

    compile_model(model, LOSSES, phase)
    validation = build_dataset(1 - x if flipped else x)
    history = fit_phase(model, lambda _: build_dataset(x), validation, phase, advance, checkpoint)
    return history, model.get_weights()[0]


def test_patience_alone_keeps_the_cosine_schedule():
    plain, with_patience = (
        fit_toy_model(Phase(epochs=4, rate=0.1, patience=n))[1] for n in (None, 9)
    )
    np.testing.assert_allclose(with_patience, plain, atol=1e-6)


@pytest.mark.backends
def test_early_stopping_restores_initial_weights():
    history, kernel = fit_toy_model(Phase(epochs=9, patience=3, rate=0.1), flipped=True)
    assert len(history) == 3
    assert not kernel.any()


@pytest.mark.backends
def test_interrupted_phase_resumes_to_the_same_weights(tmp_path):
    phase, epochs = Phase(epochs=5, rate=0.1), []

    def interrupt_second_epoch(steps):
        epochs.append(steps)
        if sum(epochs) == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        fit_toy_model(phase, tmp_path / "c.npz", interrupt_second_epoch)
    resumed, uninterrupted = fit_toy_model(phase, tmp_path / "c.npz"), fit_toy_model(phase)
    np.testing.assert_allclose(resumed[1], uninterrupted[1], atol=1e-6)
    assert len(resumed[0]) == 5


@pytest.mark.backends
def test_mixed_precision_trains_a_copy_and_returns_float32(monkeypatch):
    monkeypatch.setattr(backend, "has_gpu", lambda: True)
    inputs = keras.Input((2,))
    model = keras.Model(inputs, keras.Sequential([keras.layers.Dense(2)])(inputs))
    with use_training_copy(model, True) as copy:
        assert copy.layers[1].layers[0].compute_dtype == "float16"
        compile_model(copy, LOSSES, Phase())
        assert isinstance(copy.optimizer, keras.optimizers.LossScaleOptimizer)
        copy.set_weights([np.ones((2, 2)), np.ones(2)])
    assert model.predict_on_batch(np.ones((1, 2))).tolist() == [[3, 3]]
    assert model.layers[1].layers[0].compute_dtype == "float32"


@pytest.mark.backends
def test_fuse_batchnorm_preserves_output_and_is_reverted():
    branch = load_branch("mobilenetv2", 32)
    photo = np.random.default_rng(0).uniform(0, 255, (1, 32, 32, 3))
    with fuse_batchnorm(branch):
        assert sum("call" in vars(layer) for layer in branch.layers) == 2 * 52
        fast = Runner(branch, 1)(photo)[0]
    assert not any("call" in vars(layer) for layer in branch.layers)
    np.testing.assert_allclose(fast, Runner(branch, 1)(photo)[0], atol=2e-3)


@pytest.mark.backends
def test_fine_tuning_updates_only_last_block_kernels(sample, tmp_path):
    result = kcotton.run("concat", sample, tmp_path / "r", settings=TUNED, until="evaluate")
    tuned = Classifier.load(tmp_path / "r/model.keras").branches[0]
    moved = {
        (layer.name.split("_conv")[0][:13], weight.name)
        for layer in load_branch(TOY_BACKBONE, 96).layers
        for weight, after in zip(
            layer.weights, tuned.get_layer(layer.name).get_weights(), strict=True
        )
        if not np.array_equal(weight.numpy(), after)
    }
    assert moved == {("stack3_block0", "kernel")}
    # The scores came from cached taps; the saved model must give the same from the photo.
    stored = read_rows(tmp_path / "r/predictions.csv")
    again = kcotton.predict(tmp_path / "r", [sample / row["path"] for row in stored])
    np.testing.assert_allclose(
        get_probabilities(again),
        [[float(row[c]) for c in result["classes"]] for row in stored],
        atol=5e-3,
    )


@pytest.mark.slow
def test_cottonleafnet_prunes_members_and_refuses_export(sample, tmp_path):
    settings = ONE_FIT | {
        "model.backbones": [TOY_BACKBONE, str(shutil.copytree(TOY_BACKBONE, tmp_path / "second"))],
        "model.keep": 1,
        "finetune.blocks": 0,
        "train.epochs": 3,
    }
    result = kcotton.run(
        "cottonleafnet", sample, tmp_path / "r", settings=settings, until="evaluate"
    )
    classifier = Classifier.load(tmp_path / "r/model.keras")
    assert len(classifier.branches) == 1
    assert classifier.preprocessor.enhance
    stored = read_rows(tmp_path / "r/predictions.csv")[0]
    again = kcotton.predict(tmp_path / "r", sample / stored["path"])
    np.testing.assert_allclose(
        get_probabilities(again)[0], [float(stored[c]) for c in result["classes"]], atol=5e-3
    )
    with pytest.raises(kcotton.KcottonError, match="Distil it"):
        kcotton.export(tmp_path / "r")


@pytest.mark.backends
@pytest.mark.skipif(backend.get_backend() != "jax", reason="keras.distribution needs JAX")
@pytest.mark.slow
def test_two_processes_match_one(sample, tmp_path):
    settings = TUNED | {"model.dropout": 0}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {
        "KERAS_DISTRIBUTION_JOB_ADDRESSES": address,
        "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
        "JAX_COORDINATOR_BIND_ADDRESS": address,
        "KCOTTON_CACHE": str(tmp_path / "cache"),
    }
    command = [
        *KCOTTON,
        "run",
        "concat",
        f"--data={sample}",
        f"--out={tmp_path / 'two'}",
        "--until=train",
        *format_set_options(settings),
    ]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"KERAS_DISTRIBUTION_PROCESS_ID": n})
        for n in "01"
    ]
    try:
        assert [process.wait(400) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    kcotton.run("concat", sample, tmp_path / "one", settings=settings, until="train")
    expected, actual = (
        get_probabilities(kcotton.predict(tmp_path / name, sample / "images"))
        for name in ("one", "two")
    )
    np.testing.assert_allclose(expected, actual, atol=5e-3)
