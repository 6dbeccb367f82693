"""TensorFlow, serving a SavedModel's default signature."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_kd.common.private_api import flat_call
from keras_kd.common.scopes import outside_any_strategy
from keras_kd.common.specs import spec_of
from keras_kd.common.types import Tensor, Tree
from keras_kd.runtimes.base import Arrays, BareCall, FileInput, Runtime


class SavedModel(Runtime):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._loaded = outside_any_strategy(tf.saved_model.load, str(path))
        signatures = dict(self._loaded.signatures)
        if len(signatures) != 1 and "serving_default" not in signatures:
            raise ValueError(
                f"'{path}' must have one signature, or one called 'serving_default'. "
                f"Received: {list(signatures)}"
            )
        self._signature = signatures.get("serving_default") or signatures.popitem()[1]
        self.inputs = {
            name: FileInput(
                None if spec.shape.rank is None else tuple(spec.shape),
                np.dtype(spec.dtype.as_numpy_dtype),
            )
            for name, spec in self._signature.structured_input_signature[1].items()
        }

    @classmethod
    def parts(cls, path: Path) -> list[Path]:
        inner = [x for folder in ("assets", "variables") for x in sorted(path.glob(f"{folder}/*"))]
        return [path / "saved_model.pb", *inner]

    def run(self, feed: Arrays) -> Arrays:
        outputs = self._signature(**self._tensors(feed))
        return {name: output.numpy() for name, output in outputs.items()}

    def bare_call(self, feed: Arrays) -> BareCall:
        return traced_call(lambda tensors: self._signature(**tensors), self._tensors(feed))

    def _tensors(self, feed: Arrays) -> dict[str, Tensor]:
        return {name: tf.constant(value) for name, value in feed.items()}


def traced_call(function: Callable[[Tree], Tree], x: Tree) -> BareCall:
    """TensorFlow's pass. Calling any graph takes longer than a small model's own work."""
    leaves = [leaf for leaf in tf.nest.flatten(x, expand_composites=True) if leaf is not None]

    def bare(function: Callable[[Tree], Tree]) -> Callable[[], object]:
        def outputs(x: Tree) -> list[Tensor]:
            return tf.nest.flatten(function(x), expand_composites=True)

        # Traced by hand, or TensorFlow would warn of retracing from the third model on.
        traced = tf.function(outputs, autograph=False).get_concrete_function(spec_of(x))
        call = flat_call(traced)
        return lambda: np.asarray(call(leaves)[-1])  # Waits for the device.

    return BareCall(bare(function), overhead=bare(lambda _: tf.zeros(())))
