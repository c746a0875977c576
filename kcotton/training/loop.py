"""One phase of training: the call to `model.fit`, which can resume from a checkpoint."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import keras

from kcotton.models.runner import should_jit_compile
from kcotton.recipe.schema import Phase
from kcotton.training.batches import BatchDataset, create_input_pipeline, unwrap_single
from kcotton.training.objectives import Loss
from kcotton.training.records import Epoch
from kcotton.training.schedule import ScheduleCallback
from kcotton.utils.progress import Advance


def compile_model(model: keras.Model, losses: Sequence[Loss], phase: Phase) -> None:
    """Compile with AdamW (Loshchilov and Hutter 2019, arXiv:1711.05101) and one loss per output."""
    metrics = [
        [keras.metrics.MeanMetricWrapper(loss.accuracy, name="accuracy")] if loss.accuracy else None
        for loss in losses
    ]
    model.compile(
        keras.optimizers.AdamW(
            phase.rate, weight_decay=phase.decay, global_clipnorm=phase.clip_norm
        ),
        loss=unwrap_single([loss.function for loss in losses]),
        loss_weights=unwrap_single([loss.weight for loss in losses]),
        weighted_metrics=unwrap_single(metrics),
        jit_compile=should_jit_compile(model),
    )
    model.optimizer.build(model.trainable_variables)


def fit_phase(
    model: keras.Model,
    get_epoch_dataset: Callable[[int], BatchDataset],
    validation: BatchDataset | None,
    phase: Phase,
    advance: Advance,
    checkpoint: Path | None = None,
) -> list[Epoch]:
    """Train a compiled model in place. `get_epoch_dataset` takes the epoch's index."""
    get_epoch_dataset = functools.lru_cache(maxsize=1)(get_epoch_dataset)
    steps = len(get_epoch_dataset(0))
    schedule = ScheduleCallback(phase, steps, advance, checkpoint)
    if checkpoint and checkpoint.exists():
        schedule.restore_checkpoint(model, checkpoint)
    elif phase.patience and validation:
        # The initial weights are the first best, so the phase cannot raise the validation loss.
        schedule.record_best_epoch(
            model, model.evaluate(validation, verbose=0, return_dict=True)["loss"]
        )

    first_epoch = len(schedule.history)
    advance(first_epoch)
    if not schedule.is_finished:
        batches = create_input_pipeline(
            lambda index: get_epoch_dataset(first_epoch + index // steps)[index % steps],
            (phase.epochs - first_epoch) * steps,
        )
        model.fit(
            batches,
            initial_epoch=first_epoch,
            epochs=phase.epochs,
            steps_per_epoch=steps,
            validation_data=validation,
            callbacks=[schedule],
            shuffle=False,
            verbose=0,
        )
    if schedule.best_weights:
        model.set_weights(schedule.best_weights)
    return schedule.history
