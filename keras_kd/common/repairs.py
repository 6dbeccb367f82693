"""Repairs of faults in Keras and TensorFlow. For each, a test fails once the fault is mended.

Those that only show under a strategy are in `distribute/`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.extras import import_extra
from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.private_api import EpochData, mask_of
from keras_kd.common.types import Tensor, Tree


@contextlib.contextmanager
def follow_masks(model: keras.Model) -> Iterator[Callable[[Tensor], Tensor | None]]:
    """Yields a function that gives the mask of any tensor made inside the block.

    In Keras 3.16 a recurrent layer computes its output's mask, but does not attach it. The masks
    are kept on the side, because attaching them would make later layers behave differently in
    training than in the exported student.
    """
    dropped: dict[int, tuple[Tensor, Tensor]] = {}  # Holds the tensor, so its id stays taken.

    def find(tensor: Tensor) -> Tensor | None:
        return dropped[id(tensor)][1] if id(tensor) in dropped else mask_of(tensor)

    def follow(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        outputs = call(*args, **kwargs)
        if not args:
            return outputs
        masks = kwargs.get("mask")
        if masks is None:
            masks = tree.map_structure(find, args[0])
        if any(mask is not None for mask in tree.flatten(masks)):
            output_masks = tree.flatten(layer.compute_mask(args[0], masks))
            for output, mask in zip(tree.flatten(outputs), output_masks, strict=False):
                if mask is not None and find(output) is None:
                    dropped[id(output)] = output, mask
        return outputs

    layers = all_layers(model)
    recurrent = [x for x in layers if isinstance(x, keras.layers.RNN) and not x.supports_masking]
    carriers = [x for x in layers if x.supports_masking and not isinstance(x, keras.Model)]
    with intercept(recurrent + carriers if recurrent else [], follow):
        yield find


def empty_labels(sample_weight: Tree) -> Tree:
    """Labels of no width. Keras drops the sample weights of arrays that come with none."""
    return tree.map_structure(lambda w: np.zeros((len(w), 0), "float32"), sample_weight)


def slice_arrays_untuned(data: EpochData) -> None:
    """Slicing arrays needs no tuning, and `tf.data`'s autotuner stalls the end of short epochs."""
    if data.from_arrays and isinstance(data.dataset, tf.data.Dataset):
        options = tf.data.Options()
        options.autotune.enabled = False
        data.dataset = data.dataset.with_options(options)


def embed_onnx_constants(model: keras.Model, path: str) -> None:
    """tf2onnx turns the tensors that a layer such as `Normalization` holds into inputs."""
    import onnx

    file = onnx.load(path)
    if not (declared := tree.flatten(getattr(model, "inputs", None) or [])):
        return
    if spare := file.graph.input[len(declared) :]:
        inputs = declared[0] if isinstance(model, keras.Sequential) else model.input
        specs = tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
        captures = tf.function(model, autograph=False).get_concrete_function(specs).captured_inputs
        values = [x.numpy() for x in captures if x.dtype != tf.resource]
        for entry, value in zip(spare, values, strict=True):
            file.graph.initializer.append(onnx.numpy_helper.from_array(value, entry.name))
        del file.graph.input[len(declared) :]
        onnx.save(file, path)


def teach_tf2onnx_erfc() -> None:
    """GELU is made of `Erfc`, which tf2onnx copies into a file that no runtime can load."""

    @import_extra("tf2onnx.handler", "onnx").tf_op("Erfc")
    class Erfc:
        @classmethod
        def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
            dtype = import_extra("tf2onnx.utils", "onnx").map_onnx_to_numpy_type(
                graph.get_dtype(node.input[0])
            )
            one = graph.make_const(f"{node.name}/one", np.ones((), dtype))
            erf = graph.make_node("Erf", node.input[:1])
            node.type = "Sub"
            graph.replace_inputs(node, [one.output[0], erf.output[0]])
