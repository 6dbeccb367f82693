"""Every private name of Keras and TensorFlow that the package uses. A test pins each one."""

import collections
import contextlib
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.applications import convnext, inception_resnet_v2
from keras.src.utils.rng_utils import get_random_seed
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from keras_kd.common.types import Tensor, Trace, Tree

# The layers that `keras.applications` defines for itself.
APPLICATION_LAYERS = (
    convnext.LayerScale,
    convnext.StochasticDepth,
    inception_resnet_v2.CustomScaleLayer,
)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """A layer's direct children. Only models have a public list of theirs."""
    if isinstance(layer, keras.Model):
        return layer.layers
    return layer._flatten_layers(include_self=False, recursive=False)


def tracked_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all that is saved with it, of which a Functional model lists only its graph."""
    return layer._flatten_layers()


def attention_projections(layer: keras.Layer) -> list[keras.Layer]:
    """The layers that make an attention layer's queries, keys, values and output."""
    return [getattr(layer, f"_{name}_dense") for name in ("query", "key", "value", "output")]


def lambda_arguments(layer: keras.layers.Lambda) -> tuple:
    return layer.function, layer._output_shape, layer.mask, layer.arguments


def run_graph(
    model: keras.Function,
    inputs: Tree,
    operation_fn: Callable = lambda operation: operation,
    call_fn: Callable | None = None,
) -> Tree:
    """Runs a Functional model's nodes as Keras does, but frees each tensor after its last use."""
    by_depth = model._nodes_by_depth
    nodes = [
        x for depth in sorted(by_depth, reverse=True) for x in by_depth[depth] if not x.is_input
    ]
    uses = collections.Counter(
        map(id, [*model.outputs, *(x for n in nodes for x in n.input_tensors)])
    )
    known = dict(zip(map(id, model.inputs), keras.tree.flatten(inputs), strict=True))
    for node in nodes:
        args, kwargs = node.arguments.fill_in(known)
        outputs = (call_fn or operator.call)(operation_fn(node.operation), *args, **kwargs)
        flat = keras.tree.flatten(outputs)
        known.update(zip(map(id, node.outputs), itertools.cycle(flat)))
        for key in map(id, node.input_tensors):
            uses[key] -= 1
            if not uses[key]:
                del known[key]
    return keras.tree.pack_sequence_as(model._outputs_struct, [known[id(x)] for x in model.outputs])


