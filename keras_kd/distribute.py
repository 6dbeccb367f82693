"""All that differs under a `tf.distribute` strategy."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.dispatch import DirectFunction
from keras_kd.interception import all_layers, intercept
from keras_kd.internals import added_losses, attach_mask, mask_of
from keras_kd.types import Tensor, Tree

Strategy: TypeAlias = tf.distribute.Strategy

_SUPPORTED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)
_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")


class Mode(NamedTuple):
    """How a function is run."""

    eager: bool
    xla: bool


def check(strategy: Strategy, parts: Mapping[str, Any]) -> None:
    """Refuses a strategy that cannot work, and named parts that were made outside its scope."""
    with strategy.scope():
        chosen = tf.distribute.has_strategy()
    if chosen and not isinstance(strategy, _SUPPORTED):
        raise ValueError(
            "The Distiller runs under MirroredStrategy, MultiWorkerMirroredStrategy or "
            f"OneDeviceStrategy; use one of those. Received: {type(strategy).__name__}"
        )
    for name, part in parts.items():
        variables = getattr(part, "variables", ())
        if not all(strategy.extended.variable_created_in_scope(v.value) for v in variables):
            raise ValueError(
                f"The {name} and the Distiller were not made under the same strategy. Create or "
                "load both models, the optimizer, the metrics and the Distiller inside one "
                "`with strategy.scope():`."
            )
    accumulates = getattr(_inner(parts.get("optimizer")), "gradient_accumulation_steps", None)
    if accumulates and strategy.num_replicas_in_sync > 1:
        raise ValueError(
            "Keras cannot accumulate gradients on several replicas. Leave it out and raise the "
            f"batch size. Received: gradient_accumulation_steps={accumulates}"
        )


def is_chief(strategy: Strategy) -> bool:
    return not _has_workers(strategy) or strategy.extended.should_checkpoint


def wait_for_workers(strategy: Strategy) -> None:
    _exchange(strategy, [0])


def local_spec(spec: Tree) -> Tree:
    """One replica's part of a distributed data set's element spec."""

    def first(leaf: tf.TypeSpec) -> tf.TypeSpec:
        distributed = issubclass(leaf.value_type, tf.distribute.DistributedValues)
        return tf.nest.flatten(leaf, expand_composites=True)[0] if distributed else leaf

    return tree.map_structure(first, spec, none_is_leaf=False)


def rows_of(batch: Tree) -> int:
    return next(x for x in tree.flatten(batch) if x is not None).shape[0]


def split(strategy: Strategy, batch: Tree) -> tuple[Sequence[Tree], Sequence[Tensor | None]]:
    """Returns each local replica's rows and its share: 1, 0 for a copy, or `None` on one device.

    An empty replica would turn BatchNorm to NaN, and a filler row would bend a synchronised one.
    So the rows are dealt out anew. With fewer rows than replicas, each replica runs all of them,
    which leaves the statistics as they are, and only the first one's count.
    """
    batches = strategy.experimental_local_results(batch)
    replicas = strategy.num_replicas_in_sync
    if replicas == 1:
        return batches, [None]
    local = len(strategy.extended.worker_devices)
    if len(batches) < local:  # From `train_on_batch` and its kin.
        batches = [*batches, *[_slice(batch, 0, 0)] * (local - 1)]
    sizes = np.concatenate(_exchange(strategy, [rows_of(x) for x in batches]))
    if sizes.all():
        return batches, [tf.constant(1.0)] * local
    whole = _gather(strategy, batches)
    ids = _local_ids(strategy)
    if sizes.sum() < replicas:
        return [whole] * local, [tf.constant(float(i == 0)) for i in ids]
    ends = np.arange(replicas + 1) * sizes.sum() // replicas
    return [_slice(whole, ends[i], ends[i + 1]) for i in ids], [tf.constant(1.0)] * local


def counted_rows(values: Tree, share: Tensor | None) -> Tree:
    """`values` without the rows that `split` copied, for metrics that take no weights."""
    if share is None:
        return values
    end = tf.where(share > 0, tf.int32.max, 0)

    def cut(x: Tensor) -> Tensor:
        rows = x[:end]
        if (mask := mask_of(x)) is not None:
            attach_mask(rows, mask[:end])
        return rows

    return tree.map_structure(cut, values, none_is_leaf=False)


def total(values: Tensor) -> Tensor:
    """The sum over all replicas. Call it inside a step."""
    context = tf.distribute.get_replica_context()
    return context.all_reduce("SUM", values) if context.num_replicas_in_sync > 1 else values


def on_global_batch(function: Callable[..., Tensor], *arguments: Tree) -> Tensor:
    """Calls `function` on the rows of all replicas, and returns this replica's rows of its result.

    The rows are padded into place and summed, as `all_gather`'s gradient assumes equal batches.
    """
    context = tf.distribute.get_replica_context()
    replicas, index = context.num_replicas_in_sync, context.replica_id_in_sync_group
    if replicas == 1:
        return function(*arguments)
    rows = tf.shape(tree.flatten(arguments)[0])[0]
    sizes = tf.cast(total(tf.one_hot(index, replicas) * tf.cast(rows, tf.float32)), tf.int32)
    before, after = tf.reduce_sum(sizes[:index]), tf.reduce_sum(sizes[index + 1 :])

    def gather(x: Tensor) -> Tensor:
        padded = tf.pad(tf.cast(x, tf.float32), [[before, after]] + [[0, 0]] * (x.shape.rank - 1))
        return tf.ensure_shape(tf.cast(total(padded), x.dtype), (None, *x.shape[1:]))

    whole = tree.map_structure(gather, arguments, none_is_leaf=False)
    return function(*whole)[before : before + rows]


def own_added_losses(model: keras.Model) -> contextlib.AbstractContextManager:
    """Keeps this replica's `add_loss` values apart from those of the other local replicas.

    They share the layers' lists, and take turns wherever BatchNorm synchronises.
    """
    layers = [model, *all_layers(model)]

    def keep(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        before = [(added_losses(x), added_losses(x)[:]) for x in layers]
        output = call(*args, **kwargs)
        for shared, own in before:
            shared[:] = own
        return output

    several = tf.distribute.get_replica_context().num_replicas_in_sync > 1
    return intercept([x for x in layers if several and getattr(x, "synchronized", False)], keep)


def apply(optimizer: keras.Optimizer, gradients: Sequence[Tensor], weights: Sequence) -> None:
    """Applies this replica's gradients so that all replicas together make one device's update."""
    weights = [w for w, g in zip(weights, gradients, strict=True) if g is not None]
    gradients = [g for g in gradients if g is not None]
    if not gradients:
        raise ValueError("No gradient leads from the losses to a trainable weight of the student.")
    replicas = tf.distribute.get_replica_context().num_replicas_in_sync
    # Keras clips and looks for overflow before it adds the replicas up. Give each the mean.
    if replicas > 1 and (_thresholds(optimizer) or _inner(optimizer) is not optimizer):
        gradients = [tf.math.scalar_mul(1 / replicas, g) for g in total(gradients)]
    optimizer.apply(gradients, weights)


def average_statistics(model: keras.Model) -> None:
    """Keeps unsynchronised BatchNorm's moving statistics the same on all replicas.

    Keras lets each replica keep its own, so workers would end up with different models.
    """
    replicas = tf.distribute.get_replica_context().num_replicas_in_sync
    norms = [x for x in all_layers(model) if isinstance(x, keras.layers.BatchNormalization)]
    moving = [
        w for x in norms if x.trainable and not x.synchronized for w in x.non_trainable_weights
    ]
    if replicas > 1 and moving:
        means = total([weight / replicas for weight in moving])
        for weight, mean in zip(moving, means, strict=True):
            weight.assign(mean)


def on_replicas(strategy: Strategy, function: Callable, mode: Mode) -> Callable:
    """Makes a function from one argument for each local replica to one result for each."""
    return _compiled(lambda arguments: _run(strategy, function, arguments), mode)


def step_function(model: keras.Model, step: Callable, mode: Mode) -> Callable:
    """Makes a function from one argument for each local replica to the logs of all replicas."""
    strategy = model.distribute_strategy

    def run(arguments: Sequence[Tree]) -> dict[str, Tensor]:
        with _thresholds_shared(model.optimizer, strategy.num_replicas_in_sync):
            logs = _run(strategy, step, arguments)[0]
        return logs | model.get_metrics_result() if strategy.num_replicas_in_sync > 1 else logs

    if strategy.num_replicas_in_sync > 1 and not mode.eager:
        return _TracedTogether(strategy, run)
    return _compiled(run, mode)


def predict_function(model: keras.Model) -> Callable:
    """Keras's `predict_function` for several replicas, none of which gets an empty batch."""
    strategy = model.distribute_strategy
    step = on_replicas(strategy, model.predict_step, Mode(model.run_eagerly, xla=False))

    def predict(batch: Tree) -> Tree:
        batches, shares = split(strategy, batch)
        outputs = map(counted_rows, step(batches), shares)
        return _gather(strategy, list(outputs))

    return lambda batches: tree.map_structure(lambda *x: tf.concat(x, 0), *map(predict, batches))


