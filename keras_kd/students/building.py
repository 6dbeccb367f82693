"""Build the model that a cut describes, with new weights."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import keras
from keras import layers, tree

from keras_kd.common.interception import all_layers, class_of, intercept, walk
from keras_kd.common.private_api import lambda_arguments, run_graph
from keras_kd.common.types import Tree
from keras_kd.students import hub
from keras_kd.students.budget import Cut
from keras_kd.students.configs import unfrozen
from keras_kd.students.dials import has_readable_graph
from keras_kd.students.graph import ChannelGraph
from keras_kd.teachers.trials import answers_match

_DROPPED = object()  # Stands for a tensor of a branch that is left out.
_WITH_VOCABULARY = layers.IntegerLookup, layers.StringLookup, layers.TextVectorization


def build_student(graph: ChannelGraph, cut: Cut) -> keras.Model:
    """A model of the same kind, with the same names. All of it is trainable."""
    return _Builder(graph, cut).copy_of(graph.model, None)


def check_copies(graph: ChannelGraph, student: keras.Model, row: Tree) -> None:
    """Raises if a layer that was left whole holds state that its config and weights do not."""
    by_path = dict(walk(student))
    copies = {
        x: by_path[path] for path, x in walk(graph.model) if x in graph.closed and path in by_path
    }
    unlike = []

    def compare(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        result, again, copied = (run(*args, **kwargs) for run in (call, call, copies[layer]))
        if answers_match(result, again, 1e-4) and not answers_match(result, copied, 1e-4):
            unlike.append(layer.name)
        return result

    outermost = copies.keys() - {inner for layer in copies for inner in all_layers(layer)}
    if outermost:
        with keras.StatelessScope(), intercept(outermost, compare):
            graph.model(row, training=False)
    if unlike:
        raise ValueError(
            f"The teacher's layer '{unlike[0]}' gives other results when it is built again from "
            "its `get_config` and its weights. Keep all of its state in those, or build a smaller "
            "model yourself and fill it with `kd.inherit`."
        )


class _Builder:
    def __init__(self, graph: ChannelGraph, cut: Cut) -> None:
        self._graph, self._cut, self._dropped, self._sums = graph, cut, cut.dropped, cut.sums
        self._copies: dict[keras.Layer, keras.Layer] = {}

    def copy_of(self, layer: keras.Layer, inputs: Tree) -> keras.Layer:
        """`inputs` are those that it will get. `None` stands for those that it declares."""
        if layer not in self._copies:
            if hub.is_task(layer):
                copy = hub.with_backbone(layer, self.copy_of(layer.backbone, None))
            elif hub.settings_of(layer):
                copy = hub.with_config(layer, self._cut.config_of(layer))
            elif has_readable_graph(layer):
                copy = self._model(layer, inputs)
            else:
                copy = self._layer(layer)
            self._copies[layer] = copy
        return self._copies[layer]

    def _model(self, model: keras.Model, given: Tree) -> keras.Model:
        declared = model.inputs or tree.flatten(given) or self._graph.calls[0].inputs
        inputs = [
            _input_like(*pair) for pair in zip(declared, _sizes(declared, given), strict=True)
        ]
        if not isinstance(model, keras.Sequential):
            outputs = run_graph(model, inputs, call_fn=self._apply)
            if any(outputs is x for x in inputs):  # It was one block, which is gone.
                outputs = keras.layers.Identity()(outputs)
            return keras.Model(tree.pack_sequence_as(model.input, inputs), outputs, name=model.name)
        functools.reduce(lambda x, layer: self._apply(layer, x), model.layers, inputs[0])
        copies = [self._copies[layer] for layer in model.layers if layer in self._copies]
        return keras.Sequential([inputs[0], *copies], name=model.name)

    def _apply(self, operation: Callable, *args: Any, **kwargs: Any) -> Tree:
        """One node of a graph. The sum at the end of a dropped branch passes on what is left."""
        if not isinstance(operation, keras.Layer):
            live = [x for x in tree.flatten((args, kwargs)) if isinstance(x, keras.KerasTensor)]
            if not _any_dropped((args, kwargs)):
                return operation(*args, **kwargs)
            return live[0] if live and class_of(operation).__name__ == "Add" else _DROPPED
        if _any_dropped((args, kwargs)):
            live = [x for x in tree.flatten(args) if isinstance(x, keras.KerasTensor)]
            if not live or operation not in self._sums:
                return _DROPPED
            return live[0] if len(live) == 1 else self.copy_of(operation, live)(live)
        weighted = [x for x in (operation, *all_layers(operation)) if self._graph.weights_of(x)]
        inside_branch = self._sums.isdisjoint([operation, *all_layers(operation)])
        if weighted and self._dropped.issuperset(weighted) and inside_branch:
            return _DROPPED
        return self.copy_of(operation, args[0] if args else None)(*args, **kwargs)

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, keras.layers.Lambda):  # Its config would lose the function's globals.
            return _lambda_like(layer)
        rule, config = self._graph.rules.get(layer), layer.get_config()
        if rule and layer in self._graph.first_calls:
            config |= rule.config(functools.partial(self._size, layer))
        for key in config.keys() & {"activation", "recurrent_activation"}:
            if callable(function := getattr(layer, key, None)):
                config[key] = function  # One of the user's own need not be registered.
        kinds = {class_of(x).__name__: class_of(x) for x in all_layers(layer)}
        with keras.saving.custom_object_scope(kinds):
            copy = class_of(layer).from_config(unfrozen(config))
        for new, old in zip([copy, *all_layers(copy)], [layer, *all_layers(layer)], strict=False):
            if isinstance(new, _WITH_VOCABULARY):
                _copy_vocabulary(new, old)
        return copy

    def _size(self, layer: keras.Layer, weight: keras.Variable | None, place: int) -> int:
        graph = self._graph
        whole = graph.first_calls[layer].outputs[0] if weight is None else weight
        axes = graph.axes(whole) if weight is None else graph.weight_axes(weight)
        return graph.groups.size(axes[place], whole.shape[place], self._cut.counts)


def _any_dropped(arguments: Tree) -> bool:
    return any(x is _DROPPED for x in tree.flatten(arguments))


def _sizes(declared: list, given: Tree) -> list[tuple[int | None, ...]]:
    """The declared shapes, with the sizes that a nested model now gets."""
    if given is None:
        return [
            tuple(x.shape) if isinstance(x, keras.KerasTensor) else (None, *x.shape[1:])
            for x in declared
        ]
    return [
        tuple(old and new for old, new in zip(x.shape, y.shape, strict=True))
        for x, y in zip(declared, tree.flatten(given), strict=True)
    ]


def _input_like(x: Any, shape: tuple[int | None, ...]) -> keras.KerasTensor:
    named = isinstance(x, keras.KerasTensor)
    options = {"name": x.name, "sparse": x.sparse, "ragged": x.ragged} if named else {}
    return keras.Input(batch_shape=shape, dtype=keras.backend.standardize_dtype(x.dtype), **options)


def _lambda_like(layer: keras.layers.Lambda) -> keras.Layer:
    return keras.layers.Lambda(*lambda_arguments(layer), name=layer.name, dtype=layer.dtype_policy)


def _copy_vocabulary(new: keras.Layer, old: keras.Layer) -> None:
    """One that was adapted is in no config and in no weight."""
    if new.vocabulary_size() < old.vocabulary_size():
        with tempfile.TemporaryDirectory() as folder:
            store: dict[str, Any] = {}
            old.save_own_variables(store)
            old.save_assets(folder)
            new.load_own_variables(store)
            new.load_assets(folder)
