"""The protocol that every distillation loss follows."""

import inspect
import itertools
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras

from keras_kd.common import schedules
from keras_kd.common.types import Tap, Tensor, Tree

type Weight = schedules.Schedulable | str  # The only string is "auto".


class DistillationLoss(keras.layers.Layer):
    """Compares a tensor of the student with one of the teacher. It never sees a model.

    Features arrive in float32 with their channels last. A subclass implements `call`, and may
    move the teacher's half of the work into `summarize`, whose result is cached.

    Args:
        teacher_layer: The teacher's tap, or a tuple of taps. `None` is the model's output. With
            a `*` it stands for a run of layers, which is paired evenly with the student's.
        student_layer: Likewise for the student.
        weight: The term's factor in the total loss: a number, a Keras schedule, or `"auto"`.
        name: The term's key in the logs. By default, the class's name in snake case.
        **kwargs: For `keras.Layer`.

    Example:

    ```python
    class AbsoluteError(kd.losses.DistillationLoss):
        def call(self, student, summary):
            return keras.ops.mean(keras.ops.abs(student - summary), axis=-1)


    distiller = kd.Distiller(teacher, student, AbsoluteError())
    distiller.compile("adam")
    distiller.fit(x)
    ```
    """

    # Arguments that are saved as they are now, should the attribute have been set since.
    settings: ClassVar[tuple[str, ...]] = ("name", "weight")
    # Whether `call` needs the rows of all replicas, and a `mask` of those that count.
    compares_rows: ClassVar[bool] = False

    def __init__(
        self,
        teacher_layer: Tap | Sequence[Tap] = None,
        student_layer: Tap | Sequence[Tap] = None,
        *,
        weight: Weight = 1.0,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        # Keras would number the default name, and `monitor="soft_target"` would then stop
        # working the second time that a notebook cell ran.
        name = name or _snake_case(type(self).__name__)
        super().__init__(name=name, **{**kwargs, "dtype": "float32"})
        self.supports_masking = True
        self.teacher_layer = _check_taps("teacher_layer", teacher_layer)
        self.student_layer = _check_taps("student_layer", student_layer)
        if not (isinstance(weight, str) and weight == "auto"):
            weight = schedules.check_weight("weight", weight, allowed='of at least 0, "auto"')
        self.weight = weight

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        loss = super().__new__(cls, *args, **kwargs)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        object.__setattr__(loss, "_arguments", dict(zip(names, args, strict=False)) | kwargs)
        return loss

    vars(__new__)["__wrapped__"] = __init__  # So that `help` shows the real signature.

    def summarize(self, teacher: Tree) -> Tree:
        """The teacher's half of the loss, which the Distiller may cache.

        It must use no weights and no randomness, and treat each row by itself.

        Args:
            teacher: The feature at `teacher_layer`, or a tuple of them.

        Returns:
            Any nesting of tensors whose first axis is the batch.
        """
        return teacher

    def call(self, student: Tree, summary: Tree) -> Tensor:
        """Returns one value for each example or position, unreduced and unweighted.

        An override may also take `step`, the number of optimizer updates so far; `mask`, which
        is true at the positions that are not padding; and `labels`, the class numbers where the
        student's tap is an output with a compiled loss. The last two may be `None`. Whatever does
        not count has been set to zero in both models' features.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement `call`.")

    @property
    def has_scheduled_formula(self) -> bool:
        """Whether a schedule changes the term itself, and not just its weight."""
        names = set(self.settings) - {"weight"}
        return any(schedules.is_schedule(getattr(self, name)) for name in names)

    def check_batch_size(self, rows: int) -> None:
        """Raises, before training, if the loss cannot take global batches of this size."""

    def for_pairs(self, count: int) -> list[Self]:
        """This loss and its twins: one for each pair of layers, with an adapter of its own."""
        if count > 1 and not hasattr(self, "twins"):
            self.twins = [self.from_config(self.get_config()) for _ in range(count - 1)]
        twins = getattr(self, "twins", [])[: count - 1]
        for twin, name in itertools.product(twins, self.settings):
            setattr(twin, name, getattr(self, name))
        return [self, *twins]

    def get_build_config(self) -> dict[str, Any] | None:
        own, twins = super().get_build_config(), getattr(self, "twins", [])
        return own | {"twins": [x.get_build_config() for x in twins]} if own and twins else own

    def build_from_config(self, config: dict[str, Any]) -> None:
        twins = config.get("twins", [])
        for twin, own in zip(self.for_pairs(1 + len(twins))[1:], twins, strict=True):
            twin.build_from_config(own or {})
        super().build_from_config({key: x for key, x in config.items() if key != "twins"})

    def get_config(self) -> dict[str, Any]:
        """The arguments that the loss was made with, so a subclass needs no `get_config`."""
        settings = {name: getattr(self, name) for name in self.settings}
        parameters = inspect.signature(type(self).__init__).parameters
        if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
            settings = {name: value for name, value in settings.items() if name in parameters}
        return keras.saving.serialize_keras_object(self._arguments | settings)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{k: keras.saving.deserialize_keras_object(v) for k, v in config.items()})


def _check_taps(name: str, value: Any) -> Tap | tuple[Tap, ...]:
    taps = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not taps or not all(isinstance(tap, str | int | None) for tap in taps):
        raise ValueError(
            f"`{name}` must be a layer's name or path, an output's name or position, or None for "
            f"the model's output. Received: {name}={value!r}"
        )
    return taps if isinstance(value, list | tuple) else value


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
