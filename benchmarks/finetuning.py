"""Fine-tuning all of MobileNetV2, beside timm. Set KERAS_BACKEND to try another backend."""

import time

import timm
import torch

from benchmarks.bench import Bench, measure_seconds, print_row
from kcotton.recipe.loader import load_recipe
from kcotton.utils import backend


def run(bench: Bench) -> None:
    # timm's best case: channels last, and pixels that need no decoding or editing.
    model = timm.create_model("mobilenetv2_100", num_classes=4).to(
        memory_format=torch.channels_last
    )
    photos = torch.rand(32, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    optimizer, labels = torch.optim.AdamW(model.parameters()), torch.zeros(32, dtype=torch.long)

    def train_step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(photos), labels).backward()
        optimizer.step()

    timm_seconds = min(
        measure_seconds(train_step) for batch_norm in (True, False) if model.train(batch_norm)
    )
    print_row(
        f"fine-tuning MobileNetV2 on {backend.get_backend()}",
        _time_epoch_per_photo(bench) * 1000,
        "ms a photo",
        "timm",
        timm_seconds / 32 * 1000,
    )


def _time_epoch_per_photo(bench: Bench) -> float:
    """Return the seconds per photo of one extra epoch, with augmentation and checkpointing."""
    backend.import_keras()
    from kcotton.training.encoder import Resources
    from kcotton.training.sampler import Sampler
    from kcotton.training.train import build_trainer
    from kcotton.training.trainer import FitPlan

    table, images = bench.read_split(bench.get_trained_run("concat", "evaluate"))
    rows, durations = table.get_rows("train"), []
    for epochs in (1, 2):
        settings = {"train.epochs": 1, "finetune": {"blocks": "all", "epochs": epochs}}
        recipe = load_recipe("quick", settings)
        sampler = Sampler(table, recipe)
        trainer = build_trainer(recipe, sampler, Resources(images))
        trainer.cache_features(sampler.get_all_views(rows))
        (checkpoint := bench.work / "checkpoint.npz").unlink(missing_ok=True)
        started = time.perf_counter()
        trainer.fit(FitPlan("the model", rows, rows[:0], checkpoint))
        durations.append(time.perf_counter() - started)
    return (durations[1] - durations[0]) / len(sampler.sample_epoch(rows, [0])[0])
