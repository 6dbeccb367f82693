"""All that differs under a `tf.distribute` strategy."""

from keras_kd.distribute.batches import (
    counted_rows,
    is_distributed,
    kept_on_host,
    local_spec,
    split,
)
from keras_kd.distribute.functions import Mode, on_replicas, predict_function, step_function
from keras_kd.distribute.replicas import (
    as_only_replica,
    average_statistics,
    on_global_batch,
    own_added_losses,
    total,
)
from keras_kd.distribute.sharding import OrderCheck
from keras_kd.distribute.support import check
from keras_kd.distribute.updates import apply, restored
from keras_kd.distribute.workers import (
    destination,
    exchange,
    from_chief,
    has_workers,
    is_chief,
    wait_for_workers,
    worker_callbacks,
)

__all__ = [
    "Mode",
    "OrderCheck",
    "apply",
    "as_only_replica",
    "average_statistics",
    "check",
    "counted_rows",
    "destination",
    "exchange",
    "from_chief",
    "has_workers",
    "is_chief",
    "is_distributed",
    "kept_on_host",
    "local_spec",
    "on_global_batch",
    "on_replicas",
    "own_added_losses",
    "predict_function",
    "restored",
    "split",
    "step_function",
    "total",
    "wait_for_workers",
    "worker_callbacks",
]
