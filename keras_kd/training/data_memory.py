"""What a Distiller keeps of its data: the seed of its order, and the form of its inputs."""

import random
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.private_api import EpochData, global_seed
from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.types import Strategy, Tree

_KEPT_ROWS = 8


class DataMemory:
    """Both `seed` and `x_spec` are saved with the Distiller."""

    def __init__(self) -> None:
        self.seed: int | None = None
        self.x_spec: Tree = None  # Fits every batch so far, and is what an export takes.
        self.rows: Tree = None  # A few real ones, on which to check an export. Never saved.
        self._order_check: distribute.OrderCheck | None = None

    def see_inputs(self, x: Tree) -> None:
        """Takes a batch's `x`, or its spec. Sizes that have varied become dynamic."""
        leaves = tree.flatten(x)
        if not all(isinstance(t, tf.Tensor | tf.TensorSpec) and t.shape.rank for t in leaves):
            return
        specs = [tf.TensorSpec((None, *t.shape[1:]), t.dtype) for t in leaves]
        if _paths(x) == _paths(self.x_spec) and self.x_spec is not None:
            pairs = zip(specs, tree.flatten(self.x_spec), strict=True)
            specs = [new.most_specific_common_supertype([old]) or new for new, old in pairs]
        self.x_spec = tree.pack_sequence_as(x, specs)
        real = all(isinstance(t, tf.Tensor) and not tf.is_symbolic_tensor(t) for t in leaves)
        if real and self.rows is None and count_rows(x):
            self.rows = take_rows(x, slice(_KEPT_ROWS))

    def order(self, data: EpochData, strategy: Strategy, steps: Callable[[], int]) -> None:
        """Gives each epoch an order that follows from the seed and the `steps` before it.

        Keras 3.16 gives arrays one order for all epochs and seeds, and a `PyDataset` the same
        orders in every `fit`.
        """
        if self.seed is None:
            # Python's state follows from `random.seed`. Drawing from it would move later seeds.
            given = global_seed()
            self.seed = hash(random.getstate()[1] if given is None else given) % 2**31

        def next_seed() -> int:
            chiefs = distribute.exchange(strategy, [self.seed or 0, steps()])[0]
            return int(np.random.SeedSequence(chiefs.tolist()).generate_state(1)[0])

        reseeded = data.seed_shuffles(next_seed)
        self._order_check = distribute.OrderCheck() if distribute.has_workers(strategy) else None
        if self._order_check or reseeded or distribute.is_distributed(data.dataset):
            watch = self._order_check.watch if self._order_check else lambda dataset: dataset
            data.rebuild(lambda dataset: distribute.kept_on_host(strategy, watch(dataset)))

    def check_workers(self, strategy: Strategy, steps: int) -> None:
        """After the first batch of a `fit` has been read, raises if the workers disagree."""
        check, self._order_check = self._order_check, None
        if check:
            done = np.concatenate(distribute.exchange(strategy, [steps])).tolist()
            if len(set(done)) > 1:
                raise ValueError(
                    "The workers resumed from different steps. Give `BackupAndRestore` a folder "
                    f"that all of them share. Received: steps {done}"
                )
            check.check(strategy)


def _paths(x: Tree) -> list[tuple]:
    return [path for path, _ in tree.flatten_with_path(x)]
