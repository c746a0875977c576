"""A model's outputs for held-out rows, before they are calibrated."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kcotton.training.sampler import Sampler
from kcotton.training.trained_model import TrainedModel
from kcotton.utils.files import write_arrays


@dataclass(frozen=True)
class RawPredictions:
    rows: np.ndarray
    logits: np.ndarray
    detector_scores: np.ndarray
    teacher_logits: np.ndarray | None = None

    @classmethod
    def from_model(
        cls, model: TrainedModel, sampler: Sampler, rows: np.ndarray
    ) -> "RawPredictions":
        views = sampler.get_plain_views(rows)
        teacher_logits = model.teacher.predict(views)[0] if model.teacher else None
        return cls(rows, *model.predict(views), teacher_logits)

    @classmethod
    def concatenate(cls, parts: list["RawPredictions"]) -> "RawPredictions":
        arrays = [part._to_arrays() for part in parts]
        return cls(
            **{
                name: np.concatenate([part_arrays[name] for part_arrays in arrays])
                for name in arrays[0]
            }
        )

    @classmethod
    def load(cls, file: Path) -> "RawPredictions":
        with np.load(file) as saved:
            return cls(**saved)

    def save(self, file: Path) -> None:
        write_arrays(file, self._to_arrays())

    def select_rows(self, rows: np.ndarray) -> "RawPredictions":
        """Return the predictions for those of `rows` that have one."""
        is_selected = np.isin(self.rows, rows)
        return RawPredictions(
            **{name: array[is_selected] for name, array in self._to_arrays().items()}
        )

    def _to_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}
