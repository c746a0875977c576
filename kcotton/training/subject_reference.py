"""Statistics of other crops' class tokens, which the package ships for some backbones."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

STATISTICS_DIRECTORY = Path(__file__).with_name("subject_statistics")
_COVARIANCE_RANK = 128


class CropStatistics(NamedTuple):
    """One Gaussian for each crop, over L2-normalised class tokens, with a shared covariance."""

    crops: np.ndarray
    """The crop names."""
    means: np.ndarray
    """Shape `(crops, width)`."""
    factors: np.ndarray
    """Shape `(rank, width)`. The within-crop covariance is `factors.T @ factors`."""
    disease_shifts: np.ndarray
    """Shape `(diseases, width)`. Each is a disease's mean minus the healthy mean of its crop."""

    @classmethod
    def from_tokens(
        cls, tokens_by_crop: Mapping[str, np.ndarray], disease_shifts: np.ndarray
    ) -> "CropStatistics":
        """Estimate the statistics from each crop's L2-normalised tokens."""
        means = np.array([tokens.mean(axis=0) for tokens in tokens_by_crop.values()])
        residuals = np.vstack(
            [tokens - mean for tokens, mean in zip(tokens_by_crop.values(), means, strict=True)]
        )
        _, singular_values, directions = np.linalg.svd(residuals, full_matrices=False)
        factors = singular_values[:, None] * directions / np.sqrt(len(residuals))
        return cls(
            np.array(list(tokens_by_crop)), means, factors[:_COVARIANCE_RANK], disease_shifts
        )

    @property
    def variance(self) -> float:
        """The total within-crop variance, which is the trace of the covariance."""
        return float(np.sum(self.factors**2))

    def save(self, file: Path) -> None:
        arrays = {name: getattr(self, name).astype("float16") for name in self._fields[1:]}
        np.savez_compressed(file, crops=self.crops, **arrays)


@functools.cache
def load_crop_statistics(backbone: str) -> CropStatistics | None:
    """Return the statistics for the built-in backbone named `backbone`, or None if it has none."""
    file = STATISTICS_DIRECTORY / f"{backbone}.npz"
    if not file.is_file():
        return None
    with np.load(file) as arrays:
        values = (arrays[name].astype("float32") for name in CropStatistics._fields[1:])
        return CropStatistics(arrays["crops"], *values)
