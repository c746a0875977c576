"""Keras layers for TensorFlow, JAX and PyTorch. Each fusion layer takes a list of tensors."""

# Importing Keras runs the hook in `kcotton/__init__.py`, which imports the modules below. It must
# finish before one of them starts, or the hook would find that module partially initialized.
import keras  # noqa: F401

from kcotton.layers.core import FeatureStandardization, GlobalStdPooling1D, SelfAttention
from kcotton.layers.fusion import (
    AlphaFusion,
    AverageFusion,
    ConcatFusion,
    CrossAttentionFusion,
    MaskedConcatFusion,
    PeakFusion,
)

__all__ = [
    "AlphaFusion",
    "AverageFusion",
    "ConcatFusion",
    "CrossAttentionFusion",
    "FeatureStandardization",
    "GlobalStdPooling1D",
    "MaskedConcatFusion",
    "PeakFusion",
    "SelfAttention",
]
