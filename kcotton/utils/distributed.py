"""Multi-device and multi-process training, through `keras.distribution` on JAX."""

from typing import Any

from kcotton.utils import backend
from kcotton.utils.arguments import format_argument
from kcotton.utils.environment import Cluster
from kcotton.utils.errors import KcottonError
from kcotton.utils.native_logs import suppress_native_logs

# The other ranks wait at shutdown while rank 0 explains and exports.
_SHUTDOWN_TIMEOUT_SECONDS = 10**6


def connect_cluster(cluster: Cluster) -> None:
    """Connect to the other processes. Call this before JAX initializes its backend."""
    if cluster.size == 1:
        return
    if backend.get_backend() != "jax":
        raise KcottonError(
            "KERAS_DISTRIBUTION_JOB_ADDRESSES is set, and several processes need "
            f"{format_argument('backend', 'jax')}."
        )
    backend.import_keras()
    import jax

    if jax.distributed.is_initialized():
        return
    with suppress_native_logs():
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.size,
            cluster.rank,
            shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        jax.config.update("jax_default_device", jax.local_devices()[0])
        synchronize_processes()


def synchronize_processes() -> None:
    from jax.experimental import multihost_utils

    multihost_utils.sync_global_devices("kcotton")


def create_data_parallel() -> Any:
    """Return the distribution over every device, or None when there is only one."""
    import keras

    if backend.get_backend() != "jax" or len(keras.distribution.list_devices()) == 1:
        return None
    return keras.distribution.DataParallel(auto_shard_dataset=False)