def worker_callbacks(strategy: Strategy, callbacks: Sequence[keras.callbacks.Callback]) -> list:
    """The callbacks as this worker should run them: only the chief writes logs and backups."""
    if not _has_workers(strategy):
        return list(callbacks)
    if not is_chief(strategy):
        writers = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)
        callbacks = [
            _RestoreOnly(x) if isinstance(x, keras.callbacks.BackupAndRestore) else x
            for x in callbacks
            if not isinstance(x, writers)
        ]
    # The chief must not replace or delete a backup that another worker is still reading.
    wait = keras.callbacks.LambdaCallback(on_train_begin=lambda _: wait_for_workers(strategy))
    return [*callbacks, wait]


class _RestoreOnly(keras.callbacks.BackupAndRestore):
    """Restores the chief's backup, then takes part in each save with a folder of its own."""

    def __init__(self, chiefs: keras.callbacks.BackupAndRestore) -> None:
        self._folder = tempfile.TemporaryDirectory()
        super().__init__(f"{self._folder.name}/backup", chiefs.save_freq)
        self._chiefs = chiefs

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        self._chiefs.set_model(model)

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._chiefs.on_train_begin(logs)


class _TracedTogether:
    """A `tf.function` whose replicas all make the same all-reduces.

    Workers number them as they trace, so a worker that retraced alone would hang the job. And
    synchronised BatchNorm makes one fewer where the batch size is known, so it never is.
    """

    def __init__(self, strategy: Strategy, function: Callable) -> None:
        self._strategy, self._function = strategy, function
        self._specs: dict[tuple, tf.TypeSpec] = {}

    def __call__(self, arguments: Tree) -> Tree:
        leaves = tree.flatten_with_path(arguments)
        specs = {path: _any_rows(x) for path, x in leaves if x is not None}
        if specs.keys() == self._specs.keys():
            for path, old in self._specs.items():
                specs[path] = specs[path].most_specific_common_supertype([old]) or specs[path]
        if np.any(_exchange(self._strategy, [int(specs != self._specs)])):
            signature = tree.pack_sequence_as(arguments, [specs.get(path) for path, _ in leaves])
            function = tf.function(self._function, autograph=False)
            self._specs, self._traced = specs, function.get_concrete_function(signature)
        return self._traced(arguments)


