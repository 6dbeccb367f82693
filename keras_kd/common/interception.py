"""Watch or replace the calls of chosen layers, for one pass and in one thread."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import keras

from keras_kd.common.private_api import sublayers
from keras_kd.common.types import Tree

# hook(layer, call, *args, **kwargs), where `call(*args, **kwargs)` runs the layer.
Hook: TypeAlias = Callable[..., Tree]


class _ActiveHooks(threading.local):
    # MirroredStrategy runs each replica in a thread, and switches between them in mid-pass.
    def __init__(self) -> None:
        self.stack: list[tuple[set[int], Hook]] = []


_active = _ActiveHooks()
_lock = threading.Lock()
_users: collections.Counter[int] = collections.Counter()


def walk(layer: keras.Layer, prefix: str = "") -> Iterator[tuple[str, keras.Layer]]:
    """Yields the path and the layer for everything nested in `layer`, parents first."""
    for child in sublayers(layer):
        yield prefix + child.name, child
        yield from walk(child, f"{prefix}{child.name}/")


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Every layer nested in `model`, once each."""
    return list(dict.fromkeys(layer for _, layer in walk(model)))


@contextlib.contextmanager
def intercept(layers: Iterable[keras.Layer], hook: Hook) -> Iterator[None]:
    """Sends this thread's calls of `layers` through `hook`. Later hooks wrap earlier ones."""
    by_id = {id(layer): layer for layer in layers}
    with _lock:
        for key, layer in by_id.items():
            if not _users[key]:
                object.__setattr__(layer, "__class__", _intercepted(layer.__class__))
            _users[key] += 1
    _active.stack.append((set(by_id), hook))
    try:
        yield
    finally:
        _active.stack.pop()
        with _lock:
            for key, layer in by_id.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    object.__setattr__(layer, "__class__", type(layer).__base__)


@functools.cache
def _intercepted(layer_class: type) -> type:
    # Python looks `__call__` up on the class, so an attribute on the instance would not do.
    def __call__(layer: keras.Layer, *args: Any, **kwargs: Any) -> Tree:
        call = functools.partial(layer_class.__call__, layer)
        for keys, hook in _active.stack:
            if id(layer) in keys:
                call = functools.partial(hook, layer, call)
        return call(*args, **kwargs)

    subclass = type(layer_class.__name__, (layer_class,), {"__call__": __call__})
    return functools.update_wrapper(subclass, layer_class, updated=())  # type: ignore[return-value]
