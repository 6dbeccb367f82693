"""Leave a strategy's scope, for code that knows nothing of it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf


def outside_any_strategy(function: Callable, *arguments: Any) -> Any:
    if not tf.distribute.has_strategy():
        return function(*arguments)
    with ThreadPoolExecutor(1) as thread:  # A scope holds in its own thread alone.
        return thread.submit(function, *arguments).result()
