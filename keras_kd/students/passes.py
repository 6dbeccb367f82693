"""Run a model on a whole sample, and pause before chosen layers."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_kd.common.interception import all_layers, intercept
from keras_kd.common.private_api import freeing_tensors, mask_of
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.padding import PaddingInputs
from keras_kd.students.blocks import Shortcut
from keras_kd.students.readers import Visit, is_lookup

_MAX_POSITIONS = 2**15
_MAX_VALUES = 2**25  # Of one sampled matrix.


class _Abandoned(BaseException):
    """Ends a pass early. Keras would rewrite the message of an `Exception`."""


@contextlib.contextmanager
def visits(
    model: keras.Model,
    inputs: Tree,
    layers: Collection[keras.Layer],
    shortcuts: Mapping[keras.Layer, Shortcut] | None = None,
) -> Iterator[Iterator[Visit]]:
    """Yields an iterator over the first call of each of `layers`, before it is made.

    The pass has a thread of its own, so that two models can go in step. It only runs while the
    next visit is being asked for, and changes no variable.
    """
    results: queue.SimpleQueue[Visit | Exception | None] = queue.SimpleQueue()
    orders: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def pause(result: Visit) -> None:
        results.put(result)
        if not orders.get():
            raise _Abandoned

    def run() -> None:
        try:
            if orders.get():
                _run(model, inputs, set(layers), shortcuts or {}, pause)
            results.put(None)
        except _Abandoned:
            pass
        except Exception as error:
            results.put(error)

    def each() -> Iterator[Visit]:
        while True:
            orders.put(True)
            if isinstance(result := results.get(), Exception):
                raise result
            if result is None:
                return
            yield result

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield each()
    finally:
        orders.put(False)
        thread.join()


def real_positions(shape: tuple[int, ...], mask: np.ndarray | None, width: int) -> np.ndarray:
    """Sorted flat indices into `shape`, (rows, *positions): a bounded sample without padding."""
    padded = mask is not None and mask.shape == shape[:2]
    real = np.broadcast_to(
        mask.reshape(*shape[:2], *[1] * (len(shape) - 2)) if padded and mask is not None else True,
        shape,
    )
    places = np.flatnonzero(real)
    limit = min(_MAX_POSITIONS, max(_MAX_VALUES // width, 1))
    if len(places) > limit:
        places = np.sort(np.random.default_rng(0).choice(places, limit, replace=False))
    return places


def as_floats(x: Tensor) -> np.ndarray:
    return np.asarray(x, "float32")


def rows_at(x: Tensor, places: np.ndarray, leading: int | None = None) -> np.ndarray:
    """(places, channels), where `x` has `leading` axes before those of its channels."""
    values = np.asarray(x)
    count = np.prod(values.shape[: -1 if leading is None else leading], dtype=int)
    return as_floats(values.reshape(count, -1)[places])


class Padding:
    """The masks of a pass: those among its inputs, and those that Keras attaches on the way."""

    def __init__(self, model: keras.Model, inputs: Tree) -> None:
        given = PaddingInputs(inputs, model)
        self._masks: dict[tuple, np.ndarray] = {}
        for name in given.names:
            self._add(np.asarray(given.mask(name)))

    def of(self, x: Tensor) -> np.ndarray | None:
        """That of a sequence. Some layers drop their mask, so any of its length counts."""
        if (own := mask_of(x)) is not None and len(own.shape) == 2:
            self._add(np.asarray(own, bool))
        return self._masks.get(tuple(x.shape[:2])) if len(x.shape) > 2 else None

    def _add(self, mask: np.ndarray) -> None:
        self._masks[mask.shape] = mask & self._masks.get(mask.shape, True)


def first_tensor(arguments: Tree) -> Tensor | None:
    return next(filter(keras.ops.is_tensor, tree.flatten(arguments)), None)


def _run(
    model: keras.Model,
    inputs: Tree,
    waiting: set[keras.Layer],
    shortcuts: Mapping[keras.Layer, Shortcut],
    pause: Callable[[Visit], None],
) -> None:
    padding, held = Padding(model, inputs), {}
    users: dict[Shortcut, list[keras.Layer]] = {}
    for layer in waiting & shortcuts.keys():
        users.setdefault(shortcuts[layer], []).append(layer)

    def hold(shortcut: Shortcut, tensors: Tree) -> None:
        held.update(dict.fromkeys(users.pop(shortcut, []), first_tensor(tensors)))

    def watch(layer: keras.Layer, call: Callable, *args: Any, **kwargs: Any) -> Tree:
        x = first_tensor((args, kwargs))
        mask = None if x is None else padding.of(x)
        hold(Shortcut(layer, is_input=True), x)
        if layer in waiting and not is_lookup(layer, kwargs):
            waiting.remove(layer)
            run = functools.partial(call, *args, **kwargs)
            pause(Visit(layer, x, run, mask, held.pop(layer, None)))
        output = call(*args, **kwargs)
        hold(Shortcut(layer, is_input=False), output)
        return output

    layers = all_layers(model)
    with keras.StatelessScope(), freeing_tensors([model, *layers]), intercept(layers, watch):
        model(inputs, training=False)
