"""What a model offers to the losses."""

import os
from collections.abc import Callable

import tensorflow as tf

from keras_kd.common.batches import as_tensors
from keras_kd.common.specs import any_batch_like, holds_strings
from keras_kd.common.strings import with_text_as_tensors
from keras_kd.common.tables import printable
from keras_kd.common.types import Shape, Tree
from keras_kd.probing import taps
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.teachers.external import kinds


class TapList(dict[str, Shape]):
    """Prints one tap to a line."""

    def __repr__(self) -> str:
        width = max(map(len, map(printable, self)), default=0)
        return "\n".join(f"{printable(tap):{width}}  {shape}" for tap, shape in self.items())


def list_taps(model: kinds.AnyModel | str | os.PathLike | Callable, x: Tree = None) -> TapList:
    """Maps each tap that `model` offers to its shape.

    Args:
        model: A Keras model, or anything else that can be a teacher.
        x: A batch of input, which for a KerasHub task may be text. Needed only where the model
            does not declare its inputs.

    Example:

    ```python
    print(kd.list_taps(teacher))  # Such as: backbone/stage2  (None, 4, 4, 6)
    ```
    """
    given = kinds.as_teacher("model", model)
    model = kinds.model_of(given)
    x = taps.declared_inputs(model) if x is None else with_text_as_tensors(x)
    if x is None:
        raise ValueError(
            f"Model '{model.name}' does not declare its inputs. Pass a batch: "
            "`list_taps(model, x)`."
        )
    if kinds.externals(given):
        kinds.meet(given, *as_tensors((x,)))
    spec, shapes = any_batch_like(x), TapList()
    spec = Pipeline(model).input_spec(spec) if holds_strings(spec) else spec

    def survey(x: Tree) -> None:
        shapes.update({tap: tuple(tensor.shape) for tap, tensor in taps.offered(model, x).items()})

    taps.build(model, spec)
    tf.function(survey, autograph=False).get_concrete_function(spec)
    return shapes
