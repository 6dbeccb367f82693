"""One traced pass of a model, as steps with their channels and their multiply-adds."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.interception import all_layers
from keras_kd.common.private_api import sublayers
from keras_kd.common.specs import any_batch_like
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing import taps
from keras_kd.students.channels import Axes, Axis, Groups, Ties
from keras_kd.students.layer_rules import Call, Rule, rule_for
from keras_kd.students.operations import (
    OPERATION_RULES,
    SHAPE_ONLY,
    SOURCES,
    TOLD_SIZES,
    DependsOnData,
    blank,
    multiply_adds,
)
from keras_kd.students.readers import is_lookup
from keras_kd.students.tracing import LayerCall, trace_calls


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """An operation, or the call of a layer whose rule stands for all of its operations."""

    index: int
    kind: str  # The operation's type, or "layer".
    call: LayerCall  # The innermost.
    inputs: list[Step]
    owners: list[keras.Layer]  # Of the weights that it reads.
    live: bool  # Whether its result depends on the data.
    outputs: list[Tensor]


class Work(NamedTuple):
    """Multiply-adds for one row, which are proportional to the sizes of some axes."""

    step: int
    amount: int
    axes: Sequence[Axis]


class ChannelGraph:
    """Follows every channel through a model.

    Args:
        model: Any Keras model.
        row: One row of its input, for which costs are counted.
        is_closed: For a model that is to be built anew: whether a layer that has no rule must be
            left whole. By default all layers are looked into.
    """

    def __init__(
        self,
        model: keras.Model,
        row: Tree,
        is_closed: Callable[[LayerCall], bool] | None = None,
    ) -> None:
        taps.build(model, any_batch_like(row))
        self.model, self.rules = model, {x: r for x in all_layers(model) if (r := rule_for(x))}
        self.steps: list[Step] = []
        self.work: list[Work] = []
        self.left_whole: dict[keras.Layer, None] = {}  # Unknown layers that hold channels back.
        self.closed: set[keras.Layer] = set()  # Those that `is_closed` names, and all inside.
        self._is_closed, self._ties = is_closed, Ties()
        self._axes: dict[int, Axes] = {}  # By the tensor's `id`, as is the next.
        self._makers: dict[int, Step] = {}
        leaves = {layer for layer, rule in self.rules.items() if rule.whole}
        with distribute.as_only_replica():
            self._trace, self.calls = trace_calls(model, row, leaves)
            self._follow()
        self.groups: Groups = self._ties.groups()

    @property
    def outputs(self) -> list[Tensor]:
        return self.calls[0].outputs

    @property
    def cost(self) -> int:
        return sum(work.amount for work in self.work)

    @functools.cached_property
    def first_calls(self) -> dict[keras.Layer, LayerCall]:
        """In the order in which they run. For an embedding that is a head too, the head's."""
        first: dict[keras.Layer, LayerCall] = {}
        for call in self.calls:
            has_kernel = self._is_whole(call) and self.rules[call.layer].readers
            if not (has_kernel and is_lookup(call.layer, call.options)):
                first.setdefault(call.layer, call)
        return first

    @functools.cached_property
    def heads(self) -> set[keras.Layer]:
        """The layers with a kernel that make an output, with no other such layer or sum between."""
        found: set[keras.Layer] = set()
        waiting = {step for x in self.outputs if (step := self.maker(x))}
        seen: set[Step] = set()
        while waiting:
            seen.add(step := waiting.pop())
            sources = [source for source in step.inputs if source.live]
            if step.kind == "layer":
                found.add(step.call.layer)
            elif len(sources) == 1 or not step.kind.startswith("Add"):
                waiting |= set(sources) - seen
        return found

    def axes(self, tensor: Tensor) -> Axes:
        return self._axes.get(id(tensor)) or blank(tensor)

    def weight_axes(self, weight: keras.Variable) -> Axes:
        return self._ties.weights.get(id(weight), (weight, (None,) * weight.ndim))[1]

    def maker(self, tensor: Tensor) -> Step | None:
        return self._makers.get(id(tensor))

    def weights_of(self, layer: keras.Layer) -> list[keras.Variable]:
        """Those that count as its own, and not as those of a layer inside it."""
        rule = self.rules.get(layer)
        inner = [] if rule and rule.whole else [x.weights for x in sublayers(layer)]
        taken = set(map(id, tree.flatten(inner)))
        return [weight for weight in layer.weights if id(weight) not in taken]

    def _is_whole(self, call: LayerCall) -> bool:
        return call.layer in self.rules and self.rules[call.layer].whole

    def _follow(self) -> None:
        operations = self._trace.graph.get_operations()
        handles = self._weights_by_handle()
        for tensor in self.calls[0].inputs:
            self._add_step("input", self.calls[0], [], [], [tensor], live=True)
        stack: list[LayerCall] = []
        waiting, index = collections.deque(self.calls), self.calls[0].start
        while waiting or stack:
            inside = stack[-1] if stack else None
            if waiting and waiting[0].start <= index and waiting[0].parent is inside:
                stack.append(call := waiting.popleft())
                if self._is_whole(call):
                    self._follow_layer(call)
                    index = call.end
            elif stack[-1].end <= index:
                self._leave(stack.pop())
            else:
                self._follow_operation(operations[index], stack[-1], handles)
                index += 1

    def _weights_by_handle(self) -> dict[int, tuple[keras.Variable, keras.Layer]]:
        owned = {
            id(weight.value.handle): (weight, layer)
            for layer in [self.model, *all_layers(self.model)]
            for weight in self.weights_of(layer)
        }
        captures = self._trace.graph.captures
        return {
            id(inside): owned[id(outside)] for outside, inside in captures if id(outside) in owned
        }

    def _connect(self, rule: Rule, call: LayerCall) -> list[Axes]:
        def spend(amount: int, axes: Sequence[Axis]) -> None:
            self.work.append(Work(len(self.steps), amount, axes))

        x, *others = call.inputs or [tf.zeros(())]
        states = [self.axes(other) for other in others if other.dtype.is_floating]
        return rule.connect(
            Call(x, self.axes(x), states, call.outputs, call.options, self._ties, spend)
        )

    def _follow_layer(self, call: LayerCall) -> None:
        axes = self._connect(self.rules[call.layer], call)
        self._axes.update(zip(map(id, call.outputs), axes, strict=True))
        self._add_step("layer", call, call.inputs, [call.layer], call.outputs)

    def _follow_operation(self, op: tf.Operation, call: LayerCall, handles: dict) -> None:
        if op.type in SHAPE_ONLY or not op.outputs:
            return
        read = [handles[id(x)] for x in op.inputs if id(x) in handles]
        inputs = [
            self._ties.of(handles[id(x)][0]) if id(x) in handles else self.axes(x)
            for x in op.inputs
        ]
        if (work := multiply_adds(self._ties, op, inputs))[0]:
            self.work.append(Work(len(self.steps), *work))
        elif read and op.type.endswith("While"):  # Taken to use each kernel once for each step.
            steps = call.inputs[0].shape[1:2].num_elements() or 1
            kernels = sum(int(np.prod(weight.shape)) for weight, _ in read if weight.ndim > 1)
            self.work.append(Work(len(self.steps), steps * kernels, []))
        if any(axis is not None for axes in inputs for axis in axes) or op.type in SOURCES:
            self._axes.update(zip(map(id, op.outputs), self._passed(op, call, inputs), strict=True))
        self._add_step(op.type, call, op.inputs, [layer for _, layer in read], op.outputs)

    def _passed(self, op: tf.Operation, call: LayerCall, inputs: list[Axes]) -> list[Axes]:
        told = self._is_closed and op.type in TOLD_SIZES and isinstance(call.layer, keras.Model)
        static = all(x.shape.is_fully_defined() for x in (*op.inputs, *op.outputs))
        if op.type == "ReadVariableOp":
            return inputs
        if static and op.type in OPERATION_RULES and not told:
            with contextlib.suppress(DependsOnData):
                return OPERATION_RULES[op.type](self._ties, op, inputs)
        self._leave_whole(call.layer, [axis for axes in inputs for axis in axes])
        return list(map(blank, op.outputs))

    def _leave(self, call: LayerCall) -> None:
        if (rule := self.rules.get(call.layer)) and not rule.whole:
            self._connect(rule, call)
        elif not rule and self._is_closed and self._is_closed(call):
            self.closed |= {call.layer, *all_layers(call.layer)}
            for weight in call.layer.weights:
                self._ties.pin(*self._ties.of(weight))
            kernels = [self._ties.of(weight) for weight in call.layer.weights if weight.ndim > 1]
            sides = [*map(self.axes, call.inputs + call.outputs), *kernels]
            self._leave_whole(call.layer, [axis for axes in sides for axis in axes])

    def _leave_whole(self, layer: keras.Layer, axes: list[Axis]) -> None:
        self._ties.pin(*axes)
        if any(isinstance(axis, np.ndarray) for axis in axes):
            self.left_whole[layer] = None

    def _add_step(
        self,
        kind: str,
        call: LayerCall,
        inputs: Sequence[Tensor],
        owners: list[keras.Layer],
        outputs: Sequence[Tensor],
        live: bool = False,
    ) -> None:
        sources = [step for x in inputs if (step := self.maker(x))]
        live = live or any(source.live for source in sources)
        self.steps.append(Step(len(self.steps), kind, call, sources, owners, live, list(outputs)))
        self._makers.update(dict.fromkeys(map(id, outputs), self.steps[-1]))
