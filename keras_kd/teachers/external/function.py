"""A Python function as the teacher."""

import uuid
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.rows import take_rows
from keras_kd.common.strings import decoded
from keras_kd.common.types import Tensor, Tree
from keras_kd.teachers.external.hosted import Hosted
from keras_kd.teachers.trials import answers_match

_SAMPLED_VALUES = 4096  # Of each answer, which for a language model takes hundreds of MB.


class _Witness(NamedTuple):
    """What a function once answered."""

    inputs: Tree
    sample: list[Tensor]
    version: str | int | None


@keras.saving.register_keras_serializable("keras_kd")
class Function(Hosted):
    """Any Python function as a teacher: a PyTorch model, boosted trees, a service.

    A bare function does as well, unless you need one of the options. It may be called from another
    thread, and on a few rows of a batch: the cache checks that its answers repeat, and that each
    row's are its own.

    A saved Distiller does not hold the function. After loading one, set
    `distiller.teacher.function` before you train on.

    Args:
        function: Gets the batch's `x` as NumPy arrays, with text as `str`. Returns an array or a
            PyTorch tensor with a row for each example, or a dict of them whose keys are taps.
            The key `"logits"` is its output.
        version: Names its answers in a `teacher_cache` folder, which needs one. Give another
            whenever they change.
        data_format: `"channels_first"` where its maps are laid out as PyTorch's are.
        name: For messages, and for taps into an `Ensemble`. By default the function's own.

    Example:

    ```python
    def answers(images):
        return {"logits": teacher.predict_on_batch(images), "colour": images.mean(axis=(1, 2))}


    losses = [kd.losses.Blend(), kd.losses.Hint("colour", "pooled")]
    function = kd.teachers.Function(answers, version="1")
    distiller = kd.Distiller(function, student, losses, teacher_cache="teacher_cache")
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    is_opaque = True

    def __init__(
        self,
        function: Callable[[Any], Any],
        version: str | int | None = None,
        *,
        data_format: str | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"`function` must be callable. Received: function={function!r}")
        if not isinstance(version, str | int | None):
            raise TypeError(
                f"`version` must be a string or an integer. Received: version={version!r}"
            )
        super().__init__(data_format)
        self.function, self.version = function, version
        self.name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
        self._unique = uuid.uuid4().hex
        self._witness: _Witness | None = None
        self._belied: set[str | int | None] = {None}  # Versions that say nothing of the answers.

    def identity(self) -> str:
        """Asks it again about a few rows, which is all that can show a change."""
        if last := self._witness:
            self._witness = now = self._witness_of(last.inputs)
            tolerance = 3e-3 if self.is_half_precision else 1e-5
            if now.version == last.version and answers_match(last.sample, now.sample, tolerance):
                self._witness = last  # Or small changes could add up unseen.
            else:
                self._unique = uuid.uuid4().hex
                self._belie(last.version)
        return self._unique if self.version in self._belied else f"{self.name!r} {self.version!r}"

    def meet(self, inputs: Tree) -> None:
        super().meet(inputs)
        self._witness = self._witness or self._witness_of(take_rows(inputs, slice(2)))

    def __call__(self, x: Tree) -> Any:
        return self.function(tree.map_structure(decoded, x, none_is_leaf=False))

    def get_config(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("version", "data_format", "name")}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        def missing(_: Tree) -> None:
            raise ValueError(
                f"The teacher '{config['name']}' is a Python function, which no file holds. Give "
                "it again: `distiller.teacher.function = ...`, or in an ensemble "
                "`ensemble.members[i].function = ...`."
            )

        return cls(missing, **config)

    def _witness_of(self, inputs: Tree) -> _Witness:
        flat = [tf.reshape(x, [-1]) for x in tree.flatten(self.consult(inputs))]
        return _Witness(inputs, [x[:: len(x) // _SAMPLED_VALUES + 1] for x in flat], self.version)

    def _belie(self, version: str | int | None) -> None:
        if version == self.version and version not in self._belied:
            self._belied.add(version)
            warnings.warn(
                f"The teacher '{self.name}' gives other answers than before, so those of "
                f"version={version!r} are no longer used. Give it a new `version`.",
                stacklevel=2,
            )
