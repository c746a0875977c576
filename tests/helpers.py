"""What several test files share."""

import contextlib
import csv
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import requests
from click.testing import CliRunner

from kcotton.cli.commands import main
from kcotton.datasets.sources import open_dataset
from kcotton.recipe.schema import Data
from kcotton.utils.environment import read_environment

TOY_BACKBONE = str(Path(__file__).parent / "toy/toy_resnet")
TINY = {
    "model.backbones": [TOY_BACKBONE],
    "model.size": 96,
    "model.hidden": [32],
    "split.folds": 3,
    "train.epochs": 8,
    "train.batch": 16,
    "train.rate": 0.01,
    "augment.views": 2,
    "evaluate.resamples": 50,
    "explain.photos": 2,
    "explain.scorecam_channels": 4,
}
# -P leaves the checkout off the path, so these processes use the installed package.
KCOTTON = [sys.executable, "-P", "-m", "kcotton"]


def open_data(*sources, **settings):
    cache = read_environment().cache
    return open_dataset(Data(sources=[str(source) for source in sources], **settings), cache)


def list_samples(*sources, **settings):
    photos = open_data(*sources, **settings).photos
    return sorted((p.file.name, p.label, p.group, p.split) for p in photos)


def create_files(root, *paths):
    """Files that pass for photos until they are read."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"x")
    return root


def format_set_options(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def run_command(*arguments, check=True, cwd=None, **environment):
    """Run a kcotton command, in this process unless it is given `environment` variables."""
    if environment:
        return run_in_subprocess(*arguments, check=check, cwd=cwd, **environment)
    with contextlib.chdir(cwd or "."):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert (result.exit_code == 0) == check, result.stderr
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def run_in_subprocess(*arguments, check=True, cwd=None, **environment):
    """Run kcotton in a new process, for tests whose subject is the process itself."""
    result = subprocess.run(
        [*KCOTTON, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=os.environ | {key: str(value) for key, value in environment.items()},
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert (result.returncode == 0) == check, result.stderr
    return result


@contextlib.contextmanager
def start_server(*arguments):
    """Start one of kcotton's servers on a free port, and yield its address once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*KCOTTON, *map(str, arguments), f"--port={port}"]) as server:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(requests.ConnectionError):
                    requests.get(f"http://127.0.0.1:{port}", timeout=200)
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def run_python(code, *arguments, **environment):
    """Run code in a new process, and return the JSON on its last line."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def read_rows(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def get_probabilities(predictions):
    return np.array([list(prediction.probabilities.values()) for prediction in predictions])


def create_toy_branch(name, channels, stride, seed, signed=False):
    """Three random convolutions on 32-pixel photos."""
    import keras

    from kcotton.backbones import branch

    keras.utils.set_random_seed(seed)
    photo, x = branch.create_normalized_input(32, *branch.IMAGENET)
    x = keras.layers.Conv2D(8, 3, padding="same", activation="relu", name="stem")(x)
    x = keras.layers.MaxPooling2D(2, name="pool")(x)
    x = keras.layers.Conv2D(8, 3, padding="same", activation="relu", name="middle")(x)
    x = keras.layers.MaxPooling2D(stride // 2, name="pool2")(x)
    x = keras.layers.Conv2D(channels, 1, activation=None if signed else "relu", name="last")(x)
    model = branch.build_branch(photo, x)
    model.name = name
    return model


def create_toy_classifier(**settings):
    branches = [create_toy_branch("cnn", 12, 8, 1), create_toy_branch("vit", 10, 4, 2, signed=True)]
    return create_random_classifier(branches, create_toy_photos(12), **settings)


def create_random_classifier(branches, photos, class_of=(0, 1, 2), **settings):
    """These branches under a head with random weights."""
    import keras

    from kcotton.backbones.branch import get_tap_shapes
    from kcotton.layers.decision import Decision, Detectors
    from kcotton.models.classifier import DETECTORS_LAYER, Classifier, get_vector_taps, run_branches
    from kcotton.models.fusions import HeadConfig
    from kcotton.models.head import adapt_head, create_head, get_head_taps
    from kcotton.recipe.schema import Model

    if settings.get("fusion") != "peaks":
        settings.setdefault("hidden", [16])
    tap_shapes = {branch.name: get_tap_shapes(branch) for branch in branches}
    head = create_head(tap_shapes, class_of, HeadConfig(**Model(**settings).head_arguments))
    random = np.random.default_rng(0)
    for weight in head.trainable_weights:
        weight.assign(random.normal(0, 0.3, weight.shape).astype("float32"))
    taps = {
        tap: keras.ops.convert_to_numpy(values)
        for tap, values in run_branches(branches, photos).items()
    }
    adapt_head(head, [taps[tap] for tap in get_head_taps(head)])
    vectors = [taps[tap] for tap in get_vector_taps(branches)]
    detectors = Detectors(1, name=DETECTORS_LAYER)
    detectors.build([vector.shape for vector in vectors])
    detectors.typical.assign(np.hstack(vectors).mean(axis=0))
    return Classifier.from_components(
        branches, head, detectors, Decision(["a", "b", "c"], name="decision")
    )


def create_toy_photos(count):
    coarse = np.random.default_rng(5).integers(0, 256, (count, 4, 4, 3))
    return coarse.repeat(8, 1).repeat(8, 2).astype("float32")
