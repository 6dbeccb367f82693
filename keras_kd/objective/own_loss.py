"""A student's own `compute_loss` as the label loss."""

import inspect

import keras
import tensorflow as tf

from keras_kd import distribute
from keras_kd.common.private_api import Compiled
from keras_kd.common.specs import has_labels, spec_of
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.probe import ModelProbe


def overrides_loss(student: keras.Model) -> bool:
    return type(student).compute_loss is not keras.Model.compute_loss


def own_loss_applies(student: ModelProbe, compiled: Compiled, y: Tree, sample_weight: Tree) -> bool:
    """Without labels it applies only if it needs none, as an autoencoder's does."""
    model = student.pipeline.model
    if not overrides_loss(model) or has_labels(y):
        return overrides_loss(model)

    def trace(inputs: Tree, outputs: Tree, weights: Tree) -> Tensor:
        return own_loss(model, compiled, inputs, None, outputs, weights, training=True)

    specs = student.input_spec, student.table.output_specs, spec_of(sample_weight)
    try:
        tf.function(trace, autograph=False).get_concrete_function(*specs)
    except AttributeError, TypeError, ValueError:  # What Python and Keras raise for a `None`.
        return False
    return True


def own_loss(
    student: keras.Model,
    compiled: Compiled,
    x: Tree,
    y: Tree,
    y_pred: Tree,
    sample_weight: Tree,
    training: bool,
) -> Tensor:
    """The mean over this replica's rows, without the regularisers, which count apart."""
    takes_training = "training" in inspect.signature(student.compute_loss).parameters
    options = {"training": training} if takes_training else {}
    with compiled.lent_to(student), distribute.as_only_replica():
        loss = student.compute_loss(
            x, y if has_labels(y) else None, y_pred, sample_weight, **options
        )
    return tf.reduce_mean(tf.cast(loss, tf.float32))
