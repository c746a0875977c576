"""A script that makes Python calls in a new process, and prints the process state they changed."""

import gc
import importlib
import json
import logging
import os
import random
import sys
import warnings

import numpy as np


def get_process_state():
    keras, tensorflow_context = sys.modules["keras"], sys.modules["tensorflow.python.eager.context"]
    loggers = ["", "absl", "jax", "kagglehub", "tensorflow"]
    return {
        "environment": dict(os.environ),
        "gc": [gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()],
        "log levels": {name: logging.getLogger(name).level for name in loggers},
        "root handlers": list(map(repr, logging.root.handlers)),
        "warning filters": list(map(repr, warnings.filters)),
        "python seed": hash(random.getstate()[1]),
        "numpy seed": hash(repr(np.random.get_state())),
        "keras seed": keras.src.backend.common.global_state.get_global_attribute(
            "global_random_seed"
        ),
        "tensorflow seed": tensorflow_context.global_seed(),
        "dtype policy": keras.config.dtype_policy().name,
    }


def main(data, output_directory, photo, settings):
    changes = {}

    def record_mallopt(event, arguments):
        if event == "ctypes.dlsym" and arguments[1] == "mallopt":
            changes["mallopt"] = True

    sys.addaudithook(record_mallopt)
    os.dup2 = lambda *_, **__: changes.update(dup2=True)
    # These libraries change the process when they are imported, whoever imports them.
    for name in ("keras", "keras_hub", "cv2", "matplotlib.figure", "pandas", "sklearn.cluster"):
        importlib.import_module(name)
    sys.modules["keras"].utils.set_random_seed(7)
    before = get_process_state()

    import kcotton

    logging.getLogger("kcotton").setLevel(logging.ERROR)
    calls = {
        "run": lambda: kcotton.run(
            "concat", data, output_directory, settings=json.loads(settings), until="evaluate"
        ),
        "predict": lambda: kcotton.predict(output_directory, photo),
        "explain": lambda: kcotton.explain(output_directory, photo, "gradcam"),
        "export": lambda: kcotton.export(output_directory, "tflite"),
        "predict with TFLite": lambda: kcotton.predict(output_directory, photo),
    }
    for name, call in calls.items():
        call()
        after = get_process_state()
        changes |= {
            f"{name}: {key}": [before[key], after[key]]
            for key in after
            if after[key] != before[key]
        }
        before = after
    print(json.dumps(changes))


if __name__ == "__main__":
    main(*sys.argv[1:])
