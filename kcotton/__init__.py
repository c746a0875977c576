"""From a directory of leaf photos to an honestly evaluated, explained, phone-ready classifier."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from kcotton.utils.errors import KcottonError
from kcotton.utils.report import Report
from kcotton.utils.version import __version__

if TYPE_CHECKING:
    from kcotton.api.audit import audit
    from kcotton.api.compare import compare
    from kcotton.api.evaluate import evaluate
    from kcotton.api.explain import explain
    from kcotton.api.export import export
    from kcotton.api.labelling import review, suggest
    from kcotton.api.model import Model, load, predict
    from kcotton.api.run import run
    from kcotton.api.survey import survey
    from kcotton.api.teach import teach
    from kcotton.backbones.factory import create_backbone
    from kcotton.features.transformer import FeatureExtractor
    from kcotton.model_selection.groups import find_groups
    from kcotton.models.factory import adapt_model, create_model, register_fusion
    from kcotton.xai.cam import compute_cam
    from kcotton.xai.localization import score_heatmaps

__all__ = [
    "FeatureExtractor",
    "KcottonError",
    "Model",
    "Report",
    "__version__",
    "adapt_model",
    "audit",
    "compare",
    "compute_cam",
    "create_backbone",
    "create_model",
    "evaluate",
    "explain",
    "export",
    "find_groups",
    "layers",
    "load",
    "predict",
    "register_fusion",
    "review",
    "run",
    "score_heatmaps",
    "suggest",
    "survey",
    "teach",
]

# Several of these modules take seconds to import, so each loads on first use.
_LAZY_EXPORTS = {
    "FeatureExtractor": "kcotton.features.transformer",
    "adapt_model": "kcotton.models.factory",
    "compute_cam": "kcotton.xai.cam",
    "create_backbone": "kcotton.backbones.factory",
    "create_model": "kcotton.models.factory",
    "find_groups": "kcotton.model_selection.groups",
    "register_fusion": "kcotton.models.factory",
    "score_heatmaps": "kcotton.xai.localization",
    "Model": "kcotton.api.model",
    "load": "kcotton.api.model",
    "predict": "kcotton.api.model",
    "audit": "kcotton.api.audit",
    "compare": "kcotton.api.compare",
    "evaluate": "kcotton.api.evaluate",
    "explain": "kcotton.api.explain",
    "export": "kcotton.api.export",
    "run": "kcotton.api.run",
    "review": "kcotton.api.labelling",
    "suggest": "kcotton.api.labelling",
    "survey": "kcotton.api.survey",
    "teach": "kcotton.api.teach",
}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return importlib.import_module("kcotton.layers")
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'kcotton' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Whenever Keras is imported, before or after kcotton, register the layers of every saved
# format, so that `keras.saving.load_model` needs no `custom_objects`.
wrapt.register_post_import_hook(lambda _: importlib.import_module("kcotton.layers.legacy"), "keras")
