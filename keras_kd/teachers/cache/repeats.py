"""Stop storing rows when the inputs do not repeat, as under random augmentation."""

from collections.abc import Sequence

_USEFUL_HIT_RATE = 0.1
_USELESS_PASSES = 2
_SAMPLED_KEYS = 1024
_RETURNED_SHARE = 0.1  # Of the sampled keys, at which the inputs count as repeating after all.


class RepeatWatch:
    """Judges one stream of inputs by its hit rate: the training data, or the validation data.

    Args:
        until_full: Keep storing for as long as there is room, as a later run may gain from it.
    """

    def __init__(self, until_full: bool) -> None:
        self.paused = False
        self.unused_keys: list[int] = []  # Stored since the last pass that had enough hits.
        self._until_full = until_full
        self._hits = self._lookups = self._useless_passes = 0
        self._sample: set[int] = set()  # Of the freed keys, to notice inputs that repeat slowly.
        self._resume_below = 0.0
        self._tried_again = False

    def count(self, keys: Sequence[int], hits: int) -> None:
        self._hits += hits
        self._lookups += len(keys)
        if self.paused:
            self._sample.difference_update(keys)
            if len(self._sample) < self._resume_below:
                self.paused, self._until_full = False, True
                self._hits = self._lookups = 0

    def end_pass(self, full: bool) -> list[int] | None:
        """If the stream pauses now, returns the keys of the rows to free."""
        hits, lookups, self._hits, self._lookups = self._hits, self._lookups, 0, 0
        if self.paused or not lookups:
            return None
        if hits >= _USEFUL_HIT_RATE * lookups:
            self.unused_keys, self._useless_passes = [], 0
            return None
        self._useless_passes += 1
        if self._useless_passes < _USELESS_PASSES or (self._until_full and not full):
            return None
        freed, self.unused_keys = self.unused_keys, []
        self.paused, self._useless_passes = True, 0
        self._sample = set() if full else set(freed[:_SAMPLED_KEYS])
        self._resume_below = (1 - _RETURNED_SHARE) * len(self._sample)
        return freed

    def try_once_more(self) -> bool:
        """Ends the pause, unless that was tried before."""
        if self._tried_again:
            return False
        self.paused, self._tried_again = False, True
        return True