@contextlib.contextmanager
def freeing_tensors(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Makes the models among `layers` use `run_graph`. Eagerly, Keras keeps every activation."""
    inner = (getattr(x, "_functional", x) if isinstance(x, keras.Sequential) else x for x in layers)
    models = [model for model in inner if isinstance(model, keras.Function)]
    for model in models:
        vars(model)["_run_through_graph"] = functools.partial(run_graph, model)
    try:
        yield
    finally:
        for model in models:
            vars(model).pop("_run_through_graph", None)


def mask_of(tensor: Tensor) -> Tensor | None:
    """The padding mask that Keras attached to a tensor. Publicly it only reaches layers."""
    return getattr(tensor, "_keras_mask", None)


def attach_mask(tensor: Tensor, mask: Tensor | None) -> None:
    tensor._keras_mask = mask


def logits_of(tensor: Tensor) -> Tensor | None:
    """The input of the softmax or sigmoid that made `tensor`, which Keras's losses also use."""
    return getattr(tensor, "_keras_logits", None)


def attach_logits(tensor: Tensor, logits: Tensor) -> None:
    tensor._keras_logits = logits


def result_inside(result: Tensor) -> Tensor:
    """For the result of a call in a graph, the same tensor in the graph of the called function."""
    function = context.context().get_function_def(result.op.get_attr("f").name)
    with result.graph.as_default():
        return function_def_to_graph(function).outputs[result.value_index]


def added_losses(layer: keras.Layer) -> list[Tensor]:
    """The very list to which the layer's `add_loss` appends."""
    return layer._losses


def variant(original: Any, **changes: Any) -> Any:
    """A shallow copy with other attributes. `copy.copy` would save a Keras object and load it."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


def default_strategy() -> tf.distribute.Strategy:
    """That of one device, which `get_strategy` gives only outside every scope."""
    return distribute_lib._get_default_strategy()


def device_scope() -> str | None:
    """That of the `tf.device` block that this thread is in, if any."""
    return context.context().device_name or None


@contextlib.contextmanager
def without_merge_calls(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Lets an optimizer update mirrored weights from outside the replicas."""
    vars(strategy.extended)["_use_merge_call"] = lambda: False
    try:
        yield
    finally:
        del vars(strategy.extended)["_use_merge_call"]


def global_seed() -> int | None:
    """What `keras.utils.set_random_seed` was given in this thread."""
    return get_random_seed()


@contextlib.contextmanager
def judging(
    callback: keras.callbacks.Callback, judge: Callable[[Callable, Any, Any], bool]
) -> Iterator[None]:
    """Sends a callback's test of whether a log has improved through `judge(test, new, old)`."""
    callback._is_improvement = functools.partial(judge, callback._is_improvement)
    try:
        yield
    finally:
        del callback._is_improvement


def stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The data set, and all that it is made from."""
    yield dataset
    for source in dataset._inputs():
        yield from stages(source)


def shuffle_seeds(stage: tf.data.Dataset) -> tuple[int, int] | None:
    """Those of a `shuffle`. Two zeros stand for none."""
    shuffles = hasattr(stage, "_reshuffle_each_iteration")
    return (int(stage._seed), int(stage._seed2)) if shuffles else None


def mapped_graphs(stage: tf.data.Dataset) -> list[tf.Graph]:
    """Those of the functions that a `map`, an `interleave` or the like applies."""
    return [wrapper.function.graph for wrapper in stage._functions()]


def flat_call(traced: Trace) -> Callable[[Sequence[Tensor]], Tree]:
    """Calls a trace of dense tensors without checking them against its signature."""
    call, captures = traced.inference_fn.call_flat, traced.captured_inputs
    structure = traced.structured_outputs
    if isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values())):
        keys = sorted(structure)
        return lambda tensors: dict(zip(keys, call(*tensors, *captures), strict=True))
    return lambda tensors: tf.nest.pack_sequence_as(structure, call(*tensors, *captures) or ())


class EpochData:
    """The data of a `fit` or `evaluate`, as Keras is about to iterate over it."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    @property
    def from_arrays(self) -> bool:
        return type(self._iterator.data_adapter).__name__ == "ArrayDataAdapter"

    @property
    def dataset(self) -> Any:
        """A `tf.data.Dataset`, or under a strategy a distributed one."""
        return self._iterator._distributed_dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._iterator._distributed_dataset = dataset

    def rebuild(self, change: Callable[[Any], Any]) -> None:
        """Makes `dataset` again from the user's data. `change` takes the place of distributing."""
        self.dataset = None  # It holds a copy of any arrays.
        self.dataset = change(self._iterator.data_adapter.get_tf_dataset())

    def seed_shuffles(self, next_seed: Callable[[], int]) -> bool:
        """Makes each pass over arrays or a `PyDataset` get its seed from `next_seed`.

        Returns:
            Whether that takes a `rebuild`.
        """
        iterator: Any = weakref.proxy(self._iterator)  # A cycle would keep the data after `fit`.
        adapter, seed = iterator.data_adapter, np.zeros(2, "int64")

        def begin_epoch() -> None:
            iterator.data_adapter._epoch = next_seed()
            type(iterator.data_adapter).on_epoch_begin(iterator.data_adapter)

        def begin_pass() -> Any:
            seed[0] = next_seed()
            return iterator._distributed_dataset

        def shuffle(rows: Tensor) -> Tensor:
            current = tf.ensure_shape(tf.numpy_function(seed.copy, [], tf.int64), (2,))
            return tf.random.experimental.stateless_shuffle(rows, current)

        if hasattr(adapter, "py_dataset"):
            adapter.on_epoch_begin = begin_epoch
        elif self.from_arrays and adapter._shuffle:
            iterator._get_iterator, adapter._tf_shuffle = begin_pass, shuffle
            return True
        return False


class before_callbacks:
    """Decorates the method of a model that gets the `EpochData` before `on_train_begin`.

    It takes the place of Keras's symbolic build, which averages the replicas' batches, and so
    fails on uneven batches and on several workers.
    """

    def __init__(self, method: Callable[[Any, EpochData], None]) -> None:
        self._method = method

    def __set_name__(self, owner: Any, name: str) -> None:
        seen: weakref.WeakSet = weakref.WeakSet()

        def hook(model: keras.Model, iterator: Any = None, data_batch: Tree = None) -> None:
            if iterator is not None and iterator not in seen:  # Validation keeps its iterator.
                seen.add(iterator)
                self._method(model, EpochData(iterator))

        owner._maybe_symbolic_build = hook


class LabelMatch(NamedTuple):
    """One compiled loss, with the labels, output and weights that Keras gives it."""

    name: str
    loss: keras.Loss
    weight: float
    y_true: Tensor
    y_pred: Tensor
    sample_weight: Tensor | None


class Compiled:
    """The loss and the metrics that a model was compiled with."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    @property
    def has_loss(self) -> bool:
        return self._model._compile_loss is not None

    @property
    def needs_labels(self) -> bool:
        return self.has_loss or self._model._compile_metrics is not None

    @property
    def metrics(self) -> list[keras.Metric]:
        """The compiled metrics and the layers' own, without Keras's trackers of the loss."""
        model = self._model
        trackers = [model._loss_tracker, *getattr(model._compile_loss, "metrics", ())]
        return [metric for metric in keras.Model.metrics.fget(model) if metric not in trackers]

    def forget(self) -> None:
        """Drops the loss and the metrics, which `compile(loss=None)` would keep."""
        self._model._compile_loss = self._model._compile_metrics = self._model.loss = None

    @contextlib.contextmanager
    def lent_to(self, student: keras.Model) -> Iterator[None]:
        """Makes Keras's `compute_loss` give the student this loss, if any, and no regularisers."""
        lent = {"_losses_override": [tf.zeros(())]}
        if self.has_loss:
            compiled = self._model._compile_loss
            lent["_compile_loss"] = variant(compiled, _metrics=[None] * len(compiled._flat_losses))
        own = {name: getattr(student, name) for name in lent}
        vars(student).update(lent)
        try:
            yield
        finally:
            vars(student).update(own)

    def match_labels(self, y: Tree, y_pred: Tree, sample_weight: Tree) -> list[LabelMatch]:
        """Pairs losses, labels and outputs by Keras's own rules, without reducing anything.

        `compute_loss` returns one sum of batch means, from which neither an exact mean over
        uneven replicas nor the kind of each output can be recovered.
        """
        compiled = self._model._compile_loss
        if compiled is None:
            return []
        if not compiled.built:
            compiled(y, y_pred)
        matches = []

        def spy_on(entry: Any) -> Any:
            weight = 1.0 if entry.loss_weights is None else entry.loss_weights

            def spy(*arguments: Tensor) -> float:
                matches.append(LabelMatch(entry.name, entry.loss, weight, *arguments))
                return 0.0

            return entry._replace(loss=spy)

        spies = [spy_on(entry) for entry in compiled._flat_losses]
        spying = variant(compiled, _flat_losses=spies, _metrics=[None] * len(spies))
        spying(y, y_pred, sample_weight)
        return matches

    def build_metrics(self, y: Tree, y_pred: Tree) -> None:
        """Creates the metrics' variables, which a replica's thread must not do."""
        metrics = self._model._compile_metrics
        if metrics is not None and not metrics.built:
            metrics.build(y, y_pred)

    def update_metrics(self, y: Tree, y_pred: Tree, sample_weight: Tree) -> None:
        """`compute_metrics`, without reading the results back."""
        if self._model._compile_metrics is not None:
            self._model._compile_metrics.update_state(y, y_pred, sample_weight)
