"""Changes to a layer's config."""

from typing import Any

import keras


def unfrozen(config: Any) -> Any:
    """A teacher is often frozen, but its student has to learn."""
    if not isinstance(config, dict):
        return config
    return {key: True if key == "trainable" else unfrozen(value) for key, value in config.items()}


def resized(layer: keras.Layer, changes: dict[str, Any]) -> dict[str, Any]:
    """A layer as a wrapper's config holds it, with other sizes and not yet built."""
    serialized = keras.saving.serialize_keras_object(layer)
    return serialized | {"config": serialized["config"] | changes, "build_config": None}
