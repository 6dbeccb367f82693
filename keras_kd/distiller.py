"""The model that trains a student on a teacher."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, Self

import keras
import tensorflow as tf
from keras.callbacks import Callback, History
from keras.saving import deserialize_keras_object, serialize_keras_object
from keras.utils import unpack_x_y_sample_weight

from keras_kd import distribute
from keras_kd.common import repairs, schedules
from keras_kd.common.batches import as_tensors
from keras_kd.common.checks import check_choice
from keras_kd.common.host import for_each_on_host
from keras_kd.common.interception import all_layers
from keras_kd.common.private_api import Compiled, EpochData, before_callbacks
from keras_kd.common.specs import has_labels, traced_spec
from keras_kd.common.strings import with_text_as_tensors
from keras_kd.common.types import Logs, Tree
from keras_kd.data.generation import Generated
from keras_kd.losses import DistillationLoss
from keras_kd.objective.auto_weights import AutoWeights
from keras_kd.probing.preprocessing import Pipeline, Ready, own_preprocessor
from keras_kd.shipping.export import export
from keras_kd.shipping.summary import describe
from keras_kd.teachers.base import Teacher
from keras_kd.teachers.cache.store import TeacherCache
from keras_kd.teachers.composite import check_loadable, share_layers
from keras_kd.teachers.external.kinds import AnyModel, as_teacher
from keras_kd.teachers.keras_model import KerasTeacher, NoTeacher
from keras_kd.training import arguments, saving, stock_callbacks
from keras_kd.training.data_memory import DataMemory
from keras_kd.training.loop import Loop, ReplicaBatch, Run
from keras_kd.training.plan import Feed, TrainingPlan
from keras_kd.training.setup import Prepared, Setup

_SERIALIZED = (
    "teacher",
    "student",
    "distillation_losses",
    "student_loss_weight",
    "teacher_preprocessing",
    "student_preprocessing",
    "teacher_cache",
    "teacher_dtype",
)


@keras.saving.register_keras_serializable("keras_kd")
class Distiller(keras.Model):
    """Trains `student`, in place, on the labels and on what `teacher` knows.

    ```
    loss = alpha * label loss + (1 - alpha) * sum(weight * term) + the student's regularisers
    ```

    `compile`, `fit`, `evaluate` and `predict` keep their Keras meaning. With no `loss` compiled,
    alpha is 0 and no labels are needed. Each pass over the data uses the teacher and the settings
    as they are then.

    Args:
        teacher: A Keras model, which runs with `training=False` and is never changed; the path
            of a `.keras`, `.onnx` or `.tflite` file or a SavedModel; a function from NumPy arrays
            to an array or a dict of them; or one of `kd.teachers`. `None`, with
            `distillation_losses=[]`, trains on the labels alone.
        student: The model to train.
        distillation_losses: One loss from `kd.losses`, or a list. By default `Blend()` where a
            head or a compiled loss shows that the outputs score classes, and else `Hint()`.
        student_loss_weight: Alpha, a number or a Keras schedule.
        teacher_preprocessing: A function or layer from the batch's `x` to the teacher's input.
            By default a KerasHub task's own `preprocessor`, and otherwise none.
        student_preprocessing: Likewise for the student. `predict` and `export` include it.
        teacher_cache: `"auto"` remembers the teacher's answers in memory, a folder also keeps
            them for later runs, and `False` does neither. A `kd.TeacherCache` sets the limit.
        teacher_dtype: `"bfloat16"` or `"float16"` runs a Keras teacher in that precision, which
            is faster where the hardware supports it, and `"int8"` runs it on the CPU through
            LiteRT. Each changes the targets slightly.
        name: The model's name.
        **kwargs: For `keras.Model`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    distiller.compile("adam", loss, metrics=["accuracy"])
    distiller.fit(x, y, epochs=2, validation_split=0.25)
    distiller.export("served")
    ```
    """

    def __init__(
        self,
        teacher: AnyModel | str | os.PathLike | Callable | None,
        student: keras.Model,
        distillation_losses: DistillationLoss | Sequence[DistillationLoss] | None = None,
        *,
        student_loss_weight: schedules.Schedulable = 0.1,
        teacher_preprocessing: Callable | None = None,
        student_preprocessing: Callable | None = None,
        teacher_cache: str | bool | os.PathLike | TeacherCache = "auto",
        teacher_dtype: str | None = None,
        name: str = "distiller",
        **kwargs: Any,
    ) -> None:
        if teacher is None and distillation_losses == []:
            teacher, student_loss_weight, teacher_cache = NoTeacher(), 1.0, False
        given = as_teacher("teacher", teacher)
        wrapped = KerasTeacher(given, teacher_preprocessing)
        arguments.check_models(wrapped.saved_model, student)
        arguments.check_preprocessing("teacher_preprocessing", teacher_preprocessing)
        arguments.check_preprocessing("student_preprocessing", student_preprocessing)
        # `compile` decides on loss scaling from this model's own policy.
        half = any(layer.compute_dtype == "float16" for layer in all_layers(student))
        policy = "mixed_float16" if half else "float32"
        super().__init__(name=name, dtype=policy, autocast=False, **kwargs)
        self.supports_masking = True
        self.student = student  # The first child, which makes its path in stored files.
        # The student's own applies anyway, and Keras cannot load a layer that two parts hold.
        own = student_preprocessing is own_preprocessor(student)
        self.student_preprocessing = None if own else student_preprocessing
        self.distillation_losses = arguments.named_losses(distillation_losses, given)
        self.student_loss_weight = schedules.check_alpha(student_loss_weight)
        self.teacher_cache = teacher_cache
        self.teacher_dtype = teacher_dtype
        self.optimizer: Any = None
        # Not a tracked layer, or its weights and regularisers would count as this model's.
        self._teacher: Teacher = wrapped
        self._auto_weights = AutoWeights(self.distillation_losses)
        self._data = DataMemory()
        self._plan: TrainingPlan | None = None
        self._run = Run()
        self._recheck_teacher = False
        self.built = True  # It has no weights of its own; its parts are built on their data.
        distribute.check(self.distribute_strategy, self._setup().models)
        arguments.check_cache(given, self.teacher_cache)

    @property
    def teacher(self) -> Any:
        """The Keras model, or for any other teacher its object of `kd.teachers`."""
        return self._teacher.given

    @property
    def teacher_preprocessing(self) -> Callable | None:
        return self._teacher.preprocessing

    @property
    def teacher_cache(self) -> TeacherCache:
        return self._teacher_cache

    @teacher_cache.setter
    def teacher_cache(self, value: str | bool | os.PathLike | TeacherCache) -> None:
        self._teacher_cache = TeacherCache.from_argument(value)

    @property
    def teacher_dtype(self) -> str | None:
        return self._teacher_dtype

    @teacher_dtype.setter
    def teacher_dtype(self, value: str | None) -> None:
        dtypes = None, "bfloat16", "float16", "int8"
        self._teacher_dtype = check_choice("teacher_dtype", value, dtypes)

    @property
    def output_names(self) -> list[str] | None:
        return getattr(self.student, "output_names", None)

    @property
    def metrics(self) -> list[keras.Metric]:
        tracker = [self._plan.objective.tracker] if self._plan else []
        return tracker + Compiled(self).metrics

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        self._see_inputs(inputs)
        return self._student_pipeline()(inputs, training)

    def compile(
        self,
        optimizer: keras.Optimizer | str | None = "rmsprop",
        loss: Tree = None,
        loss_weights: Tree = None,
        metrics: Tree = None,
        weighted_metrics: Tree = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        """As `keras.Model.compile`. `loss` is the loss on the labels, and may be left out."""
        Compiled(self).forget()
        if jit_compile == "auto" and self.student.compiled and not self.student.jit_compile:
            jit_compile = False  # As the student would run alone.
        with self.distribute_strategy.scope():
            super().compile(
                optimizer,
                loss,
                loss_weights,
                metrics,
                weighted_metrics,
                run_eagerly,
                steps_per_execution,
                jit_compile,
                auto_scale_loss,
            )
        self._plan = None
        distribute.check(self.distribute_strategy, {"optimizer": self.optimizer})

    def fit(
        self,
        x: Tree = None,
        y: Tree = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: str | int = "auto",
        callbacks: Sequence[Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Tree = None,
        shuffle: bool | str = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Tree = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
    ) -> History:
        """As `keras.Model.fit`. Labels are needed only for a compiled `loss` or `metrics`."""
        setup = self._setup()
        x, y, sample_weight, validation_data = with_text_as_tensors(
            (x, y, sample_weight, validation_data)
        )
        y, validation_data = arguments.with_labels(setup, y, sample_weight, validation_data)
        resample = None
        if isinstance(x, Generated) and y is None and not validation_split:
            # Keras would read it ahead, from the student as it was.
            x, batch_size, resample = x.prompts, x.batch_size, x.continued
        validates = validation_data is not None or bool(validation_split)
        with (
            stock_callbacks.for_fit(callbacks, setup, lambda: self._plan, self) as prepared,
            self._running("fit", callbacks, steps_per_epoch, validates, resample),
        ):
            return super().fit(
                x,
                y,
                batch_size,
                epochs,
                verbose,
                prepared,
                validation_split,
                validation_data,
                shuffle,
                class_weight,
                sample_weight,
                initial_epoch,
                steps_per_epoch,
                validation_steps,
                validation_batch_size,
                validation_freq,
            )

    def evaluate(
        self,
        x: Tree = None,
        y: Tree = None,
        batch_size: int | None = None,
        verbose: str | int = "auto",
        sample_weight: Tree = None,
        steps: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As `keras.Model.evaluate`. `return_dict=True` names the terms."""
        x, y, sample_weight = with_text_as_tensors((x, y, sample_weight))
        y, _ = arguments.with_labels(self._setup(), y, sample_weight)
        with self._running("evaluate", callbacks, steps):
            return super().evaluate(
                x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs
            )

    def predict(
        self,
        x: Tree,
        batch_size: int | None = None,
        verbose: str | int = "auto",
        steps: int | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> Tree:
        """As `keras.Model.predict`: the student's outputs, behind its preprocessing."""
        return super().predict(with_text_as_tensors(x), batch_size, verbose, steps, callbacks)

    def predict_on_batch(self, x: Tree) -> Tree:
        return super().predict_on_batch(with_text_as_tensors(x))

    def train_on_batch(
        self,
        x: Tree,
        y: Tree = None,
        sample_weight: Tree = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        batch = with_text_as_tensors((x, y, sample_weight))
        return super().train_on_batch(*batch, class_weight, return_dict)

    def test_on_batch(
        self, x: Tree, y: Tree = None, sample_weight: Tree = None, return_dict: bool = False
    ) -> Any:
        return super().test_on_batch(*with_text_as_tensors((x, y, sample_weight)), return_dict)

    def transform_batch(self, data: Tree, training: bool) -> Tree:
        """Override this to change each batch before both models see it. The cache stays on.

        It is traced as a step is, so it works on tensors.

        Args:
            data: `(x,)`, `(x, y)` or `(x, y, sample_weight)`.
            training: False for validation and `evaluate`.

        Returns:
            The batch to use, as such a tuple.

        Example:

        ```python
        class Rounding(kd.Distiller):
            def transform_batch(self, data, training):
                x, y = data
                return keras.ops.round(x, 1), y


        distiller = Rounding(teacher, student)
        distiller.compile("adam", loss)
        distiller.fit(x, y)
        ```
        """
        return data

    def train_step(self, data: Tree) -> Logs:
        """One update on a batch. Called or overridden, it runs the teacher with no cache."""
        plan, feed = self._plan_and_feed(data, training=True)
        return plan.train_step(feed)

    def test_step(self, data: Tree) -> Logs:
        """`train_step` without the update."""
        plan, feed = self._plan_and_feed(data, training=False)
        return plan.test_step(feed)

    def summary(self, x: Tree = None, print_fn: Callable[[str], Any] = print) -> None:
        """Prints both models' sizes, and each loss with its taps, shapes, adapter and weight.

        Args:
            x: A batch of input. Before the first step, it gives the shapes for a student that
                declares no inputs, or where there is preprocessing.
            print_fn: Gets the text.
        """
        print_fn(describe(self._setup(), self._plan, x))

    def export(
        self,
        filepath: str | os.PathLike,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Tree = None,
        *,
        quantize: str | None = None,
        data: Tree = None,
        **kwargs: Any,
    ) -> None:
        """Exports what `predict` computes: the student, behind its preprocessing if it has any.

        The file is loaded in its own runtime and compared with `predict`. If it fails, this
        raises, and what was at `filepath` stays. `distiller.student.export` gives the bare
        student, unchecked.

        Args:
            filepath: Where to write.
            format: `"tf_saved_model"`, `"litert"` or `"onnx"`.
            verbose: Whether to print what the check found. By default it does.
            input_signature: As in Keras. By default the file takes the student's inputs, or with
                preprocessing, inputs like those that the Distiller has seen.
            quantize: `"int8"` for integer kernels throughout, in LiteRT or ONNX. The inputs and
                outputs keep their types.
            data: Arrays or any data source, to calibrate and check the file on. By default it is
                checked on a few rows that the Distiller has seen.
            **kwargs: For `keras.Model.export`.

        Example:

        ```python
        distiller.export("student.tflite", format="litert", quantize="int8", data=x)
        ```
        """
        agreement = self._plan.objective.agreement if self._plan else None
        file = filepath, format, verbose is None or verbose, input_signature
        export(self._setup(), agreement, *file, quantize, data, kwargs)

    def save(
        self,
        filepath: str | os.PathLike,
        overwrite: bool = True,
        zipped: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.save`, with both models. A kill leaves the last good file."""
        atomic = overwrite and str(filepath).endswith(".keras")
        original = self._teacher
        if share_layers(self._setup().layers):
            self._teacher = original.separate_copy()
        try:
            with distribute.destination(filepath, self.distribute_strategy, atomic) as path:
                super().save(path, overwrite, zipped, **kwargs)
        finally:
            self._teacher = original
        distribute.wait_for_workers(self.distribute_strategy)

    def save_weights(
        self,
        filepath: str | os.PathLike,
        overwrite: bool = True,
        max_shard_size: float | None = None,
    ) -> None:
        """As `keras.Model.save_weights`, with both models. A kill leaves the last good file."""
        with distribute.destination(filepath, self.distribute_strategy, overwrite) as path:
            super().save_weights(path, overwrite, max_shard_size)

    def load_weights(
        self, filepath: str | os.PathLike, skip_mismatch: bool = False, **kwargs: Any
    ) -> None:
        """As `keras.Model.load_weights`. If the file does not fit, no weight changes."""
        with saving.undone_on_error(self._setup()):
            super().load_weights(filepath, skip_mismatch, **kwargs)

    def get_config(self) -> dict[str, Any]:
        parts = {name: serialize_keras_object(getattr(self, name)) for name in _SERIALIZED}
        return {"name": self.name, "trainable": self.trainable, **parts}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        parts = {name: deserialize_keras_object(config[name]) for name in _SERIALIZED}
        return cls(**config | parts)

    # Keras calls the methods from here on.

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**deserialize_keras_object(config))

    def save_assets(self, folder: str) -> None:
        check_loadable(self.name, self._setup().layers)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        saving.write_state(self._setup(), store)

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        saving.read_state(self._setup(), store)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:
            self.train_function: Loop | None = self._loop("train_step", training=True)

    def make_test_function(self, force: bool = False) -> None:
        if self.test_function is None or force:
            self.test_function: Loop | None = self._loop("test_step", training=False)

    def make_predict_function(self, force: bool = False) -> None:
        if self.distribute_strategy.num_replicas_in_sync == 1 and not self.jit_compile:
            super().make_predict_function(force)
        elif self.predict_function is None or force:
            xla = self.jit_compile and not self._student_pipeline().preprocesses
            self.predict_function: Callable | None = distribute.predict_function(self, xla)

    def reset_metrics(self) -> None:
        # Keras calls this before every pass over data, which is when callbacks have just run.
        super().reset_metrics()
        self._between_passes()

    @before_callbacks
    def _see_data(self, data: EpochData) -> None:
        if self._run.kind == "fit":
            self._data.order(data, self.distribute_strategy, lambda: self._auto_weights.steps)
        elif distribute.is_distributed(data.dataset):
            data.rebuild(functools.partial(distribute.kept_on_host, self.distribute_strategy))
        repairs.slice_arrays_untuned(data)
        spec = distribute.local_spec(data.dataset.element_spec)
        x_spec = unpack_x_y_sample_weight(spec)[0]
        transform = self._transformed(self._run.kind == "fit")
        if self._overrides("transform_batch"):
            with self.distribute_strategy.scope():
                x_spec = traced_spec(transform, spec)[0]
        if self._run.resample:  # These are only the prompts.
            return
        self._see_inputs(x_spec)
        setup = self._setup()
        # `BackupAndRestore` builds the optimizer before the first batch: it must see all weights.
        if self._plan is None and setup.lacks_weights:
            if setup.can_build_on(x_spec):
                setup.build(x_spec)
            elif self._run.may_resume and setup.teacher.needs_rows:
                first = setup.strategy.experimental_local_results(next(iter(data.dataset)))[0]
                setup.build_on(transform(first)[0])

    def _see_inputs(self, x: Tree) -> None:
        if not isinstance(x, Ready):
            self._data.see_inputs(self._student_pipeline().visible(x))

    def _student_pipeline(self) -> Pipeline:
        return Pipeline(self.student, self.student_preprocessing, self._teacher.stored_keys)

    def _setup(self) -> Setup:
        return Setup(
            teacher=self._teacher,
            student=self._student_pipeline(),
            losses=list(self.distillation_losses),
            alpha=self.student_loss_weight,
            auto_weights=self._auto_weights,
            cache=self.teacher_cache,
            data=self._data,
            teacher_dtype=self.teacher_dtype,
            compiled=Compiled(self),
            optimizer=self.optimizer,
            strategy=self.distribute_strategy,
            mode=distribute.Mode(self.run_eagerly, self.jit_compile),
            trainable_variables=lambda: self.trainable_variables,
            random_states=lambda: saving.random_states(self, self._teacher.saved_model),
            logs=self.get_metrics_result,
        )

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Distiller, method)

    def _transformed(self, training: bool) -> Callable[[Tree], Tree]:
        return lambda data: as_tensors(self.transform_batch(as_tensors(data), training))

    def _loop(self, step: str, training: bool) -> Loop:
        setup, transform = self._setup(), None
        if training and not setup.lacks_weights:
            setup.build_optimizer()  # `BackupAndRestore` would do it outside the strategy's scope.
        if self._overrides("transform_batch"):
            transform = for_each_on_host(self._transformed(training), setup.mode.eager)
        own_step = getattr(self, step) if self._overrides(step) else None
        steps = self.steps_per_execution
        return Loop(self._setup, self._plan_for, training, steps, own_step, transform)

    def _plan_for(self, first: Prepared, training: bool) -> TrainingPlan:
        """The plan for a pass that starts with this batch: the last one, if that still holds."""
        setup, thorough, self._recheck_teacher = self._setup(), self._recheck_teacher, False
        x, y, _ = unpack_x_y_sample_weight(batch := first.batch)
        if setup.compiled.needs_labels:
            arguments.check_labels(y if has_labels(y) else None, "the data")
        self._data.check_workers(setup.strategy, self._auto_weights.steps)
        self._see_inputs(first.teacher_x if isinstance(x, Ready) else x)
        if self._plan is None or not self._plan.holds_for(setup, batch, thorough):
            with setup.strategy.scope():
                self._plan = TrainingPlan(setup, first)
        self._plan.check(batch, training, evaluating=self._run.validates or not training)
        return self._plan

    def _plan_and_feed(self, data: Tree, training: bool) -> tuple[TrainingPlan, Feed]:
        """For a step that the user's code calls."""
        prepared = self._setup().prepare(as_tensors(data), training)
        feed = Feed(prepared.batch, None, getattr(data, "counted", None), prepared.teacher_x)
        if tf.executing_eagerly() and not isinstance(data, ReplicaBatch):
            self._plan_for(prepared, training)
        if self._plan is None:
            raise RuntimeError(
                "The Distiller checks its models on a real batch first. Call `test_on_batch` once "
                "before tracing its steps in your own `tf.function`."
            )
        if training and self._auto_weights.unset and not isinstance(data, ReplicaBatch):
            raise RuntimeError(
                'A `weight="auto"` is not set yet. Call `train_on_batch` once before you call '
                "`train_step` yourself."
            )
        return self._plan, feed

    def _between_passes(self) -> None:
        if self._plan:
            self._plan.end_pass(whole=self._run.kind != "one step")
        for loop in self.train_function, self.test_function:
            if isinstance(loop, Loop):
                loop.begin_pass(self._run)

    @contextlib.contextmanager
    def _running(
        self,
        kind: Literal["fit", "evaluate"],
        callbacks: Any,
        steps: int | None,
        validates: bool = False,
        resample: Callable[[Tree], Tree] | None = None,
    ) -> Iterator[None]:
        outer, hooked = self._run, stock_callbacks.any_run_between_steps(callbacks)
        if outer.kind == "one step":  # Not the validation inside a `fit`.
            self._recheck_teacher = True
            if self._plan:
                self._plan.expect_new_data()
        may_resume = stock_callbacks.any_restores(callbacks)
        self._run = Run(hooked, steps or math.inf, kind, validates, may_resume, resample)
        try:
            yield
        finally:
            self._between_passes()
            self._run = outer
            self._between_passes()
