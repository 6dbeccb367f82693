"""Run a Keras model once, and read its outputs and taps."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Self

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.private_api import attach_mask
from keras_kd.common.repairs import follow_masks
from keras_kd.common.specs import spec_of
from keras_kd.common.types import Tap, Tensor, Tree
from keras_kd.probing import heads, projection, taps
from keras_kd.probing.channel_order import follow_channel_order
from keras_kd.probing.heads import Head
from keras_kd.probing.noise import random_activations
from keras_kd.probing.padding import PaddingInputs
from keras_kd.probing.patches import grid_of
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.projection import Projected, follow_projections
from keras_kd.probing.records import TapInfo, TapTable, TapValue, TapValues
from keras_kd.probing.tasks import compiled_task
from keras_kd.probing.votes import votes_of


class ModelPass:
    """One forward pass. It has the model's `outputs`, and the `values` at them and at the taps.

    Without the `table` of an earlier pass it must be traced, since only a graph shows the heads
    and where each tap comes from.
    """

    def __init__(
        self,
        model: keras.Model,
        inputs: Tree,
        wanted: Collection[str | int],
        training: bool,
        table: TapTable | None,
    ) -> None:
        with (
            follow_masks(model) as find_mask,
            follow_channel_order(model) as channels_first,
            follow_projections(model) as self._projected,
        ):
            self.outputs, tapped, self._matches = taps.record(model, inputs, wanted, training)
        found = dict(enumerate(tree.flatten(self.outputs))) | tapped
        self.tensors = {tap: tensor for tap, tensor in found.items() if tf.is_tensor(tensor)}
        self._model, self._channels_first = model, channels_first
        self._padding: dict[str | int, str | None] = {}
        self.values: dict[str, TapValue] = {}
        given = PaddingInputs(inputs, model)
        for tap, tensor in self.tensors.items():
            mask, name = find_mask(tensor), None
            if table and tap in table.by_tap:
                name = table.by_tap[tap].padding
            elif isinstance(tensor, tf.Tensor) and tensor.shape.rank == 3 + _is_attention(tensor):
                name = given.name_for(tensor, tensor.shape[2 if channels_first(tensor) else 1])
            if name:
                mask = given.mask(name) if mask is None else given.mask(name) & tf.cast(mask, bool)
            if mask is not None and isinstance(tap, int):
                attach_mask(tensor, mask)  # For the label loss and the metrics.
            value, wide = _value(tensor, mask), self._wide_head(tensor)
            self._padding[tap] = name
            self.values[repr(tap)] = value._replace(hidden=wide.hidden()) if wide else value

    def describe(self, role: str) -> TapTable:
        """What holds in every pass."""
        names = taps.output_names(self._model, self.outputs)
        positions = {id(output): index for index, output in enumerate(tree.flatten(self.outputs))}
        infos = {}
        for tap, tensor in self.tensors.items():
            values, _, mask, *_ = self.values[repr(tap)]
            votes = votes_of(values)
            if values.shape.rank is None:
                raise ValueError(
                    f"The rank of the {role}'s tap {tap!r} is unknown. "
                    "Give the tensor a shape with `tf.ensure_shape`."
                )
            squeezed = values.shape.rank == (1 if mask is None else mask.shape.rank)
            info = TapInfo(
                key=repr(tap),
                name=names[tap] if isinstance(tap, int) else tap,
                raw_shape=tuple(values.shape),
                channel_axis=None if squeezed else 1 if self._channels_first(tensor) else -1,
                head=heads.head_from_graph(values),
                masked=mask is not None,
                output_index=positions.get(id(tensor)),
                votes=votes._replace(logits=None) if votes else None,
                padding=self._padding[tap],
                is_top_k=getattr(self._model, "gives_top_k", False),
                is_attention=_is_attention(tensor),
                grid=grid_of(values) if values.shape.rank == 3 and mask is None else None,
            )
            info = dataclasses.replace(info, compiled_task=compiled_task(self._model, info))
            infos[tap] = self._with_projection(info, tensor)
        # A tap on an output's own layer is that output.
        by_tap = {
            tap: info if info.output_index is None else infos[info.output_index]
            for tap, info in infos.items()
        }
        return TapTable(role, by_tap, spec_of(self.outputs), self._matches)

    def _wide_head(self, tensor: Tensor) -> Projected | None:
        projected = self._projected(tensor)
        return projected if projected and tensor.shape[-1] >= projection.WIDE else None

    def _with_projection(self, info: TapInfo, tensor: Tensor) -> TapInfo:
        projected, wide = self._projected(tensor), self._wide_head(tensor)
        is_vocabulary = bool(projected and projected.projection.is_vocabulary)
        info = dataclasses.replace(info, is_vocabulary=is_vocabulary)
        if not wide:
            return info
        return dataclasses.replace(
            info,
            projection=wide.projection,
            head=Head.LINEAR
            if info.head is Head.UNKNOWN and wide.projection.is_linear
            else info.head,
            compiled_task=info.compiled_task or ("softmax" if is_vocabulary else None),
        )


# Runs the pass that it is given, in a setting of its own.
type Wrapper = Callable[[Callable[[], ModelPass]], ModelPass]


@dataclasses.dataclass(frozen=True)
class ModelProbe:
    """A model's taps, and the pass that reads them."""

    pipeline: Pipeline
    wanted: tuple[str | int, ...]
    table: TapTable
    input_spec: Tree
    traced: tf.types.experimental.PolymorphicFunction  # The pass that found `table`.

    @classmethod
    def trace(
        cls,
        role: str,
        pipeline: Pipeline,
        wanted: Iterable[Tap],
        x_spec: Tree,
        training: bool = False,
        wrapper: Wrapper = lambda run: run(),
    ) -> Self:
        """Builds the model for batches like `x_spec`, and finds its taps."""
        named = tuple(tap for tap in dict.fromkeys(wanted) if tap is not None)
        tables: list[TapTable] = []

        @tf.function(autograph=False)
        def traced(inputs: Tree) -> TapValues:
            table = next(iter(tables), None)
            result = wrapper(lambda: ModelPass(pipeline.model, inputs, named, training, table))
            if not tables:
                tables.append(result.describe(role))
            return result.values

        spec = pipeline.input_spec(x_spec)
        try:
            taps.build(pipeline.model, spec)
            traced.get_concrete_function(spec)
        except (KeyError, TypeError, ValueError) as error:
            if role in ("teacher", "student") and not isinstance(error, taps.TapError):
                shapes = tree.map_structure(lambda x: str(x.shape), spec, none_is_leaf=False)
                error.add_note(
                    f"This is the {role}, on inputs of shape {shapes}. If it needs another size, "
                    f"type or set of keys, pass `{role}_preprocessing`."
                )
            raise
        return cls(pipeline, named, tables[0], spec, traced)

    def run(self, inputs: Tree, training: bool) -> ModelPass:
        """One pass on inputs that are preprocessed already."""
        return ModelPass(self.pipeline.model, inputs, self.wanted, training, self.table)

    def with_heads_from_values(self, x: Tree, keys: Collection[str], trained: bool) -> Self:
        """Runs the model on real rows, if the graph left the head of one of these taps open.

        Args:
            x: A batch.
            keys: Of the taps.
            trained: Whether the model's values say anything of its head. Those of a new model
                may lie within [0, 1] by chance.
        """
        infos = self.table.by_tap
        unknown = [t for t, info in infos.items() if info.key in keys and info.head is Head.UNKNOWN]
        if not unknown:
            return self

        @functools.cache
        def values(random: bool) -> TapValues:
            with keras.StatelessScope():
                inputs = self.pipeline.inputs(x)
            with random_activations(self.pipeline.model) if random else keras.StatelessScope():
                return self.run(inputs, training=False).values

        def recognised(info: TapInfo) -> TapInfo:
            if info.key not in values(random=False):  # An output that only training gives.
                return info
            real = values(random=False)[info.key].values
            head, axis = heads.head_from_values(real, info.channel_axis)
            if head is not Head.LINEAR and not (head is Head.SOFTMAX and _varies(real)):
                noisy = values(random=True)[info.key].values
                built_in = heads.head_from_values(noisy, info.channel_axis)
                if built_in[0] is Head.LINEAR or not (trained or _varies(noisy)):
                    head, axis = Head.LINEAR, info.channel_axis
                elif not trained:
                    head, axis = built_in
            return dataclasses.replace(
                info,
                head=head,
                channel_axis=axis,
                head_is_guessed=trained and head is not Head.LINEAR,
            )

        by_tap = {**infos, **{tap: recognised(infos[tap]) for tap in unknown}}
        return dataclasses.replace(self, table=dataclasses.replace(self.table, by_tap=by_tap))


def _is_attention(tensor: Tensor) -> bool:
    return getattr(tensor, "is_attention", False)


def _varies(values: Tensor) -> bool:
    """Whether the values are more than a constant, as those of a head of zeros would be."""
    return len(np.unique(tf.cast(values, tf.float32))) > 1 or tf.size(values) == 1


def _value(tensor: Tensor, mask: Tensor | None) -> TapValue:
    if isinstance(tensor, tf.RaggedTensor):
        mask = tf.sequence_mask(tensor.row_lengths()) if tensor.shape.rank > 2 else None
        tensor = tensor.to_tensor()
    elif isinstance(tensor, tf.SparseTensor):
        tensor = tf.sparse.to_dense(tensor)
    votes = votes_of(tensor)
    return TapValue(tensor, heads.exact_logits(tensor), mask, votes.logits if votes else None)
