"""The software that a stage ran on, so that a result can be reproduced."""

import functools
import platform
from importlib import metadata

from kcotton.utils.version import __version__

_LIBRARIES = (
    "ai-edge-litert",
    "jax",
    "keras",
    "keras-hub",
    "numpy",
    "opencv-python-headless",
    "pillow",
    "scikit-learn",
    "scipy",
    "tensorflow",
    "tf-keras-vis",
    "torch",
)


@functools.cache
def get_software_versions() -> dict[str, str]:
    """Return the versions of kcotton, Python and the libraries that can change a result."""
    versions = {"kcotton": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions
