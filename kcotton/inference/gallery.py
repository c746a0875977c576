"""Thumbnails of a run's training photos, searchable by embedding similarity."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kcotton.utils.files import write_arrays


@dataclass(frozen=True)
class Gallery:
    labels: list[str]
    embeddings: np.ndarray
    """One row for each photo, from `compute_embeddings`."""
    jpegs: list[bytes]

    @classmethod
    def load(cls, file: Path) -> "Gallery":
        with np.load(file) as saved:
            jpeg_arrays = np.split(saved["jpeg"], saved["ends"][:-1])
            jpegs = [jpeg_array.tobytes() for jpeg_array in jpeg_arrays]
            return cls(saved["labels"].tolist(), saved["vectors"].astype("float32"), jpegs)

    def save(self, file: Path) -> None:
        arrays = {
            "labels": self.labels,
            "vectors": self.embeddings.astype("float16"),
            "jpeg": np.frombuffer(b"".join(self.jpegs), "uint8"),
            "ends": np.cumsum([len(jpeg) for jpeg in self.jpegs]),
        }
        write_arrays(file, arrays)

    def find_nearest(self, vectors: list[np.ndarray], count: int) -> list[tuple[bytes, str]]:
        """Return the JPEGs and labels of the `count` photos most similar to `vectors`."""
        similarity = self.embeddings @ compute_embeddings(vectors)[0]
        return [(self.jpegs[row], self.labels[row]) for row in np.argsort(-similarity)[:count]]


def compute_embeddings(vectors: list[np.ndarray]) -> np.ndarray:
    """Concatenate the vectors after L2 normalization, so that each has equal weight."""
    return np.hstack(
        [vector / (np.linalg.norm(vector, axis=1, keepdims=True) + 1e-9) for vector in vectors]
    )