def _any_rows(x: Tensor) -> tf.TypeSpec:
    if isinstance(x, tf.Tensor) and x.shape.rank:
        return tf.TensorSpec((None, *x.shape[1:]), x.dtype)
    return tf.type_spec_from_value(x)


def _compiled(function: Callable, mode: Mode) -> Callable:
    return function if mode.eager else DirectFunction(function, mode.xla)


def _run(strategy: Strategy, function: Callable, arguments: Sequence[Tree]) -> Sequence[Tree]:
    argument = arguments[0]
    if len(arguments) > 1:
        argument = strategy.experimental_distribute_values_from_function(
            lambda context: arguments[context.replica_id_in_sync_group % len(arguments)]
        )
    function = tf.autograph.experimental.do_not_convert(function)
    return strategy.experimental_local_results(strategy.run(function, args=(argument,)))


def _has_workers(strategy: Strategy) -> bool:
    return strategy.num_replicas_in_sync > 1 and (
        strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)
    )


def _local_ids(strategy: Strategy) -> list[int]:
    ids: list[int] = []
    strategy.experimental_distribute_values_from_function(
        lambda context: ids.append(context.replica_id_in_sync_group)
    )
    return ids


def _exchange(strategy: Strategy, numbers: Sequence[int] | np.ndarray) -> list[np.ndarray]:
    """Every worker's list of integers."""
    if not _has_workers(strategy):
        return [np.asarray(numbers)]
    message = tf.constant(np.concatenate([[len(numbers)], numbers]), tf.int32)
    local = len(strategy.extended.worker_devices)
    sent = strategy.experimental_distribute_values_from_function(
        lambda context: message[:0] if context.replica_id_in_sync_group % local else message
    )
    received, lists = strategy.gather(sent, axis=0).numpy(), []
    while received.size:
        own, received = np.split(received[1:], received[:1])
        lists.append(own)
    return lists


def _gather(strategy: Strategy, batches: Sequence[Tree]) -> Tree:
    """The global batch, in the data's order, from each local replica's part."""
    parts = [part for batch in batches for part in _from_every_worker(strategy, batch)]
    filled = [part for part in parts if rows_of(part)] or parts[:1]
    return tree.map_structure(lambda *x: tf.concat(x, 0), *filled, none_is_leaf=False)


def _from_every_worker(strategy: Strategy, batch: Tree) -> list[Tree]:
    """It travels as bytes, since collectives carry few dtypes."""
    if not _has_workers(strategy):
        return [batch]
    columns: list[Iterable] = []
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        if leaf is None:
            columns.append(itertools.repeat(None))
            continue
        sent = np.frombuffer(tf.io.serialize_tensor(leaf).numpy(), "uint8")
        received = [x.astype("uint8").tobytes() for x in _exchange(strategy, sent)]
        columns.append([tf.io.parse_tensor(x, leaf.dtype) for x in received])
    rows = zip(*columns, strict=False)
    return [tf.nest.pack_sequence_as(batch, row, expand_composites=True) for row in rows]


def _slice(batch: Tree, begin: int, end: int) -> Tree:
    return tree.map_structure(lambda x: x[begin:end], batch, none_is_leaf=False)


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _thresholds(optimizer: keras.Optimizer | None) -> dict[str, float]:
    values = {name: getattr(_inner(optimizer), name, None) for name in _CLIPPING}
    return {name: value for name, value in values.items() if value}


@contextlib.contextmanager
def _thresholds_shared(optimizer: keras.Optimizer | None, replicas: int) -> Iterator[None]:
    """Each replica clips the mean gradient, so at its share of the threshold."""
    thresholds = _thresholds(optimizer)
    for name, value in thresholds.items():
        setattr(_inner(optimizer), name, value / replicas)
    try:
        yield
    finally:
        for name, value in thresholds.items():
            setattr(_inner(optimizer), name, value)
