"""A model that is opened once and used many times."""

from typing import TYPE_CHECKING

from kcotton.api.arguments import PathLike, check_optional_path, check_path, check_string
from kcotton.recipe.catalog import METHODS
from kcotton.utils.errors import KcottonError, suggest_choice

if TYPE_CHECKING:
    import numpy as np

    from kcotton.inference.prediction import Predictions


class Model:
    """A trained model, as `kcotton.load` returns it. Any number of threads may share it.

    Attributes:
        classes: The names of the conditions that it knows.
        grades: The names of its grades from lowest to highest, or an empty list.
    """

    def __init__(self, model: PathLike) -> None:
        from kcotton.inference.predictor import find_keras_file, open_predictor
        from kcotton.utils.random_state import preserve_random_state

        self._path = check_path(model, "model")
        with preserve_random_state():
            self._predictor = open_predictor(self._path)
        self._keras_file = find_keras_file(self._path)
        self.classes: list[str] = list(self._predictor.classes)
        self.grades: list[str] = list(self._predictor.schema.grades)

    def __repr__(self) -> str:
        return f"kcotton.Model({str(self._path)!r}, classes={self.classes})"

    def predict(
        self, photos: object, combine: bool = False, masks_out: PathLike | None = None
    ) -> "Predictions":
        """Diagnose photos.

        Args:
            photos: One photo, or a list of them. Each is the path of a file or directory, a file's
                bytes, a PIL image, or an RGB array of shape (height, width, 3) that runs from 0 to
                255 or, as floats, from 0 to 1. An array with four axes is a batch.
            combine: The photos show one plant, so give one diagnosis for all of them.
            masks_out: A directory for each photo's mask, if the model measures severity.

        Returns:
            A list with a `Prediction` for each photo, even for a single one. It has `to_pandas()`.

        Example:
            >>> model = kcotton.load("runs/mine")
            >>> model.predict("leaf.jpg")[0].label
            'healthy'
        """
        from kcotton.datasets.inputs import parse_photo_inputs
        from kcotton.inference import plant, prediction

        predictions = self._predictor.predict(
            parse_photo_inputs(photos), check_optional_path(masks_out, "masks_out")
        )
        if combine:
            predictions = iter([plant.combine_predictions(predictions, self._predictor.healthy)])
        return prediction.Predictions(
            predictions, self.classes, self._predictor.measures_severity, self._predictor.schema
        )

    def heatmap(
        self, photo: object, method: str = "gradcam", target: str | None = None
    ) -> "np.ndarray":
        """Show where the evidence for a class lies in one photo.

        Args:
            photo: One photo, in any form that `predict` takes.
            method: `gradcam`, `detail`, or another of those in docs/explanations.md.
            target: The class to explain, such as one of a leaf's several diseases. By default it
                is the likeliest one. `grade` explains the grade.

        Returns:
            A float32 array with the upright photo's height and width, from 0 to 1. It is all 0 if
            the method found no evidence.

        Example:
            >>> heat = kcotton.load("runs/mine").heatmap("leaf.jpg", method="detail")
            >>> matplotlib.pyplot.imshow(heat)
        """
        from kcotton.datasets.inputs import parse_photo_inputs
        from kcotton.image.decoding import UnreadablePhotoError, read_photo
        from kcotton.utils import tensorflow_process

        if check_string(method, "method") not in METHODS:
            raise KcottonError(f"There is no method {method!r}. {suggest_choice(method, METHODS)}")
        if not self._keras_file:
            raise KcottonError("A heatmap needs the run directory or its model.keras.")
        inputs = parse_photo_inputs(photo)
        if len(inputs) != 1:
            raise KcottonError(f"`photo` must be one photo, not {len(inputs)}.")
        name, data = inputs[0]
        try:
            pixels, size = self._predictor.preprocessor.read(data), read_photo(data).size
        except UnreadablePhotoError as error:
            raise KcottonError(f"Cannot read {name}: {error.reason}.") from None
        heatmap: np.ndarray = tensorflow_process.call(
            "kcotton.xai.heatmaps",
            "explain_pixels",
            self._keras_file,
            pixels,
            method,
            None if target is None else check_string(target, "target"),
            size,
        )
        return heatmap

    def embed(self, photos: object) -> "np.ndarray":
        """Compute the feature vector that the model's backbones give each photo.

        Args:
            photos: One photo or a list of them, in any form that `predict` takes.

        Returns:
            A float32 array of shape (photos, features), in the order of `predict`.

        Raises:
            KcottonError: If a photo is unreadable, or the model is a `.tflite` file alone.

        Example:
            >>> vectors = kcotton.load("runs/mine").embed("leaves/healthy")
            >>> sklearn.cluster.KMeans(3).fit_predict(vectors)
        """
        from kcotton.datasets.inputs import parse_photo_inputs
        from kcotton.utils.backend import KERAS_LOCK, import_keras
        from kcotton.utils.random_state import preserve_random_state

        if not self._keras_file:
            raise KcottonError("`embed` needs the run directory or its model.keras.")
        inputs = parse_photo_inputs(photos)
        import_keras()
        from kcotton.inference.cached_model import compute_model_embeddings

        with KERAS_LOCK, preserve_random_state():
            return compute_model_embeddings(self._keras_file, [photo.data for photo in inputs])


def load(model: PathLike) -> Model:
    """Open a model once, to use it many times.

    Args:
        model: A run directory, a `.keras` file or a `.tflite` file. A run's TFLite file is used
            if it has one, and then predicting needs neither Keras nor TensorFlow.

    Returns:
        A `Model`, with `predict`, `heatmap`, `embed`, `classes` and `grades`.

    Example:
        >>> model = kcotton.load("runs/mine")
        >>> model.predict("leaves/healthy").to_pandas()
    """
    return Model(model)


def predict(
    model: PathLike, photos: object, combine: bool = False, masks_out: PathLike | None = None
) -> "Predictions":
    """Diagnose photos. It opens the model each time; for many calls, use `kcotton.load`.

    Args:
        model: A run directory, a `.keras` file or a `.tflite` file.
        photos: Paths, bytes, PIL images or RGB arrays, as for `Model.predict`.
        combine: The photos show one plant, so give one diagnosis for all of them.
        masks_out: A directory for each photo's mask, if the model measures severity.

    Returns:
        A list with a `Prediction` for each photo. It has `to_pandas()`.

    Example:
        >>> for prediction in kcotton.predict("runs/mine", "leaves/healthy"):
        ...     print(prediction.path, prediction.label)
    """
    return load(model).predict(photos, combine, masks_out)
