"""What of a GPU can be imitated on the CPU, and a count of what would keep one waiting."""

import collections
import contextlib
import functools
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.tensorflow import rnn
from keras.src.trainers import trainer
from tensorflow.python.framework import func_graph, op_callbacks

from keras_kd.teachers.cache.fingerprint import GraphFingerprint
from keras_kd.training import loop

DEVICE = "CPU:1"


@contextlib.contextmanager
def imitated():
    """XLA by default, TF32's rounding, cuDNN's branch, and a device that is not the host."""

    def auto(model):
        return not tf.distribute.has_strategy() and trainer.model_supports_jit(model)

    with contextlib.ExitStack() as stack:
        patch = lambda *arguments: stack.enter_context(mock.patch.object(*arguments))  # noqa: E731
        patch(keras.Model, "_resolve_auto_jit_compile", auto)
        patch(tf, "matmul", _in_tf32(tf.matmul))
        patch(tf.nn, "convolution", _in_tf32(tf.nn.convolution))
        patch(rnn, "_is_gpu_available", lambda: True)
        for name in "_cudnn_lstm", "_cudnn_gru":
            patch(rnn, name, _traced_only(getattr(rnn, name), mask_at=6 if "lstm" in name else 5))
        stack.enter_context(tf.device(DEVICE))
        yield


def _in_tf32(product):
    """A single row goes through another kernel, which does not round."""

    def rounded(x, rows):
        bits = tf.bitcast(tf.stop_gradient(x), tf.int32)
        near = tf.bitcast(tf.bitwise.bitwise_and(bits + 0x1000, -0x2000), tf.float32)
        error = tf.where(tf.math.is_finite(x) & (rows > 1), near - x, 0.0)
        return x + tf.stop_gradient(error)

    @functools.wraps(product)
    def imitation(a, b, *args, **kwargs):
        if all(isinstance(x, tf.Tensor) and x.dtype == tf.float32 for x in (a, b)):
            a, b = (rounded(x, tf.shape(a)[0]) for x in (a, b))
        return product(a, b, *args, **kwargs)

    return imitation


def _traced_only(cudnn, mask_at):
    """Checks the mask, and puts the operation into the graph. Keras's own loop then computes."""

    def imitation(*arguments):
        if arguments[mask_at] is not None:
            rnn._assert_valid_mask(arguments[mask_at])
        if not tf.executing_eagerly():
            traced = tf.function(lambda: cudnn(*arguments), autograph=False).get_concrete_function()
            traced.add_to_graph(tf.compat.v1.get_default_graph())
        raise NotImplementedError

    return imitation


class Waits(keras.callbacks.Callback):
    """Counts traces, compilations and copies to the host in the steps of the last epoch.

    A compilation is a function's first call on these shapes. A copy is an operation on the host
    with an input from elsewhere, or a tensor of a device that is turned into an array. The
    cache's check that the teacher is unchanged, which reads its weights, is counted apart.
    """

    def __init__(self):
        super().__init__()
        self.counts, self.calls = collections.Counter(), collections.Counter()
        self._seen, self._counting, self._last = set(), False, False

    def on_epoch_begin(self, epoch, logs=None):
        self._last = epoch == self.params["epochs"] - 1

    @contextlib.contextmanager
    def watching(self):
        step, trace = loop.Loop.__call__, func_graph.func_graph_from_py_func
        array = type(tf.constant(0)).numpy

        def counted_step(*arguments):
            self._counting = self._last
            try:
                return step(*arguments)
            finally:
                self._counting = False

        def counted_check(*args, check=GraphFingerprint.__call__, **kwargs):
            self._count("checks of the teacher", True)
            with mock.patch.object(self, "_counting", False):
                return check(*args, **kwargs)

        def counted_trace(*args, **kwargs):
            self._count("traces", True)
            return trace(*args, **kwargs)

        def counted_array(tensor):
            self._count("copies", not _on_host(tensor))
            return array(tensor)

        def in_both_threads(change):
            change(self._on_operation)
            loop._background.thread.submit(change, self._on_operation).result()

        in_both_threads(op_callbacks.add_op_callback)
        try:
            with (
                mock.patch.object(loop.Loop, "__call__", counted_step),
                mock.patch.object(GraphFingerprint, "__call__", counted_check),
                mock.patch.object(func_graph, "func_graph_from_py_func", counted_trace),
                mock.patch.object(type(tf.constant(0)), "numpy", counted_array),
            ):
                yield self
        finally:
            in_both_threads(op_callbacks.remove_op_callback)

    def _on_operation(self, kind, inputs, attributes, outputs, op_name=None, graph=None):
        if graph is not None:
            return
        kind = tf.compat.as_str(kind)
        values = [x for x in inputs if isinstance(x, tf.Tensor) and x.dtype != tf.resource]
        if kind.startswith("__inference"):
            call = kind, *(tuple(x.shape) for x in values)
            self._count("compilations", call not in self._seen)
            self._seen.add(call)
            self.calls[kind] += self._counting
        elif outputs and all(map(_on_host, outputs)):
            self._count("copies", not all(map(_on_host, values)))

    def _count(self, key, happened):
        if self._counting and happened:
            self.counts[key] += 1


def _on_host(tensor):
    return tensor.device.endswith("CPU:0")
