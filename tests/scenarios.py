"""Runs that must give one device's result under any strategy. As a script, it is one worker."""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from as_a_gpu import Waits
from helpers import (
    CLASSES,
    chain,
    cnn,
    compiled,
    fit,
    from_logits,
    integers,
    logs_of,
    mixed_losses,
    mlp,
    normal,
    skip_graph_optimisation,
)
from keras import layers

import keras_kd as kd

X, Y = normal(15, 6), integers(CLASSES, 15)


def results(distiller, *data, **kwargs):
    history = fit(distiller, *data, epochs=2, **kwargs)
    return {"history": history, "weights": distiller.get_weights()}


def images(strategy):
    """Uneven batches of 7, and a last one of 1 row, which leaves replicas empty."""
    x = normal(15, 8, 8, 3)
    with strategy.scope():
        student = cnn(2, norm="synchronized")
        student.get_layer("head").kernel.regularizer = keras.regularizers.L2()
        for name in "first", "second":
            student.get_layer(name).activity_regularizer = keras.regularizers.L2(1e-3)
        metrics = {
            "metrics": ["accuracy"],
            "weighted_metrics": ["sparse_top_k_categorical_accuracy"],
        }
        optimizer = keras.optimizers.SGD(0.02, momentum=0.5)
        distiller = compiled(cnn(1, 6), student, mixed_losses(), from_logits(), optimizer, metrics)
    data = {"sample_weight": normal(15) ** 2, "batch_size": 7, "validation_data": (x[:8], Y[:8])}
    return results(distiller, x, Y, **data) | {
        "predictions": distiller.predict(x, batch_size=7, verbose=0),
        "cached": distiller.teacher_cache.hits > 0,
    }


def sequences(strategy):
    """Masks, batches of changing length, sparse gradients and clipping."""

    def batches():
        for rows, length in (6, 4), (6, 6), (5, 6), (2, 3):
            tokens = integers(4, rows, length, seed=length)
            yield tokens, integers(CLASSES, rows, length), normal(rows, length) ** 2

    def tagger(seed):
        stack = [layers.Embedding(4, 3 + seed, mask_zero=True, name="first"), layers.Dense(CLASSES)]
        return chain((None,), *stack, seed=seed, dtype="int32")

    specs = tuple(tf.TensorSpec((None, None), dtype) for dtype in ("int32", "int32", "float32"))
    with strategy.scope():
        losses = [kd.losses.SoftTarget(), kd.losses.MMD("first", "first")]
        optimizer = keras.optimizers.SGD(1.0, global_clipnorm=0.05)
        distiller = compiled(tagger(1), tagger(2), losses, from_logits(), optimizer)
    return results(distiller, tf.data.Dataset.from_generator(batches, output_signature=specs))


def options(strategy):
    """A summed label loss, an activity regulariser, several steps a call, AdamW and EMA."""
    with strategy.scope():
        student = mlp(2, activity_regularizer="l2", kernel_constraint="unit_norm")
        optimizer = keras.optimizers.AdamW(0.01, 0.1, epsilon=1e-3, clipvalue=0.1, use_ema=True)
        settings = {"steps_per_execution": 2}
        distiller = compiled(
            mlp(1), student, None, from_logits(reduction="sum"), optimizer, settings
        )
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(6)
    return results(distiller, data) | {"logs": logs_of(distiller, data)}


def overflow(strategy):
    """The last row overflows float16, on one replica only: every replica must skip the step."""
    with strategy.scope():
        student = chain((6,), layers.Dense(CLASSES, dtype="mixed_float16"), seed=2)
        distiller = compiled(mlp(1), student)
    fit(distiller, X[:6], sample_weight=np.array([1, 1, 1, 1, 1, 1e6], "float32"))
    return {"weights": distiller.get_weights(), "scale": distiller.optimizer.dynamic_scale.numpy()}


def relations(strategy):
    """Losses that compare rows, an automatic weight and an ensemble, with zero-weight rows."""
    with strategy.scope():
        losses = [
            kd.losses.DIST(2.0, weight=0.1),
            kd.losses.Relational("wide/hidden", "hidden", weight="auto"),
            kd.losses.SimilarityPreserving("wide/hidden", "hidden"),
        ]
        wide = mlp(1, 12)
        wide.name = "wide"
        distiller = compiled(kd.Ensemble([wide, mlp(3)]), mlp(2), losses, from_logits())
    weights = np.where(np.arange(15) % 4 == 1, 0, normal(15) ** 2)
    return results(distiller, X, Y, sample_weight=weights, batch_size=7)


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 2 * from_logits()(y, y_pred, sample_weight)


