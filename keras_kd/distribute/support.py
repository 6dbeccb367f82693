"""Which strategies the Distiller runs under, and on what terms."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_kd.common.types import Strategy

_SUPPORTED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


def check(strategy: Strategy, parts: Mapping[str, Any]) -> None:
    """Refuses a strategy that cannot work, and named parts that were made outside its scope."""
    with strategy.scope():
        chosen = tf.distribute.has_strategy()
    if chosen and not isinstance(strategy, _SUPPORTED):
        raise ValueError(
            "The Distiller runs under MirroredStrategy, MultiWorkerMirroredStrategy or "
            f"OneDeviceStrategy; use one of those. Received: {type(strategy).__name__}"
        )
    for name, part in parts.items():
        variables = getattr(part, "variables", ())
        if not all(strategy.extended.variable_created_in_scope(v.value) for v in variables):
            raise ValueError(
                f"The {name} and the Distiller were not made under the same strategy. Create or "
                "load both models, the optimizer, the metrics and the Distiller inside one "
                "`with strategy.scope():`."
            )
