import keras
import numpy as np

from kcotton.tasks.single_label import SINGLE_LABEL


def test_tensor_and_array_methods_match_keras_cross_entropy():
    logits = np.random.default_rng(0).normal(size=(20, 3)).astype("float32")
    labels = np.arange(20) % 3
    expected = keras.ops.convert_to_numpy(
        keras.losses.categorical_crossentropy(
            np.eye(3, dtype="float32")[labels], logits, from_logits=True, label_smoothing=0.2
        )
    )
    targets = SINGLE_LABEL.encode_targets(labels, 3, smoothing=0.2)
    tensors = keras.ops.convert_to_tensor(targets), keras.ops.convert_to_tensor(logits)
    loss = keras.ops.convert_to_numpy(SINGLE_LABEL.compute_loss(*tensors))
    np.testing.assert_allclose(loss, expected, 1e-5)
    np.testing.assert_allclose(
        -SINGLE_LABEL.compute_log_likelihood(targets, logits), expected, 1e-5
    )

    correct = SINGLE_LABEL.is_correct(SINGLE_LABEL.compute_probabilities(logits), labels)
    np.testing.assert_array_equal(correct, logits.argmax(axis=1) == labels)
    accuracy = keras.ops.convert_to_numpy(SINGLE_LABEL.compute_accuracy(*tensors))
    np.testing.assert_array_equal(accuracy, correct)
