"""Get each batch's targets before its step, from the cache or from the teacher."""

import functools
import math
import timeit
import warnings
from collections.abc import Callable, Sequence

import tensorflow as tf
from keras import tree

from keras_kd import distribute
from keras_kd.common.host import for_each_on_host, on_host
from keras_kd.common.rows import take_rows
from keras_kd.common.types import Strategy, Tree
from keras_kd.probing.records import TapValues
from keras_kd.teachers.base import TeacherPass, UnsafeToCache
from keras_kd.teachers.cache.codec import RowCodec, signature_of
from keras_kd.teachers.cache.guard import SectionGuard
from keras_kd.teachers.cache.repeats import RepeatWatch
from keras_kd.teachers.cache.section import Section
from keras_kd.teachers.cache.store import TeacherCache

_SMALL_TEACHER = 2**20  # Bytes, whose fingerprint takes no longer than any pass.
_FEW_ROWS = 4  # A batch is this many times the smaller size for its missing rows.
_STEPS_AS_A_PASS = 500  # Of `train_on_batch`, which does not say where an epoch ends.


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
        self._caching = cache.max_bytes > 0
        self._xla = mode.xla and teacher.supports_xla
        on_replicas = functools.partial(distribute.on_replicas, strategy)
        self._preprocess = for_each_on_host(teacher.inputs, mode.eager)
        # The fingerprint is that of a trace, so only a trace may fill the cache.
        eager = mode.eager and not self._caching
        self._compute = self._runner(on_replicas(self._targets, distribute.Mode(eager, self._xla)))
        self._uncached = self._compute
        if mode.eager:
            self._uncached = self._runner(on_replicas(self._targets, mode))
        self._guard = SectionGuard(teacher, summarize, cache)
        self._codecs: dict[tuple, RowCodec] = {}
        self._pays_at_each_step: bool | None = None
        self._watches: dict[bool, RepeatWatch] = {}  # By whether the data is for training.
        self._unjudged_steps = self._largest_batch = 0
        self._remark = ""

    def live(self, x: Tree) -> Tree:
        """The targets for one replica, computed in the caller's own graph."""
        if self._teacher.consults and not tf.executing_eagerly():
            raise ValueError(
                "This teacher runs outside TensorFlow, so a traced `train_step` or `test_step` of "
                "your own cannot run it. Override `transform_batch` in their place, or compile "
                "with `run_eagerly=True`."
            )
        inputs = self._teacher.inputs(x)
        return self._targets((inputs, self._teacher.consult(inputs)))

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
                self._step_aside(reason)
        return self._uncached(inputs)

    def recall(self, xs: Sequence[Tree], training: bool) -> Sequence[Tree] | None:
        """`fetch` for the rows of many batches at once, if the cache holds all of them."""
        codec, watch = self._codecs.get(signature_of(xs[0]) or ()), self._watches.get(training)
        if not (self._caching and codec and watch) or watch.paused or self._teacher.preprocesses:
            return None
        try:
            section = self._section(xs[0], training, at_each_step=False)
            keys = [codec.keys(x) for x in xs]
            found = list(map(section.get, keys))
            if any(None in rows for rows in found):
                return None
            for own, rows in zip(keys, found, strict=True):
                watch.count(own, hits=self._cache.count(rows))
            return self._complete(section, xs, keys, found, codec, watch)
        except UnsafeToCache as reason:
            self._step_aside(reason)
            return None

    def note_own_step(self, name: str) -> None:
        """Makes the status say that a subclass's step of this name goes past the cache."""
        if self._caching:
            reason = (
                f"off in the subclass's `{name}`, which runs the teacher itself (override "
                "`transform_batch` in its place to change the batch)"
            )
            self._cache.status, self._remark = reason, f", but {reason}"

    def expect_new_data(self) -> None:
        self._watches, self._unjudged_steps = {}, 0
        self._guard.expect_new_data()

    def end_pass(self, whole: bool) -> None:
        """`whole` is false for the single step of `train_on_batch` and its kin."""
        self._unjudged_steps += 1
        section = self._guard.end_pass(flush=whole)
        if section is not None and (whole or self._unjudged_steps >= _STEPS_AS_A_PASS):
            self._unjudged_steps = 0
            for watch in self._watches.values():
                self._judge(watch, section)

    def _targets(self, arguments: tuple[Tree, Tree]) -> Tree:
        return self._summarize(self._teacher.answers(*arguments))

    def _runner(self, targets: Callable) -> Callable[[Sequence[Tree]], Sequence[Tree]]:
        return lambda inputs: targets([(x, self._teacher.consult(x)) for x in inputs])

    def _report(self, status: str) -> None:
        self._cache.status = status + self._remark

    def _step_aside(self, reason: UnsafeToCache) -> None:
        self._caching = False
        self._guard.abandon()
        self._report(f"off, because {reason}")
        if self._cache.folder or self._guard.is_opaque:
            warnings.warn(f"`teacher_cache` is {self._cache.status}.", stacklevel=2)

    def _section(self, inputs: Tree, training: bool, at_each_step: bool) -> Section:
        section, is_new = self._guard.section(inputs, at_each_step)
        if is_new or training not in self._watches:
            self._watches = {} if is_new else self._watches
            self._watches[training] = RepeatWatch(until_full=bool(self._cache.folder))
            self._report("on")
        return section

    def _judge(self, watch: RepeatWatch, section: Section) -> None:
        """Frees the rows of a stream that gains nothing from them."""
        full = section.full
        if (unused := watch.end_pass(full)) is None:
            return
        if full and len(section) > len(unused) and watch.try_once_more():
            section.clear()  # Other data has taken the room.
        else:
            section.remove(unused)
            self._report("the rows do not fit" if full else "the inputs do not repeat")

    def _through_cache(
        self, inputs: Sequence[Tree], training: bool, at_each_step: bool
    ) -> Sequence[Tree]:
        signature, *others = {signature_of(x) for x in inputs}
        if signature is None or others:
            raise UnsafeToCache("the teacher's inputs are not dense tensors with one row each")
        if at_each_step and not self._is_worth_checking_each_step(inputs):
            self._report(
                "off while your code runs between steps, because it takes less time to run this "
                "teacher than to check that it is unchanged"
            )
            return self._uncached(inputs)
        section = self._section(inputs[0], training, at_each_step)
        computed = None
        if signature not in self._codecs:  # Only an answer shows what the rows look like.
            computed = self._compute(inputs)
            self._codecs[signature] = RowCodec(signature, computed[0])
        codec, watch = self._codecs[signature], self._watches[training]
        keys = [codec.keys(x) for x in inputs]
        self._largest_batch = max(self._largest_batch, *map(len, keys))
        found = [self._look_up(section, own, watch) for own in keys]
        if computed is None and any(map(any, found)):
            return self._complete(section, inputs, keys, found, codec, watch)

        computed = computed or self._compute(inputs)
        if not (watch.paused or section.full):
            self._guard.spot_check(inputs[0], computed[0])
            for own, targets in zip(keys, computed, strict=True):
                self._store(section, own, codec.pack(targets), watch)
        return computed

    def _is_worth_checking_each_step(self, inputs: Sequence[Tree]) -> bool:
        """A large embedding, for one, takes far longer to hash than to look a few rows up in."""

        def seconds(function: Callable[[], object]) -> float:
            return min(timeit.repeat(function, number=1, repeat=2))  # The first call traces.

        def run_teacher() -> object:
            return [x.numpy() for x in tree.flatten(self._compute(inputs))]

        if self._pays_at_each_step is None:
            fingerprint = self._guard.fingerprinter(inputs[0])
            # At half a pass, the first epoch's checks are paid back in the second.
            self._pays_at_each_step = fingerprint.nbytes <= _SMALL_TEACHER or (
                2 * seconds(lambda: fingerprint(often=True)) < seconds(run_teacher)
            )
        return self._pays_at_each_step

    def _look_up(
        self, section: Section, keys: Sequence[int], watch: RepeatWatch
    ) -> list[bytes | None]:
        rows, paused = section.get(keys), watch.paused
        watch.count(keys, hits=self._cache.count(rows))
        if paused and not watch.paused:
            self._report("on")
        return rows

    def _store(
        self, section: Section, keys: Sequence[int], rows: Sequence[bytes], watch: RepeatWatch
    ) -> None:
        watch.unused_keys += self._guard.put(keys, rows)
        if section.full:
            self._report("full")

    def _complete(
        self,
        section: Section,
        inputs: Sequence[Tree],
        keys: Sequence[list[int]],
        found: Sequence[list],
        codec: RowCodec,
        watch: RepeatWatch,
    ) -> Sequence[Tree]:
        """The targets from the rows that were found, and from the teacher for the rest."""
        hits = [i for i, row in enumerate(found[0]) if row] if self._guard.is_opaque else []
        if any(None in own for own in found):
            missing = [[i for i, row in enumerate(own) if row is None] for own in found]
            computed = self._compute(list(map(self._subset, inputs, missing)))
            for replica, indices in enumerate(missing):
                packed = codec.pack(computed[replica])[: len(indices)]
                if not watch.paused:
                    self._store(section, [keys[replica][i] for i in indices], packed, watch)
                for index, row in zip(indices, packed, strict=True):
                    found[replica][index] = row
        targets = [codec.unpack(own) for own in found]
        self._guard.confirm_hits(inputs[0], targets[0], hits)
        return targets

    def _subset(self, inputs: Tree, indices: list[int]) -> Tree:
        length = max(len(indices), 1)  # Every replica needs a row.
        if self._xla:  # It compiles anew for every size, so there are only two.
            few = math.ceil(self._largest_batch / _FEW_ROWS)
            length = few if length <= few else self._largest_batch
        with on_host():
            return take_rows(inputs, indices + [0] * (length - len(indices)))
