"""A run whose fusion is a layer class that the user's script defines."""

import json

import pytest
from helpers import TINY, run_python

SCRIPT = """
import json, sys, keras, kcotton

@keras.saving.register_keras_serializable()
class TanhFusion(keras.layers.Layer):
    def call(self, vectors):
        return keras.ops.tanh(keras.ops.concatenate(vectors, axis=-1))

kcotton.register_fusion("tanh", lambda vectors: TanhFusion()(vectors))
data, output_directory, settings = sys.argv[1:]
kcotton.run("concat", data, output_directory, settings=json.loads(settings))
head = keras.saving.load_model(f"{output_directory}/model.keras").get_layer("head")
print(json.dumps([type(layer).__name__ for layer in head.layers]))
"""


@pytest.mark.slow
def test_registered_fusion_is_explained_and_exported_in_tensorflow_child(sample, tmp_path):
    pytest.importorskip("jax")
    settings = TINY | {
        "model.fusion": "tanh",
        "split.folds": 0,
        "explain.methods": ["gradcam"],
        "export.formats": ["tflite"],
    }
    class_names = run_python(
        SCRIPT, sample, tmp_path / "run", json.dumps(settings), KERAS_BACKEND="jax"
    )
    assert "TanhFusion" in class_names
    assert len(list(tmp_path.rglob("model.tflite"))) == 1
