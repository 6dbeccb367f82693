"""Choose where to cut, so that the least is lost."""

import collections
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence

import keras
import numpy as np

from keras_kd.students import hub
from keras_kd.students.dials import Dial, Position
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.importance import Importance

_GIVEN_BACK = 32  # Steps at most, as each takes a look at every dial.


class Cut:
    """The position of every dial, with the cost and the estimated error that follow."""

    def __init__(self, graph: ChannelGraph, importance: Importance, dials: Sequence[Dial]) -> None:
        self._graph, self._importance = graph, importance
        self._places = dict.fromkeys(dials, 0)
        self.counts = {x: n for dial in dials for x, n in dial.positions[0].counts.items()}
        self.cost = float(graph.cost)
        self._dropped_steps: collections.Counter[int] = collections.Counter()
        # For each piece of work and each of its axes: its size, and the groups that make it up.
        self._axes = [
            [(len(x), graph.groups.repeats(x)) for x in work.axes if isinstance(x, np.ndarray)]
            for work in graph.work
        ]
        self._work_of_group, self._work_of_step = (collections.defaultdict(set) for _ in range(2))
        for index, work in enumerate(graph.work):
            self._work_of_step[work.step].add(index)
            for group in graph.groups.on(work.axes):
                self._work_of_group[group].add(index)

    @property
    def share(self) -> float:
        return self.cost / max(self._graph.cost, 1)

    @property
    def dropped(self) -> set[keras.Layer]:
        return {layer for dial in self._places for layer in self._position(dial).layers}

    @property
    def sums(self) -> set[keras.Layer]:
        """The layers in which the dropped blocks end."""
        return {block.sum.layer for dial in self._places for block in self._position(dial).blocks}

    @property
    def has_widths(self) -> bool:
        return not all(dial.is_depth for dial in self._places)

    def config_of(self, owner: keras.Layer) -> dict[hub.Key, int]:
        own = (self._position(dial) for dial in self._places if dial.owner is owner)
        return {key: value for position in own for key, value in position.config.items()}

    def set_width(self, share: float) -> None:
        """Turns each dial of a width to the nearest position, or the larger of two."""
        for dial in self._places:
            if not dial.is_depth:
                self._turn(
                    dial, int(np.argmin([round(abs(x.share - share), 9) for x in dial.positions]))
                )

    def drop_blocks(self, count: int) -> int:
        """Drops that many of the least important, as far as there are any. Returns how many."""
        dials = [dial for dial in self._places if dial.is_depth]
        steps = [(self._effect(dial, 1)[0], number) for number, dial in enumerate(dials)]
        heapq.heapify(steps)
        dropped = 0
        while steps and dropped < count:
            dial = dials[number := heapq.heappop(steps)[1]]
            self._turn(dial, place := self._places[dial] + 1)
            dropped += 1
            if place + 1 < len(dial.positions):
                heapq.heappush(steps, (self._effect(dial, place + 1)[0], number))
        return dropped

    def reach(self, share: float) -> None:
        """Takes the step that loses least for what it saves, until the cost is at most `share`."""
        limit, dials = share * self._graph.cost * (1 + 1e-9), list(self._places)
        steps = [(self._price(dial), number) for number, dial in enumerate(dials)]
        heapq.heapify(steps)
        while steps and self.cost > limit:
            # A price can only have risen since it was noted, as other cuts leave less to save.
            _, number = heapq.heappop(steps)
            dial, price = dials[number], self._price(dials[number])
            if price == math.inf:
                continue
            if not steps or price <= steps[0][0]:
                self._turn(dial, self._places[dial] + 1)
                price = self._price(dial)
            heapq.heappush(steps, (price, number))
        self._give_back(limit)

    def _give_back(self, limit: float) -> None:
        """The last step may have saved more than was needed."""
        for _ in range(_GIVEN_BACK):
            effects = [
                (x, *self._effect(x, place - 1)) for x, place in self._places.items() if place
            ]
            fitting = [x for x in effects if x[1] < 0 and 0 < x[2] <= limit - self.cost]
            if not fitting:
                return
            dial = min(fitting, key=lambda x: x[1] / x[2])[0]
            self._turn(dial, self._places[dial] - 1)

    def _position(self, dial: Dial) -> Position:
        return dial.positions[self._places[dial]]

    def _price(self, dial: Dial) -> float:
        """The error that the dial's next step adds, for each multiply-add that it saves."""
        if self._places[dial] + 1 == len(dial.positions):
            return math.inf
        error, cost = self._effect(dial, self._places[dial] + 1)
        return max(error, 0.0) / -cost if cost < 0 else math.inf

    def _effect(self, dial: Dial, place: int) -> tuple[float, float]:
        """How the error and the cost would change if a dial were turned to this place."""
        before, cost = self._places[dial], self.cost
        work = self._work_of(dial, place)
        groups = {x for index in work for _, repeats in self._axes[index] for x in repeats}
        groups = groups if dial.is_depth else set(dial.positions[-1].counts)
        error = self._error(dial, groups)
        self._turn(dial, place)
        effect = self._error(dial, groups) - error, self.cost - cost
        self._turn(dial, before)
        return effect

    def _turn(self, dial: Dial, place: int) -> None:
        work, old, new = self._work_of(dial, place), self._position(dial), dial.positions[place]
        self.cost -= self._cost(work)
        self._places[dial] = place
        for group in old.counts:
            del self.counts[group]
        self.counts |= new.counts
        self._dropped_steps.subtract(step for block in old.blocks for step in block.steps)
        self._dropped_steps.update(step for block in new.blocks for step in block.steps)
        self.cost += self._cost(work)

    def _work_of(self, dial: Dial, place: int) -> set[int]:
        """What changes between the dial's position and this place."""
        changed = set(self._position(dial).blocks) ^ set(dial.positions[place].blocks)
        parts = [self._work_of_group[group] for group in dial.positions[-1].counts]
        parts += [self._work_of_step[step] for block in changed for step in block.steps]
        return set(itertools.chain(*parts))

    def _cost(self, work: Iterable[int]) -> float:
        sizes, total = self._graph.groups.sizes, 0.0
        for index in filter(self._is_done, work):
            shares = (
                1
                - sum(n * (sizes[x] - self.counts.get(x, sizes[x])) for x, n in repeats.items())
                / size
                for size, repeats in self._axes[index]
            )
            total += self._graph.work[index].amount * math.prod(shares)
        return total

    def _is_done(self, work: int) -> bool:
        return not self._dropped_steps[self._graph.work[work].step]

    def _error(self, dial: Dial, groups: set[int]) -> float:
        used = (x for x in groups if any(map(self._is_done, self._work_of_group[x])))
        error = sum(self._importance.error(group, self.counts) for group in used)
        return error + sum(self._importance.silencing[x.last] for x in self._position(dial).blocks)
