"""Call a traced function without TensorFlow's matching of arguments."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from keras import tree

from keras_kd.common.types import Tensor, Tree


class DirectFunction:
    """A `tf.function` of one argument that remembers which trace each set of shapes needs.

    TensorFlow works that out on every call, which for a nested argument takes as long as a small
    student's whole step.
    """

    def __init__(self, function: Callable[[Tree], Tree], xla: bool) -> None:
        self._function, self._xla = function, xla
        self._by_structure: dict[tuple, tf.types.experimental.PolymorphicFunction] = {}
        self._by_shapes: dict[tuple, Callable[[Sequence[Tensor]], Tree]] = {}

    def __call__(self, argument: Tree) -> Tree:
        paths, leaves = zip(*tree.flatten_with_path(argument), strict=True)
        shapes = [(x.dtype, x.shape) if isinstance(x, tf.Tensor) else type(x) for x in leaves]
        if shortcut := self._by_shapes.get((paths, *shapes)):
            return shortcut([x for x in leaves if x is not None])

        # With the ranks, or TensorFlow would merge labels (B,) and (B, 1) into an unknown rank.
        form = paths, *(x.shape.rank for x in leaves if x is not None)
        if form not in self._by_structure:
            self._by_structure[form] = self._of_leaves(tree.map_structure(lambda _: 0, argument))
        # Traced by hand, or TensorFlow would count all Distillers' traces as one function's.
        traced = self._by_structure[form].get_concrete_function(*leaves)
        result = traced(*leaves)
        tensors = [x for x in leaves if x is not None] + tf.nest.flatten(result)
        if all(isinstance(x, tf.Tensor) for x in tensors):
            self._by_shapes[(paths, *shapes)] = _shortcut(traced)
        return result

    def _of_leaves(self, structure: Tree) -> tf.types.experimental.PolymorphicFunction:
        return tf.function(
            lambda *leaves: self._function(tree.pack_sequence_as(structure, leaves)),
            autograph=False,
            reduce_retracing=True,
            jit_compile=self._xla,
        )


def _shortcut(traced: tf.types.experimental.ConcreteFunction) -> Callable[[Sequence[Tensor]], Tree]:
    call, captures, structure = (
        traced.inference_fn.call_flat,
        traced.captured_inputs,
        traced.structured_outputs,
    )
    if isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values())):
        keys = sorted(structure)
        return lambda tensors: dict(zip(keys, call(*tensors, *captures), strict=True))
    return lambda tensors: tf.nest.pack_sequence_as(structure, call(*tensors, *captures) or ())