def own_loss(strategy):
    """A student's own `compute_loss`, shuffled arrays, and a teacher that is edited."""
    with strategy.scope():
        teacher = mlp(1, after=[layers.Rescaling(1.0)])
        distiller = compiled(teacher, OwnLoss([keras.Input((6,)), mlp(2)]))
    fit(distiller, X, Y, batch_size=7)
    teacher.layers[-1].scale = 3.0
    return results(distiller, X, Y, batch_size=7, shuffle=True)


def accumulation(strategy):
    """Gradients that are accumulated over two steps, and then clipped."""
    with strategy.scope():
        optimizer = keras.optimizers.Adam(
            0.01, 0.5, epsilon=1e-3, global_clipnorm=0.1, gradient_accumulation_steps=2
        )
        distiller = compiled(mlp(1), mlp(2), None, from_logits(), optimizer)
    return results(distiller, X, Y, batch_size=5)


def several_optimizers(strategy):
    """Each clips its own gradients, and no loss reaches the student's last layer."""
    with strategy.scope():
        kernels, others = (
            keras.optimizers.SGD(1.0, clipnorm=x, weight_decay=0.1) for x in (0.05, 0.02)
        )
        optimizer = keras.optimizers.MultiOptimizer(
            lambda x: kernels if x.name == "kernel" else others
        )
        distiller = compiled(mlp(1), mlp(2), kd.losses.Hint("hidden", "hidden"), None, optimizer)
    found = results(distiller, X, batch_size=8)
    np.testing.assert_equal(found["weights"][2:], mlp(2).get_weights()[2:])
    return found


SCENARIOS = {
    x.__name__: x
    for x in (
        images,
        sequences,
        options,
        overflow,
        relations,
        own_loss,
        accumulation,
        several_optimizers,
    )
}


def refused_orders(strategy, worker, folder):
    """For data in several orders, whether the workers refuse it before the first step."""

    def is_refused(*data, **options):
        try:
            fit(distiller, *data, **options)
        except ValueError as error:
            return (
                "different orders" in str(error)
                and distiller.optimizer.iterations.numpy() == before
            )
        return False

    with strategy.scope():
        distiller = compiled(mlp(1), mlp(2))
    rows, own = tf.data.Dataset.from_tensor_slices(X), np.random.default_rng(worker).permutation(15)
    unsharded = tf.data.Options()
    unsharded.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    for index in range(2):
        (folder / f"{index}.txt").write_text("1\n2\n3\n4\n")
    lines = tf.data.TextLineDataset([folder / f"{index}.txt" for index in range(2)])
    cases = {
        "unlike seeds": rows.shuffle(15, seed=worker).batch(6),
        "unlike arrays": X[own],
        "one seed, own augmentation": rows.shuffle(15, seed=0).batch(6).map(lambda x: x + worker),
        "own data": rows.shuffle(15, seed=worker).batch(6).with_options(unsharded),
        "own files": lines.shuffle(8, seed=worker)
        .map(lambda x: tf.fill([6], tf.strings.to_number(x)))
        .batch(4),
    }
    refused = set()
    for name, data in cases.items():
        before = distiller.optimizer.iterations.numpy()
        if is_refused(data):
            refused.add(name)
    return refused


def run(name, strategy):
    keras.utils.set_random_seed(0)
    return SCENARIOS[name](strategy)


if __name__ == "__main__":
    skip_graph_optimisation()
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    folder = Path(sys.argv[1], os.environ["WORKER"])
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        refused = refused_orders(strategy, int(os.environ["WORKER"]), Path(scratch))
    assert refused == {"unlike seeds", "unlike arrays"}, refused
    (folder / "results").write_bytes(
        pickle.dumps({name: run(name, strategy) for name in SCENARIOS})
    )
    with strategy.scope():
        distiller = compiled(mlp(1), chain((6,), layers.BatchNormalization(), mlp(2)))
    fit(distiller, X, callbacks=[kd.callbacks.StudentCheckpoint(folder / "student.keras")])
    with Waits().watching() as waits:
        fit(distiller, X, batch_size=7, epochs=3, callbacks=[waits])
    assert waits.calls and waits.counts == {"checks of the teacher": 1}, waits.counts
    np.savez(folder.with_suffix(".npz"), *distiller.get_weights())
    distiller.save(folder / "distiller.keras")
    distiller.export(folder / "served", verbose=False)
