"""The model that trains a student on a teacher."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.saving import deserialize_keras_object, serialize_keras_object
from keras.utils import unpack_x_y_sample_weight

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.checks import check_choice
from keras_kd.common.interception import all_layers
from keras_kd.common.types import Tensor, Tree
from keras_kd.losses import DistillationLoss
from keras_kd.objective.auto_weights import AutoWeights
from keras_kd.probing.preprocessing import own_preprocessor, preprocess
from keras_kd.shipping.summary import describe
from keras_kd.teachers.cache.store import TeacherCache
from keras_kd.teachers.keras_model import NoTeacher
from keras_kd.training import arguments
from keras_kd.training.best_epochs import FormulaWatch
from keras_kd.training.freezing import unchanged
from keras_kd.training.loop import Batch
from keras_kd.training.plan import Side
from keras_kd.training.saving import StoredModel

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
class Distiller(StoredModel):
    """Trains `student`, in place, on the labels and on what `teacher` knows.

    ```
    loss = alpha * label loss + (1 - alpha) * sum(weight * term) + the student's regularisers
    ```

    `compile`, `fit`, `evaluate` and `predict` keep their Keras meaning. With no `loss` compiled,
    alpha is 0 and no labels are needed. After changing a setting, compile again.

    Args:
        teacher: Any Keras model. It runs with `training=False` and is never changed. `None`,
            with `distillation_losses=[]`, trains on the labels alone.
        student: The model to train.
        distillation_losses: One loss from `kd.losses`, or a list. By default `Blend()`.
        student_loss_weight: Alpha, a number or a Keras schedule.
        teacher_preprocessing: A function or layer from the batch's `x` to the teacher's input.
            By default a KerasHub task's own `preprocessor`, and otherwise none.
        student_preprocessing: Likewise for the student. Neither is exported.
        teacher_cache: `"auto"` remembers the teacher's answers in memory, a folder also keeps
            them for later runs, and `False` does neither. A `kd.TeacherCache` sets the limit.
        teacher_dtype: `"bfloat16"` or `"float16"` runs the teacher in that precision, which is
            faster where the hardware supports it and changes the targets slightly.
    """

    def __init__(
        self,
        teacher: keras.Model | None,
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
        arguments.check_models(teacher, student)
        arguments.check_nothing_shared(teacher, student)
        arguments.check_preprocessing("teacher_preprocessing", teacher_preprocessing)
        arguments.check_preprocessing("student_preprocessing", student_preprocessing)
        # `compile` decides on loss scaling from this model's own policy.
        half = any(layer.compute_dtype == "float16" for layer in all_layers(student))
        policy = "mixed_float16" if half else "float32"
        super().__init__(name=name, dtype=policy, autocast=False, **kwargs)
        self.supports_masking = True
        self.student = student
        # The student's own applies anyway, and Keras cannot load a layer that two parts hold.
        own = student_preprocessing is own_preprocessor(student)
        self.student_preprocessing = None if own else student_preprocessing
        self.distillation_losses = arguments.named_losses(distillation_losses, teacher)
        self._auto_weights = AutoWeights(self.distillation_losses)
        self._formula_watch = FormulaWatch(self._auto_weights)
        self.student_loss_weight = schedules.check(
            "student_loss_weight", student_loss_weight, "from 0 to 1", lambda a: 0 <= a <= 1
        )
        # Out of Keras's sight, or its weights and regularisers would count as this model's.
        self._teacher = Side(teacher, teacher_preprocessing)
        self.teacher_cache = TeacherCache.from_argument(teacher_cache)
        self.teacher_dtype = check_choice(
            "teacher_dtype", teacher_dtype, (None, "bfloat16", "float16")
        )
        distribute.check(self.distribute_strategy, {"teacher": teacher, "student": student})

    @property
    def teacher(self) -> keras.Model:
        return self._teacher.model

    @property
    def teacher_preprocessing(self) -> Callable | None:
        return self._teacher.preprocessing

    @property
    def output_names(self) -> list[str] | None:
        return getattr(self.student, "output_names", None)

    def call(self, inputs: Tree, training: bool = False) -> Tree:
        inputs = preprocess(self.student, self.student_preprocessing, inputs, training)
        return self.student(inputs, training=training)

    def train_step(self, data: Tree) -> dict[str, Tensor]:
        batch = self.with_targets(data, training=True)
        with unchanged(self.plan.idle_statistics), tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(tf.reduce_sum(self._forward(batch, training=True)))
        weights = self.plan.active(self.trainable_weights)
        distribute.apply(self.optimizer, tape.gradient(loss, weights), weights)
        distribute.average_statistics(self.student)
        return self.get_metrics_result()

    def test_step(self, data: Tree) -> dict[str, Tensor]:
        self._forward(self.with_targets(data, training=False), training=False)
        return self.get_metrics_result()

    def _forward(self, batch: Batch, training: bool) -> Tensor:
        """Runs the student once, updates the logs, and returns this replica's parts of the loss."""
        x, y, sample_weight = unpack_x_y_sample_weight(batch)
        inputs = self.plan.student.inputs(x, training)
        with distribute.own_added_losses(self.student):
            y_pred, readings = self.plan.student.read(inputs, training)
        regularisers = self.student.losses
        self.update_compiled_metrics(
            *distribute.counted_rows((y, y_pred, sample_weight), batch.share)
        )
        return self.plan.objective(
            readings,
            batch.targets,
            self.match_labels(y, y_pred, sample_weight),
            regularisers,
            sample_weight,
            step=0 if self.optimizer is None else tf.convert_to_tensor(self.optimizer.iterations),
            share=batch.share,
        )

    def summary(self, x: Tree = None, print_fn: Callable[[str], Any] = print) -> None:
        """Prints both models' sizes, and each loss with its taps, shapes, adapter and weight.

        Args:
            x: A batch of input. Before the first step, it gives the shapes for a student that
                declares no inputs, or where there is preprocessing.
            print_fn: Gets the text.
        """
        models = {"teacher": self.teacher, "student": self.student}
        parts = self.distillation_losses, self._auto_weights.values, self._known_terms(x)
        print_fn(describe(models, *parts, self.student_loss_weight))

    def _gradient_norms(self, data: Batch) -> dict[str, Tensor]:
        def forward() -> dict[str, Tensor]:
            batch = self.with_targets(data, training=True)
            return self.plan.objective.apart_from_auto(self._forward(batch, training=True))

        return self._auto_weights.measure(forward, self.student.trainable_weights)

    def get_config(self) -> dict[str, Any]:
        parts = {name: serialize_keras_object(getattr(self, name)) for name in _SERIALIZED}
        return {"name": self.name, "trainable": self.trainable, **parts}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Distiller":
        parts = {name: deserialize_keras_object(config[name]) for name in _SERIALIZED}
        return cls(**config | parts)
