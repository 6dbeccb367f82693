"""From the batch's `x` to one model's input."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.private_api import attach_mask, mask_of
from keras_kd.common.specs import has_labels, traced_spec
from keras_kd.common.types import Tensor, Trace, Tree
from keras_kd.probing.padding import PaddingInputs
from keras_kd.probing.taps import declared_inputs


class Ready(NamedTuple):
    """Takes the place of `x` where a model's preprocessing has run already."""

    inputs: Tree
    masks: Tree = None  # Keras's, of the flattened inputs. They do not leave a graph by themselves.
    padding: Tree = None  # The masks that were entries of `x`.


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A model with its preprocessing: the user's, or else the one that its `predict` applies."""

    model: keras.Model
    preprocessing: Callable | None = None
    hidden: Collection[str] = frozenset()  # The keys of `x` that hold a teacher's answers.

    @property
    def preprocesses(self) -> bool:
        return self._converts or bool(self.hidden)

    @property
    def _converts(self) -> bool:
        return self.preprocessing is not None or own_preprocessor(self.model) is not None

    @property
    def layers(self) -> list[keras.Layer]:
        """The model, and the user's preprocessing if that is a layer."""
        return [x for x in (self.model, self.preprocessing) if isinstance(x, keras.Layer)]

    def visible(self, x: Tree) -> Tree:
        """The part of `x` that is this model's, before any preprocessing."""
        if not self.hidden:
            return x
        takes_dict = not self._converts and isinstance(declared_inputs(self.model), Mapping)
        return without(self.hidden, x, unwrap=not takes_dict)

    def inputs(self, x: Tree, training: bool = False) -> Tree:
        if isinstance(x, Ready):
            for tensor, mask in zip(tree.flatten(x.inputs), x.masks or (), strict=False):
                if mask is not None:
                    attach_mask(tensor, mask)
            return x.inputs
        x = self.visible(x)
        if isinstance(self.preprocessing, keras.Layer):
            return self.preprocessing(x, training=training)
        if self.preprocessing is not None:
            return self.preprocessing(x)
        return _as_its_fit_does(self.model, x, None, None)[0] if self._converts else x

    @property
    def preprocessor(self) -> keras.Layer | None:
        """The model's own, unless the user's preprocessing takes its place."""
        return own_preprocessor(self.model) if self.preprocessing is None else None

    def prepares(self, xla: bool) -> bool:
        """Whether the preprocessing runs before the step. XLA lacks many of its operations."""
        learns = bool(getattr(self.preprocessing, "trainable_weights", None))
        return self.preprocessor is not None or (xla and self._converts and not learns)

    def prepared(self, batch: Tree, training: bool = False) -> Tree:
        """The batch after its preprocessing. A `preprocessor` may make or resize labels too."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        if self.preprocessor is None:
            inputs, labels = self.inputs(x, training), y
        else:
            given = y if has_labels(y) else None
            inputs, labels, weights = _as_its_fit_does(self.model, self.visible(x), given, weights)
        padding = PaddingInputs(x)
        masks = [mask_of(tensor) for tensor in tree.flatten(inputs)]
        ready = Ready(inputs, masks, {name: padding.mask(name) for name in padding.names})
        parts = ready, y if labels is None else labels, weights
        return parts[: 3 if weights is not None else 1 if parts[1] is None else 2]

    def traced_inputs(self, x_spec: Tree) -> Trace:
        return tf.function(self.inputs, autograph=False).get_concrete_function(x_spec)

    def input_spec(self, x_spec: Tree) -> Tree:
        return traced_spec(self.inputs, x_spec) if self.preprocesses else x_spec

    def __call__(self, x: Tree, training: bool = False) -> Tree:
        return self.model(self.inputs(x, training), training=training)


def without(keys: Collection[str], x: Tree, unwrap: bool = True) -> Tree:
    """A dict without these keys. With `unwrap`, a sole entry that is left stands for it."""
    if not (keys and isinstance(x, Mapping)):
        return x
    rest = {key: value for key, value in x.items() if key not in keys}
    return next(iter(rest.values())) if unwrap and len(rest) == 1 else rest


def own_preprocessor(model: keras.Model) -> keras.Layer | None:
    """A KerasHub task's. Its `fit` and `predict` apply it, but a call of the model does not."""
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def _as_its_fit_does(model: keras.Model, x: Tree, y: Tree, weights: Tree) -> tuple:
    if token_ids(x) is not None:
        return x, y, weights
    try:
        return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x, y, weights))
    except Exception as error:
        error.add_note(
            f"Model '{model.name}' applies its `preprocessor` to the data. Where the data pipeline "
            "does that, set the model's `preprocessor` to None."
        )
        raise


def token_ids(inputs: Tree) -> Tensor | None:
    """Those of a text that has been tokenised, by KerasHub's name for them or Hugging Face's."""
    return inputs.get("token_ids", inputs.get("input_ids")) if isinstance(inputs, Mapping) else None
