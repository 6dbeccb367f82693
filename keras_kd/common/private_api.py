"""Every private Keras name that the package uses. `tests/test_internals.py` pins each one."""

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


class LabelMatch(NamedTuple):
    """One compiled loss, with the labels, output and weights that Keras gives it."""

    name: str
    loss: keras.Loss
    weight: float
    y_true: Tensor
    y_pred: Tensor
    sample_weight: Tensor | None


class ModelWithHooks(keras.Model):
    """A `keras.Model` with a public name for each private piece that the Distiller needs."""

    def before_callbacks(self, batch_spec: Tree) -> None:
        """Runs when `fit` or `evaluate` has seen the form of its data."""
        raise NotImplementedError

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Tree = None) -> None:
        # The only point at which Keras shows the data before `on_train_begin`. The stock method
        # also averages the replicas' batches, which fails on uneven batches and on several workers.
        if iterator is None:
            return
        dataset = iterator._distributed_dataset
        from_arrays = type(iterator.data_adapter).__name__ == "ArrayDataAdapter"
        if from_arrays and isinstance(dataset, tf.data.Dataset):
            # Slicing arrays needs no tuning, and the autotuner stalls the end of short epochs.
            options = tf.data.Options()
            options.autotune.enabled = False
            iterator._distributed_dataset = dataset.with_options(options)
        self.before_callbacks(dataset.element_spec)

    def forget_compiled(self) -> None:
        """Drops the compiled loss and metrics, which `compile(loss=None)` would keep."""
        self._compile_loss = self._compile_metrics = self.loss = None

    def match_labels(self, y: Tree, y_pred: Tree, sample_weight: Tree) -> list[LabelMatch]:
        """Pairs losses, labels and outputs by Keras's own rules, without reducing anything.

        `compute_loss` returns one sum of batch means, from which neither an exact mean over
        uneven replicas nor the kind of each output can be recovered.
        """
        compiled = self._compile_loss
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
        variant(compiled, _flat_losses=spies, _metrics=[None] * len(spies))(
            y, y_pred, sample_weight
        )
        return matches

    def metrics_besides_losses(self) -> list[keras.Metric]:
        """The compiled metrics and the layers' own, without Keras's trackers of the loss."""
        trackers = [self._loss_tracker, *getattr(self._compile_loss, "metrics", ())]
        return [metric for metric in super().metrics if metric not in trackers]

    def build_compiled_metrics(self, y: Tree, y_pred: Tree) -> None:
        """Creates the metrics' variables, which a replica's thread must not do."""
        if self._compile_metrics is not None and not self._compile_metrics.built:
            self._compile_metrics.build(y, y_pred)

    def update_compiled_metrics(self, y: Tree, y_pred: Tree, sample_weight: Tree) -> None:
        """`compute_metrics`, without reading the results back."""
        if self._compile_metrics is not None:
            self._compile_metrics.update_state(y, y_pred, sample_weight)

    @property
    def needs_labels(self) -> bool:
        return self._compile_loss is not None or self._compile_metrics is not None
