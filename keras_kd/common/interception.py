"""Watch or replace the calls of chosen layers, for one pass and in one thread."""

import abc
import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_kd.common.private_api import sublayers
from keras_kd.common.types import Tree

# hook(layer, call, *args, **kwargs), where `call(*args, **kwargs)` runs the layer.
type Hook = Callable[..., Tree]


class _ThisThread(threading.local):
    # MirroredStrategy runs each replica in a thread, and switches between them in mid-pass.
    def __init__(self) -> None:
        self.hooks: list[tuple[set[int], Hook]] = []
        self.policies: dict[int, keras.DTypePolicy] = {}


_thread = _ThisThread()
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


def class_of(layer: keras.Layer) -> Any:
    """The layer's own class, even while some thread intercepts it."""
    kind = type(layer)
    return kind.__bases__[-1] if _Intercepted in kind.__bases__ else kind


@contextlib.contextmanager
def intercept(layers: Iterable[keras.Layer], hook: Hook) -> Iterator[None]:
    """Sends this thread's calls of `layers` through `hook`. Later hooks wrap earlier ones."""
    with _subclassed(layers) as ids:
        _thread.hooks.append((ids, hook))
        try:
            yield
        finally:
            _thread.hooks.pop()


@contextlib.contextmanager
def with_policy(layers: Iterable[keras.Layer], policy: keras.DTypePolicy) -> Iterator[None]:
    """Makes `layers` compute by `policy`, in this thread alone."""
    before = _thread.policies
    with _subclassed(layers) as ids:
        _thread.policies = before | dict.fromkeys(ids, policy)
        try:
            yield
        finally:
            _thread.policies = before


@contextlib.contextmanager
def _subclassed(layers: Iterable[keras.Layer]) -> Iterator[set[int]]:
    # Python looks `__call__` and properties up on the class, so attributes would not do.
    by_id = {id(layer): layer for layer in layers}
    with _lock:
        for key, layer in by_id.items():
            object.__setattr__(layer, "__class__", _subclass_of(class_of(layer)))
            _users[key] += 1
    try:
        yield set(by_id)
    finally:
        with _lock:
            for key, layer in by_id.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    object.__setattr__(layer, "__class__", class_of(layer))


class _Intercepted(keras.Layer):
    """Stands before a layer's own class, and acts only in the threads that asked for it."""

    def __init_subclass__(cls) -> None:
        """Hides the subclass from the layer's own hook, which may keep a registry."""

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        call = functools.partial(class_of(self).__call__, self)
        for ids, hook in _thread.hooks:
            if id(self) in ids:
                call = functools.partial(hook, self, call)
        return call(*args, **kwargs)

    @property
    def dtype_policy(self) -> keras.DTypePolicy:
        return _thread.policies.get(id(self)) or self._own("dtype_policy").__get__(self)

    @dtype_policy.setter
    def dtype_policy(self, value: Any) -> None:
        self._own("dtype_policy").__set__(self, value)

    @property
    def compute_dtype(self) -> str:
        policy = _thread.policies.get(id(self))
        return policy.compute_dtype if policy else self._own("compute_dtype").__get__(self)

    def _own(self, name: str) -> property:
        return getattr(class_of(self), name)


@functools.cache
def _subclass_of(layer_class: type) -> type:
    # Not through the class's metaclass, which may keep a registry too.
    make = abc.ABCMeta.__new__ if isinstance(layer_class, abc.ABCMeta) else type.__new__
    subclass = make(type(layer_class), layer_class.__name__, (_Intercepted, layer_class), {})
    return functools.update_wrapper(subclass, layer_class, updated=())  # type: ignore[return-value]
