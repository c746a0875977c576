"""Prediction, heatmaps and similar-image search, shared by the page and the HTTP API."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from kcotton.annotations import label_maps
from kcotton.image.decoding import UnreadablePhotoError, downscale_image, read_photo
from kcotton.image.overlay import overlay_heatmap
from kcotton.inference.gallery import Gallery
from kcotton.inference.prediction import Prediction, format_label
from kcotton.inference.predictor import (
    KerasPredictor,
    LitePredictor,
    Predictor,
    find_keras_file,
    find_model_file,
)
from kcotton.recipe import catalog
from kcotton.tasks.scores import Scores
from kcotton.utils import backend
from kcotton.utils.errors import KcottonError, suggest_choice

MAX_PHOTOS = 8
NO_HEATMAP = "none"
_DISPLAY_SIZE, _NEIGHBOR_COUNT = 672, 4


@dataclass
class InferenceResult:
    prediction: Prediction
    picture: Image.Image | None = None
    """The photo with its EXIF orientation applied, resized for display."""
    heatmaps: dict[str, Image.Image] = field(default_factory=dict)
    """`picture` with a heatmap overlaid, for each predicted label."""
    lesions: Image.Image | None = None
    """`picture` with the leaf and its lesions outlined."""
    similar: list[tuple[bytes, str]] = field(default_factory=list)


class InferenceService:
    def __init__(self, model: Path) -> None:
        self._explainer, self._gallery = None, None
        self.methods = [NO_HEATMAP]
        if file := find_keras_file(model):
            backend.import_keras()
            from kcotton.xai.explainer import open_explainer

            self._explainer = open_explainer(file)
            self.methods = [
                *(name for name in catalog.METHODS if name not in catalog.CONTROLS),
                NO_HEATMAP,
            ]
        if (model / "gallery.npz").is_file():
            self._gallery = Gallery.load(model / "gallery.npz")

        self.predictor: Predictor
        if self._explainer and find_model_file(model).suffix.lower() == ".keras":
            self.predictor = KerasPredictor(self._explainer.classifier)
            self._is_quantized = False
        else:
            self.predictor = lite_predictor = LitePredictor(find_model_file(model))
            self._is_quantized = lite_predictor.metadata.precision != "float32"
        # One photo at a time uses every core. A lock would not bound memory: glibc keeps what each
        # request thread has freed in that thread's own arena.
        self._worker = ThreadPoolExecutor(1)
        self._predict_image("warm-up", Image.new("RGB", (64, 64), "green"), self.methods[0])

    def predict_photos(
        self, photos: Sequence[tuple[str, BinaryIO]], method: str
    ) -> list[InferenceResult]:
        if method not in self.methods:
            raise KcottonError(
                f"There is no method {method!r}. {suggest_choice(method, self.methods)}"
            )
        if not 1 <= len(photos) <= MAX_PHOTOS:
            raise KcottonError(f"Send between 1 and {MAX_PHOTOS} photos, not {len(photos)}.")
        return [
            self._worker.submit(self._predict_file, *photo, method).result() for photo in photos
        ]

    def _predict_file(self, name: str, file: BinaryIO, method: str) -> InferenceResult:
        try:
            image = read_photo(file.read(), self.predictor.preprocessor.size)
        except UnreadablePhotoError as error:
            return InferenceResult(
                Prediction.from_read_error(name, error.reason, self.predictor.schema)
            )
        return self._predict_image(name, image, method)

    def _predict_image(self, name: str, image: Image.Image, method: str) -> InferenceResult:
        pixels = self.predictor.preprocessor.apply(image)
        image = downscale_image(image, _DISPLAY_SIZE)
        if not self._explainer:
            return self._create_result(name, self.predictor.score(pixels[None]), image)
        from kcotton.models.classifier import get_vector_taps
        from kcotton.xai.heatmaps import compute_heatmap

        activations = self._explainer.compute_activations(pixels)
        # Keras matches TFLite in float32, so the forward pass of the heatmap is reused.
        scores = activations.scores
        if self._is_quantized or self.predictor.measures_severity:
            # The prediction must equal that of `kcotton predict` and the TFLite file.
            scores = self.predictor.score(pixels[None])
        result = self._create_result(name, scores, image)
        if method != NO_HEATMAP:
            annotation, classes = result.prediction.top_annotation, self.predictor.classes
            targets = {label: classes.index(label) for label in annotation.labels} or {
                format_label(self.predictor.schema, annotation): activations.target
            }
            for label, target in targets.items():
                heatmap = compute_heatmap(method, replace(activations, target=target))
                result.heatmaps[label] = overlay_heatmap(image, heatmap.render(*image.size))
        if self._gallery:
            taps = get_vector_taps(self._explainer.classifier.branches)
            result.similar = self._gallery.find_nearest(
                [activations.taps[tap] for tap in taps], _NEIGHBOR_COUNT
            )
        return result

    def _create_result(self, name: str, scores: Scores, image: Image.Image) -> InferenceResult:
        result = InferenceResult(self.predictor.create_prediction(name, scores), image)
        if scores.regions is not None:
            lesions = label_maps.decode_label_map(scores.regions[0], image.size)
            result.lesions = label_maps.draw_outlines(image, lesions)
        return result
