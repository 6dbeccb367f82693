"""Which channels must be cut together (Fang et al. 2023, "DepGraph")."""

import collections
import dataclasses
import enum
from collections.abc import Iterable, Mapping

import keras
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

PINNED = 0  # The channel that is never cut. Whatever is tied to it stays too.


class Broadcast(enum.Enum):
    AXIS = "an axis that takes the size of whatever it meets"


# The channel at each place along an axis. `None` is an axis that holds none, such as the batch.
type Axis = np.ndarray | Broadcast | None
type Axes = tuple[Axis, ...]
type Counts = Mapping[int, int]  # How many channels each group keeps, if not all.


class Ties:
    """Numbers the channels of each weight, and collects which of them are tied."""

    def __init__(self) -> None:
        self.weights: dict[int, tuple[keras.Variable, Axes]] = {}  # By the variable's `id`.
        self._count = 1
        self._pairs = [np.zeros((2, 1), int)]

    def of(self, weight: keras.Variable) -> Axes:
        if id(weight) not in self.weights:
            self.weights[id(weight)] = weight, tuple(map(self._new, weight.shape))
        return self.weights[id(weight)][1]

    def tie(self, *axes: Axis) -> Axis:
        """Ties axes of one size place by place. Returns what they have become."""
        channels = [axis for axis in axes if isinstance(axis, np.ndarray)]
        if any(axis is None for axis in axes):
            self.pin(*channels)
            return None
        self._pairs += [np.stack([channels[0], other]) for other in channels[1:]]
        return channels[0] if channels else Broadcast.AXIS

    def tie_across(self, axis: Axis, parts: int) -> Axis:
        """Makes equal parts of an axis keep the same places. Returns one part."""
        return self.tie(*np.split(axis, parts)) if isinstance(axis, np.ndarray) else axis

    def pin(self, *axes: Axis) -> None:
        """Keeps these axes whole."""
        channels = [axis for axis in axes if isinstance(axis, np.ndarray)]
        self._pairs += [np.stack([axis, np.full_like(axis, PINNED)]) for axis in channels]

    def groups(self) -> Groups:
        first, second = np.concatenate(self._pairs, axis=1)
        links = coo_array((np.ones(len(first), bool), (first, second)), (self._count,) * 2)
        count, merged = connected_components(links, directed=False)
        # Channels that lie on the same axes of the same weights get the same sum.
        signatures, rng = np.zeros(count, np.uint64), np.random.default_rng(0)
        for _, axes in self.weights.values():
            for axis in axes:
                if isinstance(axis, np.ndarray):
                    np.add.at(signatures, merged[axis], rng.integers(2**63, dtype=np.uint64))
        signatures[merged[PINNED]] = 0
        _, group, sizes = np.unique(signatures, return_inverse=True, return_counts=True)
        by_group = np.argsort(group, kind="stable")
        member = np.empty(count, int)
        member[by_group] = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return Groups(group[merged], member[merged], sizes.tolist())

    def _new(self, size: int) -> Axis:
        if size == 1:
            return None
        self._count += size
        return np.arange(self._count - size, self._count)


@dataclasses.dataclass(frozen=True)
class Groups:
    """The channels, in groups within which any may go. Group `PINNED` keeps all of its own."""

    group: np.ndarray  # Of each channel.
    member: np.ndarray  # Each channel's number in its group, which tied ones share.
    sizes: list[int]

    def on(self, axes: Iterable[Axis]) -> set[int]:
        """The groups that lie on any of these axes."""
        return {group for axis in axes for group in self.repeats(axis)}

    def repeats(self, axis: Axis) -> dict[int, int]:
        """For each group on an axis, at how many places each of its channels lies."""
        found = collections.Counter(
            self.group[axis].tolist() if isinstance(axis, np.ndarray) else []
        )
        return {x: count // self.sizes[x] for x, count in found.items() if x != PINNED}

    def places(self, axis: np.ndarray, group: int) -> np.ndarray:
        """(channels, repeats): where each of a group's channels lies on an axis."""
        own = np.flatnonzero(self.group[axis] == group)
        return own[np.argsort(self.member[axis[own]], kind="stable")].reshape(self.sizes[group], -1)

    def size(self, axis: Axis, whole: int, counts: Counts) -> int:
        """What becomes of an axis of size `whole`."""
        repeats = self.repeats(axis).items()
        return whole - sum(n * (self.sizes[x] - counts.get(x, self.sizes[x])) for x, n in repeats)
