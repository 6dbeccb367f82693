"""Trace a model on one row, and note which operations each call of a layer makes."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.specs import spec_of
from keras_kd.common.types import Tensor, Trace, Tree


@dataclasses.dataclass(eq=False)
class LayerCall:
    """One call of a layer, which made the graph's operations from `start` to `end`."""

    layer: keras.Layer
    parent: LayerCall | None
    inputs: list[Tensor]
    options: dict[str, Any]
    start: int
    end: int = 0
    outputs: list[Tensor] = dataclasses.field(default_factory=list)


def trace_calls(
    model: keras.Model, row: Tree, leaves: Collection[keras.Layer]
) -> tuple[Trace, list[LayerCall]]:
    """The trace, and its calls in the order in which they start, the model's own first.

    Calls inside `leaves`, loops and conditions are left out.
    """
    calls: list[LayerCall] = []
    stack: list[LayerCall] = []
    graphs: list[tf.Graph] = []
    real_shapes: dict[keras.Layer, list[tf.TensorShape]] = {}

    def record(layer: keras.Layer, run: Callable, *args: Any, **kwargs: Any) -> Tree:
        graph = tf.compat.v1.get_default_graph()
        elsewhere = tf.executing_eagerly() or graph is not graphs[-1]
        if elsewhere or (stack and stack[-1].layer in leaves):
            return run(*args, **kwargs)
        parent = stack[-1] if stack else None
        calls.append(
            call := LayerCall(layer, parent, _tensors((args, kwargs)), kwargs, graph.version)
        )
        stack.append(call)
        result = run(*args, **kwargs)
        stack.pop()
        call.end, call.outputs = graph.version, _tensors(result)
        if not all(x.shape.is_fully_defined() for x in call.outputs):  # As after a tokenizer.
            real_shapes.update({} if real_shapes else _output_shapes(model, row))
            for output, shape in zip(call.outputs, real_shapes.get(layer, []), strict=False):
                if output.shape.is_compatible_with(shape):
                    output.set_shape(shape)
        return result

    def run_model(x: Tree) -> Tree:
        calls.clear()
        graphs.append(tf.compat.v1.get_default_graph())
        return model(x, training=False)

    with intercept([model, *all_layers(model)], record):
        return tf.function(run_model, autograph=False).get_concrete_function(spec_of(row)), calls


def _output_shapes(model: keras.Model, row: Tree) -> dict[keras.Layer, list[tf.TensorShape]]:
    shapes: dict[keras.Layer, list[tf.TensorShape]] = {}

    def note(layer: keras.Layer, run: Callable, *args: Any, **kwargs: Any) -> Tree:
        result = run(*args, **kwargs)
        shapes.setdefault(layer, [x.shape for x in _tensors(result)])
        return result

    with tf.init_scope(), keras.StatelessScope(), intercept(all_layers(model), note):
        model(row, training=False)
    return shapes


def _tensors(values: Tree) -> list[Tensor]:
    return [x for x in tree.flatten(values) if isinstance(x, tf.Tensor)]
