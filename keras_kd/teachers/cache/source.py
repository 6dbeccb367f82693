"""Get each batch's targets before its step, from the cache or from the teacher."""

import warnings
from collections.abc import Callable, Sequence

from keras_kd import distribute
from keras_kd.common.rows import take_rows
from keras_kd.common.types import Strategy, Tree
from keras_kd.probing.records import TapValues
from keras_kd.teachers.base import Fingerprinter, TeacherPass, UnsafeToCache
from keras_kd.teachers.cache.codec import RowCodec, signature_of
from keras_kd.teachers.cache.repeats import RepeatWatch
from keras_kd.teachers.cache.store import TeacherCache

_WASTED_FILLS = 2  # Of teachers that changed before any hit, after which caching stops.


class TargetSource:
    """Turns the batch's `x` into what the step needs from the teacher, and decides what to cache.

    Args:
        teacher: Answers for the rows that the cache lacks.
        summarize: From the teacher's answers to the targets.
        cache: Where to keep those.
        strategy: Whose replicas run the teacher.
        mode: How to run it.
    """

    def __init__(
        self,
        teacher: TeacherPass,
        summarize: Callable[[TapValues], Tree],
        cache: TeacherCache,
        strategy: Strategy,
        mode: distribute.Mode,
    ) -> None:
        self._teacher, self._summarize, self._cache = teacher, summarize, cache
        self._xla = mode.xla and teacher.supports_xla
        self._preprocess = distribute.on_replicas(
            strategy, teacher.inputs, mode._replace(xla=False)
        )
        self._compute = distribute.on_replicas(
            strategy, self._targets, mode._replace(xla=self._xla)
        )
        self._caching = cache.max_bytes > 0
        self._fingerprinter: Fingerprinter | None = None
        self._verified = False
        self._wasted_fills, self._hits_at_opening = 0, -1
        self._codecs: dict[tuple, RowCodec] = {}
        self._watches = self._new_watches()

    def live(self, x: Tree) -> Tree:
        """The targets for one replica, computed in the caller's own graph."""
        return self._targets(self._teacher.inputs(x))

    def fetch(self, xs: Sequence[Tree], training: bool, may_have_changed: bool) -> Sequence[Tree]:
        """The targets for each local replica's `x`.

        Args:
            xs: One for each local replica.
            training: Whether this is training or validation data.
            may_have_changed: Whether the user's code, which could change the teacher, runs between
                steps. Otherwise the teacher is checked once in each pass over the data.
        """
        inputs = self._preprocess(xs) if self._teacher.preprocesses else xs
        if self._caching:
            try:
                return self._through_cache(inputs, training, may_have_changed)
            except UnsafeToCache as reason:
                self._caching = False
                self._cache.close(f"off, because {reason}")
                if self._cache.folder:
                    warnings.warn(f"`teacher_cache` is {self._cache.status}.", stacklevel=2)
        return self._compute(inputs)

    def expect_new_data(self) -> None:
        for watch in self._watches.values():
            watch.paused = False

    def end_pass(self) -> None:
        self._verified = False
        self._cache.flush()
        for watch in self._watches.values():
            full = self._cache.full
            if (unused := watch.end_pass(full)) is not None:
                self._cache.remove(unused)
                self._cache.status = "the rows do not fit" if full else "the inputs do not repeat"

    def _new_watches(self) -> dict[bool, RepeatWatch]:
        return {training: RepeatWatch(bool(self._cache.folder)) for training in (True, False)}

    def _targets(self, inputs: Tree) -> Tree:
        return self._summarize(self._teacher.answers(inputs))

    def _through_cache(
        self, inputs: Sequence[Tree], training: bool, verify: bool
    ) -> Sequence[Tree]:
        signature, *others = {signature_of(x) for x in inputs}
        if signature is None or others:
            raise UnsafeToCache("the teacher's inputs are not dense tensors with one row each")
        if verify or not self._verified:
            self._verify(inputs[0], often=verify)

        computed = None
        if signature not in self._codecs:  # Only an answer shows what the rows look like.
            computed = self._compute(inputs)
            self._codecs[signature] = RowCodec(signature, computed[0])
        codec, watch = self._codecs[signature], self._watches[training]
        keys = [codec.keys(x) for x in inputs]
        found = [self._look_up(own, watch) for own in keys]
        if computed is None and any(map(any, found)):
            return self._complete(inputs, keys, found, codec, watch)

        computed = computed or self._compute(inputs)
        if not (watch.paused or self._cache.full):
            for own, targets in zip(keys, computed, strict=True):
                watch.unused_keys += self._cache.put(own, codec.pack(targets))
        return computed

    def _look_up(self, keys: Sequence[int], watch: RepeatWatch) -> list[bytes | None]:
        rows, paused = self._cache.get(keys), watch.paused
        watch.count(keys, hits=len(rows) - rows.count(None))
        if paused and not watch.paused:
            self._cache.status = "on"
        return rows

    def _complete(
        self,
        inputs: Sequence[Tree],
        keys: Sequence[list[int]],
        found: Sequence[list],
        codec: RowCodec,
        watch: RepeatWatch,
    ) -> Sequence[Tree]:
        """The targets from the rows that were found, and from the teacher for the rest."""
        if any(None in own for own in found):
            missing = [[i for i, row in enumerate(own) if row is None] for own in found]
            computed = self._compute(list(map(self._subset, inputs, missing, map(len, found))))
            for replica, indices in enumerate(missing):
                packed = codec.pack(computed[replica])[: len(indices)]
                if not watch.paused:
                    watch.unused_keys += self._cache.put(
                        [keys[replica][i] for i in indices], packed
                    )
                for index, row in zip(indices, packed, strict=True):
                    found[replica][index] = row
        return [codec.unpack(own) for own in found]

    def _subset(self, inputs: Tree, indices: list[int], size: int) -> Tree:
        # Every replica needs a row, and XLA compiles anew for every size.
        length = max(len(indices), 1)
        if self._xla:
            length = min(1 << (length - 1).bit_length(), size)
        return take_rows(inputs, indices + [0] * (length - len(indices)))

    def _verify(self, inputs: Tree, often: bool) -> None:
        """Opens the cache for the teacher as it is now."""
        if self._fingerprinter is None:
            self._fingerprinter = self._teacher.fingerprinter(self._summarize, inputs)
        fingerprint = self._fingerprinter(often)
        if fingerprint != self._cache.fingerprint:
            wasted = self._cache.hits == self._hits_at_opening
            self._wasted_fills = self._wasted_fills + 1 if wasted else 0
            if self._wasted_fills > _WASTED_FILLS:
                raise UnsafeToCache("the teacher keeps changing")
            self._cache.open(fingerprint)
            self._hits_at_opening = self._cache.hits
            self._watches = self._new_watches()
        self._verified = True
