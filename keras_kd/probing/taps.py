"""Resolve layer paths, run a model once, and return those layers' outputs."""

import collections
import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.interception import all_layers, intercept, walk
from keras_kd.common.specs import any_batch_like
from keras_kd.common.types import Shape, Tensor, Tree

_SYNTAX = re.compile(r"(?P<path>.*?)(?::(?P<run>\d+))?(?:\[(?P<item>[^]]+)\])?", re.DOTALL)
_Runs: TypeAlias = Mapping[keras.Layer, list[Tree]]


class TapError(ValueError):
    """A tap does not name exactly one tensor of the pass."""


def list_taps(model: keras.Model, x: Tree = None) -> dict[str, Shape]:
    """Maps each tap that `model` offers to its shape.

    Args:
        model: Any Keras model.
        x: A batch of input. Needed only where the model does not declare its inputs.

    Example:

    ```python
    for tap, shape in kd.list_taps(teacher).items():
        print(tap, shape)  # Such as: backbone/stage2 (None, 4, 4, 6)
    ```
    """
    x = declared_inputs(model) if x is None else x
    if x is None:
        raise ValueError(
            f"Model '{model.name}' does not declare its inputs. Pass a batch: "
            "`list_taps(model, x)`."
        )
    spec, shapes = any_batch_like(x), {}

    def survey(x: Tree) -> None:
        _, runs = _run(model, x, all_layers(model), training=False)
        for path, layer in walk(model):
            for run, output in enumerate(runs[layer]):
                stem = path if len(runs[layer]) == 1 else f"{path}:{run}"
                for item, tensor in _items(output).items():
                    if tf.is_tensor(tensor) and not _inside_control_flow(tensor):
                        shapes[f"{stem}[{item}]" if item else stem] = tuple(tensor.shape)

    build(model, spec)
    tf.function(survey, autograph=False).get_concrete_function(spec)
    return shapes


def declared_inputs(model: keras.Model) -> Tree:
    """The model's symbolic inputs, or `None` if it has none, as a subclassed model does."""
    if not getattr(model, "inputs", None):
        return None
    return model.inputs[0] if isinstance(model, keras.Sequential) else model.input


def is_built(model: keras.Layer) -> bool:
    return model.built and all(layer.built for layer in all_layers(model))


def build(model: keras.Model, spec: Tree) -> None:
    """Creates the model's layers and weights, so that they can be found and recorded."""
    if not is_built(model):
        trace = tf.function(lambda x: model(x, training=False), autograph=False)
        trace.get_concrete_function(spec)


def record(
    model: keras.Model, x: Tree, taps: Collection[str | int], training: bool
) -> tuple[Tree, dict[str | int, Tensor]]:
    """Runs `model` once. Returns its outputs, and the tensor at each tap."""
    paths = list(walk(model)) if taps else []
    candidates = {tap: _candidates(paths, tap) for tap in taps if isinstance(tap, str)}
    layers = [layer for found in candidates.values() for layer in found]
    outputs, runs = _run(model, x, layers, training)
    by_name = _items(outputs)
    tensors: dict[str | int, Tensor] = {}
    for tap in taps:
        if isinstance(tap, int):
            tensors[tap] = _pick(dict(enumerate(by_name.values())), tap, f"Model '{model.name}'")
        elif tap in by_name and isinstance(outputs, Mapping):
            tensors[tap] = by_name[tap]
        elif len(candidates[tap]) == 1:
            tensors[tap] = _tapped(tap, runs[next(iter(candidates[tap]))])
        else:
            raise _unresolved(model, tap, candidates[tap], [*dict(paths), *by_name])
    return outputs, tensors


def output_names(model: keras.Model, outputs: Tree) -> list[str]:
    """A name for each of the flattened outputs: its key, its layer's name, or its position."""
    if not isinstance(outputs, Mapping) and getattr(model, "output_names", None):
        return list(model.output_names)
    return [name or "output" for name in _items(outputs)]


def _run(
    model: keras.Model, x: Tree, layers: Iterable[keras.Layer], training: bool
) -> tuple[Tree, _Runs]:
    runs = collections.defaultdict(list)

    def remember(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        runs[layer].append(call(*args, **kwargs))
        return runs[layer][-1]

    with intercept(layers, remember):
        return model(x, training=training), runs


def _parse(tap: str) -> dict[str, Any]:
    match = _SYNTAX.fullmatch(tap)
    assert match is not None  # Every part of the pattern is optional.
    return match.groupdict()


def _candidates(paths: list[tuple[str, keras.Layer]], tap: str) -> dict[keras.Layer, str]:
    wanted = _parse(tap)["path"]
    exact = {layer: path for path, layer in paths if path == wanted}
    return exact or {layer: path for path, layer in paths if path.endswith(f"/{wanted}")}


def _items(output: Tree) -> dict[str, Tensor]:
    return {"/".join(map(str, path)): leaf for path, leaf in tree.flatten_with_path(output)}


def _pick(options: Mapping[Any, Tensor], key: Any, owner: str) -> Tensor:
    if key not in options:
        raise TapError(f"{owner} has the outputs {list(options)}. Received: {key!r}")
    return options[key]


def _tapped(tap: str, runs: list[Tree]) -> Tensor:
    path, run, item = _parse(tap).values()
    if not runs:
        raise TapError(
            f"Tap '{tap}' names a layer that the forward pass never calls. "
            "`kd.list_taps(model)` shows those that it does."
        )
    if (run is None and len(runs) > 1) or int(run or 0) >= len(runs):
        choices = [f"{path}:{index}" for index in range(len(runs))]
        raise TapError(
            f"Layer '{path}' runs {len(runs)} time(s) in a pass: choose one of {choices}. "
            f"Received: '{tap}'"
        )
    output = runs[int(run or 0)]
    if item is None and not isinstance(output, Mapping):
        tensor = tree.flatten(output)[0]
    else:
        tensor = _pick(_items(output), item, f"Layer '{path}', tapped as '{path}[output]',")
    if _inside_control_flow(tensor):
        raise TapError(
            f"Tap '{tap}' is inside a loop, a condition or a `tf.function`, and its value cannot "
            "leave it. Tap the layer around it."
        )
    return tensor


def _inside_control_flow(tensor: Tensor) -> bool:
    return tf.is_symbolic_tensor(tensor) and tensor.graph is not tf.compat.v1.get_default_graph()


def _unresolved(
    model: keras.Model, tap: str, candidates: Mapping[keras.Layer, str], known: list[str]
) -> TapError:
    if candidates:
        return TapError(
            f"Tap '{tap}' is ambiguous in model '{model.name}': "
            f"choose one of {list(candidates.values())}."
        )
    spellings = {path.rpartition("/")[2]: path for path in known} | {path: path for path in known}
    close = difflib.get_close_matches(tap, spellings, n=4, cutoff=0.5)
    hint = " or ".join(dict.fromkeys(f"'{spellings[name]}'" for name in close))
    return TapError(
        f"Model '{model.name}' has no layer or output '{tap}'. "
        + (f"Did you mean {hint}? " if close else "")
        + "`kd.list_taps(model)` shows every tap."
    )
