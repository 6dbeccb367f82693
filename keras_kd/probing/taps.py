"""Resolve layer paths, run a model once, and return those layers' outputs."""

import collections
import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import tree

from keras_kd.common.interception import all_layers, class_of, intercept, walk
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.attention import PARTS, as_tap, attention_in, opened, parts_of

_SYNTAX = re.compile(r"(?P<path>.*?)(?::(?P<run>\d+))?(?:\[(?P<item>[^]]+)\])?", re.DOTALL)
# The outputs of each layer, and those of each attention layer with one of its `PARTS`.
type _Runs = dict[Any, list[Tree]]


class TapError(ValueError):
    """A tap does not name exactly one tensor of the pass."""


class Recording(NamedTuple):
    outputs: Tree
    tensors: dict[str | int, Tensor]  # By tap.
    matches: dict[str, list[str]]  # The taps that each one with a `*` stands for, in their order.


def offered(model: keras.Model, x: Tree) -> dict[str, Tensor]:
    """Runs `model` once. Returns the tensor at every tap that it has."""
    paths = dict(walk(model))
    inside = {path: found for path, layer in paths.items() if (found := attention_in(layer))}
    outputs, runs = _run(model, x, all_layers(model), inside.values(), training=False)
    softmaxes = {parts_of(layer)["attention"] for layer in inside.values()}
    tensors = {} if paths or not isinstance(outputs, Mapping) else _items(outputs)
    for path, layer in paths.items():
        # Keras numbers the softmax of an attention layer by the order of building.
        for run, output in enumerate([] if layer in softmaxes else runs[layer]):
            stem, items = path if len(runs[layer]) == 1 else f"{path}:{run}", _items(output)
            if path in inside:
                own = ((part, runs[inside[path], part][run : run + 1]) for part in PARTS)
                items |= {part: found[0] for part, found in own if found}
            tensors |= {f"{stem}[{item}]" if item else stem: value for item, value in items.items()}
    return {tap: x for tap, x in tensors.items() if tf.is_tensor(x) and not _inside_control_flow(x)}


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


def record(model: keras.Model, x: Tree, taps: Collection[str | int], training: bool) -> Recording:
    """Runs `model` once, and reads its taps."""
    paths = list(walk(model)) if taps else []
    candidates = {tap: _candidates(paths, tap) for tap in taps if isinstance(tap, str)}
    layers = [layer for found in candidates.values() for layer in found]
    owners = {parts["attention"]: x for _, x in paths if (parts := parts_of(x))}
    inside = [owners[layer] for layer in layers if layer in owners]
    for name, found in candidates.items():
        inside += filter(None, map(attention_in, found)) if _parse(name)["item"] in PARTS else []
    outputs, runs = _run(model, x, layers, inside, training)
    runs |= {
        softmax: runs[owner, "attention"] for softmax, owner in owners.items() if owner in inside
    }
    by_name = _items(outputs)
    keys = by_name if isinstance(outputs, Mapping) else {}
    result = Recording(outputs, {}, {})
    for tap in taps:
        if isinstance(tap, int):
            numbered = dict(enumerate(by_name.values()))
            result.tensors[tap] = _pick(numbered, tap, f"Model '{model.name}'")
        elif tap in keys:
            result.tensors[tap] = keys[tap]
        elif "*" in tap and (matches := _matches(tap, keys, candidates[tap], runs)):
            result.tensors.update(matches.items())
            result.matches[tap] = list(matches)
        elif "*" not in tap and len(candidates[tap]) == 1:
            result.tensors[tap] = _tapped(tap, next(iter(candidates[tap])), runs)
        else:
            ambiguous = {} if "*" in tap else candidates[tap]
            raise _unresolved(model, tap, ambiguous, [*dict(paths), *by_name])
    return result


def output_names(model: keras.Model, outputs: Tree) -> list[str]:
    """A name for each of the flattened outputs: its key, its layer's name, or its position."""
    if not isinstance(outputs, Mapping) and getattr(model, "output_names", None):
        return list(model.output_names)
    return [name or "output" for name in _items(outputs)]


def _run(
    model: keras.Model,
    x: Tree,
    layers: Iterable[keras.Layer],
    attention_layers: Iterable[keras.Layer],
    training: bool,
) -> tuple[Tree, _Runs]:
    runs: _Runs = collections.defaultdict(list)

    def remember(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        output = call(*args, **kwargs)
        runs[layer].append(output)
        return output

    parts = {layer: parts_of(layer) for layer in attention_layers}
    inner = [layer for own in parts.values() for layer in own.values()]
    with opened(parts) as masks, intercept([*layers, *inner], remember):
        outputs = model(x, training=training)
    for layer, own in parts.items():
        for part, maker in own.items():
            for tensor, mask in zip(runs[maker], masks[layer], strict=False):
                fits = (
                    part in ("attention", "query")
                    or tensor.shape[1] == runs[own["query"]][0].shape[1]
                )
                if not _inside_control_flow(tensor):
                    tensor = as_tap(part, tensor, mask if fits else None)
                runs[layer, part].append(tensor)
    return outputs, runs


def _matches(
    tap: str, outputs: Mapping[str, Tensor], candidates: Mapping[keras.Layer, str], runs: _Runs
) -> dict[str, Tensor]:
    """Outputs in the order of their numbers, or else layers in the order in which they ran."""
    if keys := list(filter(_pattern(tap).fullmatch, outputs)):
        keys.sort(key=lambda key: list(map(int, re.findall(r"\d+", key))))
        return {key: outputs[key] for key in keys}
    suffix = tap.removeprefix(_parse(tap)["path"])
    ran = [layer for layer, found in runs.items() if found and layer in candidates]
    return {candidates[x] + suffix: _tapped(candidates[x] + suffix, x, runs) for x in ran}


def _pattern(path: str) -> re.Pattern:
    return re.compile("[^/]*".join(map(re.escape, path.split("*"))))


def _parse(tap: str) -> dict[str, Any]:
    match = _SYNTAX.fullmatch(tap)
    assert match is not None  # Every part of the pattern is optional.
    return match.groupdict()


def _candidates(paths: list[tuple[str, keras.Layer]], tap: str) -> dict[keras.Layer, str]:
    wanted = _parse(tap)["path"]
    whole = _pattern(wanted)
    ending = re.compile(f".*/{whole.pattern}", re.DOTALL)
    exact = {layer: path for path, layer in paths if whole.fullmatch(path)}
    return exact or {layer: path for path, layer in paths if ending.fullmatch(path)}


def _items(output: Tree) -> dict[str, Tensor]:
    return {"/".join(map(str, path)): leaf for path, leaf in tree.flatten_with_path(output)}


def _pick(options: Mapping[Any, Tensor], key: Any, owner: str) -> Tensor:
    if key not in options:
        raise TapError(f"{owner} has the outputs {list(options)}. Received: {key!r}")
    return options[key]


def _tapped(tap: str, layer: keras.Layer, all_runs: _Runs) -> Tensor:
    path, run, item = _parse(tap).values()
    runs = all_runs[layer]
    if item in PARTS and not any(item in _items(output) for output in runs):
        if (inside := attention_in(layer)) is None:
            raise TapError(
                f"Tap '{tap}' needs an attention layer, or a block with one, that has layers for "
                f"its queries, keys, values and softmax. Received: a {class_of(layer).__name__}"
            )
        runs, item = all_runs[inside, item], None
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
