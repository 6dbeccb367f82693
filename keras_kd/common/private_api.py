"""Every private name of Keras and TensorFlow that the package uses. A test pins each one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_kd.common.types import Tensor, Tree


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """A layer's direct children. Only models have a public list of theirs."""
    if isinstance(layer, keras.Model):
        return layer.layers
    return layer._flatten_layers(include_self=False, recursive=False)


def tracked_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and all that is saved with it, of which a Functional model lists only its graph."""
    return layer._flatten_layers()


def mask_of(tensor: Tensor) -> Tensor | None:
    """The padding mask that Keras attached to a tensor. Publicly it only reaches layers."""
    return getattr(tensor, "_keras_mask", None)


def attach_mask(tensor: Tensor, mask: Tensor | None) -> None:
    tensor._keras_mask = mask


def logits_of(tensor: Tensor) -> Tensor | None:
    """The input of the softmax or sigmoid that made `tensor`, which Keras's losses also use."""
    return getattr(tensor, "_keras_logits", None)


def added_losses(layer: keras.Layer) -> list[Tensor]:
    """The very list to which the layer's `add_loss` appends."""
    return layer._losses


def variant(loss: keras.Loss, **changes: Any) -> keras.Loss:
    """A shallow copy with other attributes. `copy.copy` would save the loss and load it again."""
    twin = object.__new__(type(loss))
    vars(twin).update(vars(loss), **changes)
    return twin


def flat_call(traced: tf.types.experimental.ConcreteFunction) -> Callable[[Sequence[Tensor]], Tree]:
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


class before_callbacks:
    """Decorates the method of a model that gets the `EpochData` before `on_train_begin`.

    It takes the place of Keras's symbolic build, which averages the replicas' batches, and so
    fails on uneven batches and on several workers.
    """

    def __init__(self, method: Callable[[Any, EpochData], None]) -> None:
        self._method = method

    def __set_name__(self, owner: Any, name: str) -> None:
        def hook(model: keras.Model, iterator: Any = None, data_batch: Tree = None) -> None:
            if iterator is not None:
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
