"""Renders the diagnosis page. Its script reads all texts and thresholds from `settings`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from kcotton.image.decoding import DRAFT_SIDE
from kcotton.image.overlay import create_color_scale
from kcotton.inference.prediction import has_numeric_grades, list_healthy_labels
from kcotton.inference.predictor import Predictor
from kcotton.tasks.ordinal import get_grade_values, has_healthy_grade
from kcotton.tasks.scores import AMBIGUOUS, MAYBE_DAMAGED, REASONS, SURE, TOO_FAR, UNFAMILIAR
from kcotton.tasks.task import Task
from kcotton.web.wording import Wording

STATIC = Path(__file__).with_name("static")
MAX_UPLOAD_MB = 40
_MAX_PHOTOS_PER_SELECTION = 50
# The minimum probability for each confidence phrase.
_CONFIDENCE_THRESHOLDS = {"very_likely": 0.95, "likely": 0.8, "possible": 0.0}
_REASON_KEYS = {
    AMBIGUOUS: "ambiguous",
    MAYBE_DAMAGED: "maybe_damaged",
    UNFAMILIAR: "unfamiliar",
    TOO_FAR: "too_far",
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("kcotton.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass(frozen=True)
class Bundle:
    """The resources that a standalone page embeds."""

    styles: str
    script_url: str
    """The page's entry module with its imports, as a data URL."""
    worker_source: str
    files: Mapping[str, Sequence[str]]
    """The model and the runtime, gzipped and split into Base64 chunks."""
    outputs: Sequence[str]
    """The names of the model's outputs, in order."""
    license_text: str
    model_digest: str
    """Identifies the TFLite file in the log that the page writes."""


def create_decoder_settings(task: Task, healthy: Sequence[str]) -> dict[str, Any]:
    """Return the settings that scores.js and plant.js read, for `task` with `healthy` classes."""
    schema = task.schema
    grades = [
        {"grade": name, "value": value, "healthy": not index and has_healthy_grade(schema)}
        for index, (name, value) in enumerate(
            zip(schema.grades, get_grade_values(schema).tolist(), strict=True)
        )
    ]
    return {
        "task": {
            "kind": schema.kind,
            "classes": task.classes,
            "thresholds": task.thresholds,
            "healthy": list_healthy_labels(schema, healthy),
            "grades": grades,
            "hasNumericGrades": has_numeric_grades(schema),
        },
        "reasons": [
            {"score": score, "sentence": REASONS.get(score), "key": _REASON_KEYS.get(score)}
            for score in (SURE, *REASONS)
        ],
    }


def render_page(
    wording: Wording,
    predictor: Predictor,
    synthetic: bool,
    methods: Sequence[str] = (),
    bundle: Bundle | None = None,
) -> str:
    """Return the page's HTML. If `bundle` is None, the page uses the server's HTTP API."""
    text = wording.text
    scope_text = text["knows" if text["crop"] else "knows_no_crop"].replace("{crop}", text["crop"])
    settings = create_decoder_settings(predictor.task, predictor.healthy) | {
        "text": text,
        "names": [
            {"label": label, "name": name, "advice": wording.advice.get(label, "")}
            for label, name in wording.names.items()
        ],
        "confidence": list(_CONFIDENCE_THRESHOLDS.items()),
        "colors": create_color_scale().tolist(),
        "draftSide": DRAFT_SIDE,
        "maxMegabytes": MAX_UPLOAD_MB,
        "maxPhotoCount": _MAX_PHOTOS_PER_SELECTION,
        "standalone": bundle is not None,
        "modelDigest": bundle.model_digest if bundle else None,
        "outputs": bundle.outputs if bundle else [],
    }
    return _templates.get_template("diagnosis.html").render(
        text=text,
        knows=scope_text.replace("{conditions}", ", ".join(wording.names.values())),
        synthetic=synthetic,
        methods=methods,
        settings=settings,
        bundle=bundle,
    )
