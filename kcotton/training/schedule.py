"""The learning rate, early stopping and checkpoints of one phase of training."""

import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from pydantic import BaseModel

from kcotton.recipe.schema import Phase
from kcotton.training.records import Epoch
from kcotton.utils.errors import KcottonError
from kcotton.utils.files import write_arrays
from kcotton.utils.progress import Advance

# Setting the rate takes a fifth of a head's step, so a long epoch sets it only this often.
_RATE_UPDATES_PER_EPOCH = 64


class _State(BaseModel):
    history: list[Epoch] = []
    best_loss: float | None = None
    epochs_without_gain: int = 0
    plateau_factor: float = 1.0


class ScheduleCallback(keras.callbacks.Callback):
    """A cosine or reduce-on-plateau schedule, with early stopping, that resumes from a checkpoint.

    Keras's own callbacks for these cannot be saved, so could not resume exactly. A
    `LearningRateSchedule` compiles its step count as a constant, and each fold has a different one.
    The cosine is from Loshchilov and Hutter 2017, arXiv:1608.03983.
    """

    def __init__(self, phase: Phase, steps: int, advance: Advance, checkpoint: Path | None) -> None:
        super().__init__()
        self._phase, self._steps = phase, steps
        self._advance, self._checkpoint = advance, checkpoint
        self._state = _State()
        self.best_weights: list[np.ndarray] = []
        """Kept only with `patience`."""

    @property
    def history(self) -> list[Epoch]:
        return self._state.history

    @property
    def is_finished(self) -> bool:
        is_early_stopped = self._state.epochs_without_gain == self._phase.patience
        return is_early_stopped or len(self.history) == self._phase.epochs

    def record_best_epoch(self, model: keras.Model, loss: float) -> None:
        self._state.best_loss, self._state.epochs_without_gain = loss, 0
        if self._phase.patience:
            self.best_weights = model.get_weights()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch % max(1, self._steps // _RATE_UPDATES_PER_EPOCH):
            return
        factor = self._state.plateau_factor
        if not self._phase.plateau:
            progress = (len(self.history) + (batch + 0.5) / self._steps) / self._phase.epochs
            factor = min(progress / self._phase.warm_up, (1 + math.cos(math.pi * progress)) / 2)
        self.model.optimizer.learning_rate = np.float32(self._phase.rate * factor)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not all(map(math.isfinite, logs.values())):
            raise KcottonError(
                f"Training diverged at rate={self._phase.rate}. "
                "Lower `train.rate` or `finetune.rate`."
            )
        metrics = _parse_epoch_logs(logs)
        self.history.append(metrics)
        if metrics.val_loss is not None:
            self._update_early_stopping(metrics.val_loss)
        self.model.stop_training = self.is_finished
        if self._checkpoint:
            self._save_checkpoint(self._checkpoint)
        self._advance(1)

    def _update_early_stopping(self, loss: float) -> None:
        state, plateau = self._state, self._phase.plateau
        if state.best_loss is None or loss < state.best_loss:
            self.record_best_epoch(self.model, loss)
            return
        state.epochs_without_gain += 1
        if plateau and state.epochs_without_gain % plateau == 0:
            state.plateau_factor /= 2

    def _save_checkpoint(self, file: Path) -> None:
        arrays = get_training_state(self.model) + self.best_weights
        named = {f"arr_{index}": array for index, array in enumerate(arrays)}
        write_arrays(file, named | {"state": self._state.model_dump_json()})

    def restore_checkpoint(self, model: keras.Model, file: Path) -> None:
        with np.load(file) as saved:
            arrays = [saved[f"arr_{index}"] for index in range(len(saved) - 1)]
            self._state = _State.model_validate_json(saved["state"].item())
        count = len(_get_state_variables(model))
        set_training_state(model, arrays[:count])
        self.best_weights = arrays[count:]


def get_training_state(model: keras.Model) -> list[np.ndarray]:
    """Return a copy of the variables of `model` and of its optimizer."""
    return [np.array(variable.numpy()) for variable in _get_state_variables(model)]


def set_training_state(model: keras.Model, state: list[np.ndarray]) -> None:
    for variable, value in zip(_get_state_variables(model), state, strict=True):
        variable.assign(value)


def _get_state_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the model and optimizer variables, including dropout's random state."""
    return [*model.variables, *model.optimizer.variables]


def _parse_epoch_logs(logs: dict[str, float]) -> Epoch:
    metrics = {key: float(value) for key, value in logs.items() if key in ("loss", "val_loss")}
    for key, value in logs.items():
        # With several outputs, Keras puts the output's name into the metric's.
        if key.endswith("accuracy"):
            metrics["val_accuracy" if key.startswith("val_") else "accuracy"] = float(value)
    return Epoch.model_validate(metrics)
