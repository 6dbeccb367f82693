"""Copy the channels that a student keeps from its teacher's weights into its own."""

import dataclasses
import functools
from collections.abc import Mapping

import keras
import numpy as np

from keras_kd.students.channels import PINNED, Axis
from keras_kd.students.graph import ChannelGraph

Pairs = Mapping[keras.Layer, keras.Layer]  # From a student's layer to its teacher's.


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Which of the teacher's channels each of the student's weights gets: the best that fit."""

    teacher: ChannelGraph
    student: ChannelGraph
    pairs: Pairs
    orders: Mapping[int, np.ndarray]

    @functools.cached_property
    def sources(self) -> dict[int, tuple[keras.Variable, keras.Variable]]:
        """By the `id` of a student's weight, that weight and the teacher's."""
        found = {}
        for own, theirs in self.pairs.items():
            for weight, source in paired_weights(
                self.student.weights_of(own), self.teacher.weights_of(theirs)
            ):
                found[id(weight)] = weight, source
        return found

    def kept(self, weight: keras.Variable, place: int) -> np.ndarray | None:
        """The places that one axis keeps. `None` if it reads other channels than the teacher's."""
        source, size = self.sources[id(weight)][1], weight.shape[place]
        axis = self.teacher.weight_axes(source)[place]
        if size == source.shape[place]:
            return np.arange(size)
        if not isinstance(axis, np.ndarray):
            return None
        groups = self.teacher.groups
        keep = groups.group[axis] == PINNED
        for group, count in self._counts(axis, size).items():
            keep[groups.places(axis, group)[self.orders[group][:count]]] = True
        return np.flatnonzero(keep) if keep.sum() == size else None

    def sliced(self, weight: keras.Variable, whole: tuple[int, ...] = ()) -> np.ndarray | None:
        """The teacher's weight, cut to the student's on all axes but those that stay `whole`."""
        values = self.sources[id(weight)][1].numpy()
        for place in range(weight.ndim):
            if place not in whole and values.shape[place] != weight.shape[place]:
                if (kept := self.kept(weight, place)) is None:
                    return None
                values = values.take(kept, axis=place)
        return values

    def copy(self) -> None:
        """Fills the student. It changes nothing if a layer cannot be filled."""
        for own in self.pairs:
            rule = self.student.rules.get(own)
            read = {id(x.kernel): x.in_axes for x in rule.readers} if rule else {}
            for weight in self.student.weights_of(own):
                axes = set(range(weight.ndim)) - set(read.get(id(weight), ()))
                if id(weight) in self.sources and any(self.kept(weight, i) is None for i in axes):
                    raise ValueError(
                        f"The student's '{weight.path}' cannot be cut from the teacher's, whose "
                        "channels are tied to others or to a fixed size. Give it the teacher's "
                        f"shape, {self.sources[id(weight)][1].shape}. Received: {weight.shape}"
                    )
        for weight, _ in self.sources.values():
            values = self.sliced(weight)
            weight.assign(np.zeros(weight.shape) if values is None else values)
        for own in self.pairs:
            if isinstance(own, keras.layers.Normalization):
                own.finalize_state()

    def _counts(self, axis: Axis, size: int) -> dict[int, int]:
        repeats = self.teacher.groups.repeats(axis)
        if len(repeats) == 1 and isinstance(axis, np.ndarray):
            ((group, times),) = repeats.items()
            pinned = len(axis) - times * self.teacher.groups.sizes[group]
            return {group: max(size - pinned, 0) // times}
        return {group: self._shown_counts.get(group, 0) for group in repeats}

    @functools.cached_property
    def _shown_counts(self) -> dict[int, int]:
        """Each group's count, from the axes on which it is the only one still unknown."""
        groups = self.teacher.groups
        counts: dict[int, int] = {}
        equations = [
            (groups.repeats(axis), old - new)
            for weight, source in self.sources.values()
            for axis, old, new in zip(
                self.teacher.weight_axes(source), source.shape, weight.shape, strict=True
            )
        ]
        for repeats, gone in sorted(equations, key=lambda equation: len(equation[0])):
            if len(unknown := repeats.keys() - counts.keys()) == 1:
                (group,) = unknown
                gone -= sum(
                    n * (groups.sizes[x] - counts[x]) for x, n in repeats.items() if x != group
                )
                counts[group] = groups.sizes[group] - gone // repeats[group]
        return counts


def paired_weights(
    own: list[keras.Variable], theirs: list[keras.Variable]
) -> list[tuple[keras.Variable, keras.Variable]]:
    """Two layers' weights by position, or by name where one has a bias, say, and the other none."""
    if len(own) == len(theirs):
        return list(zip(own, theirs, strict=True))
    by_name = {weight.name: weight for weight in theirs}
    return [(weight, by_name[weight.name]) for weight in own if weight.name in by_name]
