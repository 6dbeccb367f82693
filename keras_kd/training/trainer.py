"""Keras's `compile`, `fit` and `evaluate`, joined to the plan and the teacher."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree
from keras.callbacks import Callback, History
from keras.utils import unpack_x_y_sample_weight

from keras_kd import distribute
from keras_kd.common.batches import as_tensors
from keras_kd.common.interception import all_layers
from keras_kd.common.private_api import ModelWithHooks
from keras_kd.common.specs import any_batch_like, can_build_on, spec_of
from keras_kd.common.types import Tree
from keras_kd.objective.terms import Term
from keras_kd.probing import taps
from keras_kd.probing.preprocessing import is_preprocessed
from keras_kd.teachers.cache.source import TeacherTargets
from keras_kd.training import arguments, stock_callbacks
from keras_kd.training.chance import ChanceCheck
from keras_kd.training.loop import Batch, Loop, with_batch
from keras_kd.training.plan import Plan, Side, Wiring


class _Run(NamedTuple):
    """What holds during one `fit` or `evaluate`. The defaults are for `train_on_batch`."""

    teacher_may_change: bool = False  # Between two steps of a pass.
    steps: float = 1  # In a pass, at most.


class Trainer(ModelWithHooks):
    """The Distiller's life cycle. The first batch after `compile` makes the plan."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.optimizer: Any = None
        self.plan: Any = None
        self._teacher_targets: Any = None
        self._measure_gradients: Any = None
        self._chance = ChanceCheck()
        self._run = _Run()
        self.built = True  # It has no weights of its own; its parts are built on their data.

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. `loss` is the loss on the labels, and may be left out."""
        self.forget_compiled()
        with self.distribute_strategy.scope():
            super().compile(*args, **kwargs)
        self.plan = self._teacher_targets = None
        distribute.check(self.distribute_strategy, {"optimizer": self.optimizer})

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def fit(self, *args: Any, **kwargs: Any) -> History:
        """As `keras.Model.fit`."""
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        validation = call.arguments.get("validation_data")
        if self.needs_labels and validation is not None:
            arguments.check_validation_labels(validation)
        if isinstance(validation, tuple | list) and len(validation) == 3:
            x, y, weights = validation
            call.arguments["validation_data"] = x, self._labels_for(y, weights), weights
        call.arguments["y"] = self._labels_for(*map(call.arguments.get, ("y", "sample_weight")))
        given = call.arguments.get("callbacks")
        callbacks = stock_callbacks.listed(given)
        stock_callbacks.set_monitor_modes(callbacks, [x.name for x in self.distillation_losses])
        watch = self._formula_watch.callback(self, callbacks)
        own = distribute.worker_callbacks(self.distribute_strategy, callbacks)
        call.arguments["callbacks"] = stock_callbacks.in_place_of(given, [watch, *own], self)
        self.teacher_cache.wake()
        with self._running(callbacks, call.arguments.get("steps_per_epoch")):
            return super().fit(*call.args, **call.kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`."""
        call = inspect.signature(super().evaluate).bind(*args, **kwargs)
        call.arguments["y"] = self._labels_for(*map(call.arguments.get, ("y", "sample_weight")))
        callbacks = stock_callbacks.listed(call.arguments.get("callbacks"))
        with self._running(callbacks, call.arguments.get("steps")):
            return super().evaluate(*call.args, **call.kwargs)

    def make_train_function(self, force: bool = False) -> None:
        if not any(map(_lacks_weights, self._parts())):
            self.build_optimizer()  # `BackupAndRestore` would do it outside the strategy's scope.
        if self.train_function is None or force:
            self.train_function: Loop | None = Loop(self, self.train_step, training=True)

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            self.test_function: Loop | None = Loop(self, self.test_step, training=False)

    def make_predict_function(self, force: bool = False) -> None:
        if self.distribute_strategy.num_replicas_in_sync == 1:
            super().make_predict_function(force)
        elif self.predict_function is None or force:
            self.predict_function: Callable | None = distribute.predict_function(self)

    @property
    def metrics(self) -> list[keras.Metric]:
        ledger = [self.plan.objective.ledger] if self.plan else []
        return ledger + self.metrics_besides_losses()

    def reset_metrics(self) -> None:
        # Keras calls this before every pass over data, which is when callbacks have just run.
        super().reset_metrics()
        self._end_pass()

    def before_callbacks(self, batch_spec: Tree) -> None:
        x_spec = unpack_x_y_sample_weight(distribute.local_spec(batch_spec))[0]
        if any(getattr(spec, "dtype", None) == tf.string for spec in tree.flatten(x_spec)):
            self.jit_compile = False  # XLA has no strings, and Keras only asks the layers.
        # `BackupAndRestore` builds the optimizer before the first batch: it must see all weights.
        models_built = taps.is_built(self.student) and taps.is_built(self.teacher)
        known = all(can_build_on(spec, not models_built) for spec in tree.flatten(x_spec))
        if self.plan is None and known and any(map(_lacks_weights, self._parts())):
            with self.distribute_strategy.scope():
                self._wire(x_spec)

    def _parts(self) -> list[keras.Layer]:
        """The models, the losses, and any preprocessing that is a layer."""
        parts = [self.teacher, self.teacher_preprocessing, self.student, self.student_preprocessing]
        return [part for part in parts if isinstance(part, keras.Layer)] + self.distillation_losses

    def build_optimizer(self) -> None:
        if not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_variables)

    def with_targets(self, data: Tree, training: bool) -> Batch:
        """The batch with its targets. A caller of the steps other than `Loop` brings none."""
        if isinstance(data, Batch) and data.targets is not None:
            return data
        batch = Batch(as_tensors(data))
        if self.plan is None and not tf.executing_eagerly():
            raise RuntimeError(
                "The Distiller checks its models on a real batch first. Call `test_on_batch` once "
                "before tracing its steps in your own `tf.function`."
            )
        if tf.executing_eagerly() and not isinstance(data, Batch):
            self.prepare(batch, training)
        if training and self._auto_weights.unset and not isinstance(data, Batch):
            raise RuntimeError(
                'A `weight="auto"` is not set yet. Call `train_on_batch` once before you call '
                "`train_step` yourself."
            )
        batch.targets = self._teacher_targets.live(batch[0])
        batch.share = getattr(data, "share", None)
        return batch

    def _labels_for(self, y: Tree, sample_weight: Tree) -> Tree:
        """Keras drops the sample weights of arrays without labels, so those get empty ones."""
        if y is not None or sample_weight is None or self.needs_labels:
            return y
        return tree.map_structure(lambda w: np.zeros((len(w), 0), "float32"), sample_weight)

    def fetch_targets(self, batches: Sequence[Tree], training: bool) -> Sequence[Tree]:
        step = self.train_step if training else self.test_step
        if step.__module__ != "keras_kd.distiller":
            # A subclass's step may change the batch or the teacher, so it runs the teacher itself.
            return [None] * len(batches)
        xs = [batch[0] for batch in batches]
        targets = self._teacher_targets.fetch(xs, training, self._run.teacher_may_change)
        if training and not self._chance.done and self.plan.label_index is not None:
            labels = tree.flatten(batches[0][1])[self.plan.label_index]
            self._chance.observe(targets[0]["top"], labels)
        return targets

    def before_update(self, arguments: Sequence[Tree]) -> None:
        self._auto_weights.before_update(lambda: self._measure_gradients(arguments))

    def may_work_ahead(self, steps_done: int) -> bool:
        return steps_done < self._run.steps and not self._run.teacher_may_change

    def _wire(self, x_spec: Tree) -> Wiring:
        student = Side(self.student, self.student_preprocessing)
        return Wiring(self._teacher, student, self.distillation_losses, x_spec, self.teacher_dtype)

    def _known_terms(self, x: Tree) -> Sequence[Term]:
        """The plan's terms, or else those for inputs like `x` or like the student's own."""
        if self.plan is not None:
            return self.plan.wiring.terms
        sides = (
            (self.student, self.student_preprocessing),
            (self.teacher, self.teacher_preprocessing),
        )
        if x is None and not any(is_preprocessed(*side) for side in sides):
            x = taps.declared_inputs(self.student)
        elif x is not None:
            (x,) = as_tensors((x,))
        with self.distribute_strategy.scope():
            return [] if x is None else self._wire(any_batch_like(x)).terms

    def prepare(self, batch: Tree, training: bool) -> None:
        x, y, sample_weight = unpack_x_y_sample_weight(batch)
        if self.needs_labels:
            arguments.check_labels(y, "the data")
        rows = distribute.rows_of(x) * self.distribute_strategy.num_replicas_in_sync
        for loss in self.distillation_losses:
            loss.check_batch_size(rows)
        if self.plan is None:
            with self.distribute_strategy.scope():
                self._make_plan(x, y, sample_weight)
        if training:
            if not self.plan.active(self.trainable_weights):
                raise ValueError(
                    f"The student '{self.student.name}' has no trainable weight that the losses "
                    "reach. Unfreeze it with `trainable = True`, or tap a later layer."
                )
            self.build_optimizer()

    def _make_plan(self, x: Tree, y: Tree, sample_weight: Tree) -> None:
        wiring = self._wire(spec_of(x))
        batch, alpha = (x, y, sample_weight), self.student_loss_weight
        plan = Plan(wiring, batch, self.match_labels, alpha, self._auto_weights)
        wiring.frozen_pass.verify(x)
        self.build_compiled_metrics(y, wiring.student.output_specs)
        arguments.check_nothing_shared(self.teacher, self.student)
        metrics = self.metrics_besides_losses()
        parts = {"teacher": self.teacher, "student": self.student}
        distribute.check(
            self.distribute_strategy, parts | {f"metric '{m.name}'": m for m in metrics}
        )
        others = [name for m in metrics for name in _log_keys(m)]
        arguments.check_log_keys({loss.name for loss in self.distillation_losses}, others)
        teacher_layers = [self.teacher, *all_layers(self.teacher)]
        xla = self.jit_compile and all(layer.supports_jit for layer in teacher_layers)
        self._teacher_targets = TeacherTargets(
            wiring.frozen_pass,
            plan.objective.targets,
            self.teacher_cache,
            self.distribute_strategy,
            distribute.Mode(self.run_eagerly, xla),
        )
        self._measure_gradients = distribute.step_function(
            self,
            functools.partial(with_batch, self._gradient_norms),
            distribute.Mode(self.run_eagerly, xla=False),
        )
        self.plan = plan

    def _end_pass(self) -> None:
        self._chance.conclude()
        for loop in self.train_function, self.test_function:
            if isinstance(loop, Loop):
                loop.end_pass()
        if self._teacher_targets is not None:
            self._teacher_targets.end_pass()

    @contextlib.contextmanager
    def _running(self, callbacks: Sequence[Callback], steps: int | None) -> Iterator[None]:
        outer = self._run
        self._run = _Run(stock_callbacks.any_run_between_steps(callbacks), steps or math.inf)
        try:
            yield
        finally:
            self._run = outer
            self._end_pass()


def _lacks_weights(part: keras.Layer) -> bool:
    if taps.is_built(part):
        return False
    return type(part).build is not keras.Layer.build or bool(all_layers(part))


def _log_keys(metric: keras.Metric) -> list[str]:
    return [inner.name for inner in getattr(metric, "metrics", None) or [metric]]
