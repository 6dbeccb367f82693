"""Get each batch's targets before its step, from the cache or from the teacher."""

import warnings
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_kd import distribute
from keras_kd.common.specs import any_batch_like
from keras_kd.common.types import Strategy, Tree
from keras_kd.probing.probe import Readings
from keras_kd.teachers.cache import rows
from keras_kd.teachers.cache.fingerprint import Identity, UnsafeToCache
from keras_kd.teachers.cache.store import TeacherCache
from keras_kd.teachers.keras_model import FrozenPass


class TeacherTargets:
    """Turns the batch's `x` into what the step needs from the teacher.

    Args:
        frozen_pass: The teacher.
        summarize: From the teacher's readings to the targets.
        cache: Where to remember them.
        strategy: Whose replicas run the teacher.
        mode: How to run it.
    """

    def __init__(
        self,
        frozen_pass: FrozenPass,
        summarize: Callable[[Readings], Tree],
        cache: TeacherCache,
        strategy: Strategy,
        mode: distribute.Mode,
    ) -> None:
        self._pass, self._summarize, self._cache, self._mode = frozen_pass, summarize, cache, mode
        self._reader = frozen_pass.reader
        self._prepare = distribute.on_replicas(
            strategy, self._reader.inputs, mode._replace(xla=False)
        )
        self._compute = distribute.on_replicas(strategy, self._targets, mode)
        self._caching = cache.max_bytes > 0
        self._identity: Identity | None = None
        self._verified = False
        self._wasted_fills, self._hits_at_opening = 0, -1
        self._layouts: dict[tuple, rows.Layout] = {}

    def live(self, x: Tree) -> Tree:
        """The targets for one replica, computed in the caller's own graph."""
        return self._targets(self._reader.inputs(x))

    def fetch(self, xs: Sequence[Tree], training: bool, may_have_changed: bool) -> Sequence[Tree]:
        """The targets for each local replica's `x`.

        Args:
            xs: One for each local replica.
            training: Whether this is training or validation data.
            may_have_changed: Whether foreign code, which could change the teacher, runs between
                steps. Otherwise the teacher is checked once in each pass over the data.
        """
        inputs = self._prepare(xs) if self._reader.preprocesses else xs
        if self._caching and self._cache.looks_at_next(training):
            try:
                return self._through_cache(inputs, training, may_have_changed)
            except UnsafeToCache as reason:
                self._caching = False
                self._cache.close(f"off, because {reason}")
                if self._cache.folder:
                    warnings.warn(f"`teacher_cache` is {self._cache.status}.", stacklevel=2)
        return self._compute(inputs)

    def end_pass(self) -> None:
        self._verified = False
        self._cache.end_pass()

    def _targets(self, inputs: Tree) -> Tree:
        read = self._pass.run if self._mode.eager else self._pass.traced
        return self._summarize(read(inputs))

    def _through_cache(
        self, inputs: Sequence[Tree], training: bool, verify: bool
    ) -> Sequence[Tree]:
        signature, *others = {rows.signature_of(x) for x in inputs}
        if signature is None or others:
            raise UnsafeToCache("the teacher's inputs are not dense tensors with one row each")
        if verify or not self._verified:
            self._verify(inputs[0], often=verify)

        computed = None
        if signature not in self._layouts:  # Only an answer shows what the rows look like.
            computed = self._compute(inputs)
            self._layouts[signature] = rows.Layout(signature, computed[0])
        layout = self._layouts[signature]
        keys = [layout.keys(x) for x in inputs]
        found = [self._cache.get(own, training) for own in keys]
        if computed is None and any(map(any, found)):
            return self._complete(inputs, keys, found, layout, training)

        computed = computed or self._compute(inputs)
        if self._cache.accepts(training):
            for own, targets in zip(keys, computed, strict=True):
                self._cache.put(own, layout.pack(targets), training)
        return computed

    def _complete(
        self,
        inputs: Sequence[Tree],
        keys: Sequence[list[int]],
        found: Sequence[list],
        layout: rows.Layout,
        training: bool,
    ) -> Sequence[Tree]:
        """The targets from the rows that were found, and from the teacher for the rest."""
        if any(None in own for own in found):
            missing = [[i for i, row in enumerate(own) if row is None] for own in found]
            computed = self._compute(list(map(self._subset, inputs, missing, map(len, found))))
            for replica, indices in enumerate(missing):
                packed = layout.pack(computed[replica])[: len(indices)]
                self._cache.put([keys[replica][i] for i in indices], packed, training)
                for index, row in zip(indices, packed, strict=True):
                    found[replica][index] = row
        return [layout.unpack(own) for own in found]

    def _subset(self, inputs: Tree, indices: list[int], size: int) -> Tree:
        # Every replica needs a row, and XLA compiles anew for every size.
        length = max(len(indices), 1)
        if self._mode.xla:
            length = min(1 << (length - 1).bit_length(), size)
        return rows.take(inputs, indices + [0] * (length - len(indices)))

    def _verify(self, inputs: Tree, often: bool) -> None:
        """Opens the cache for the teacher as it is now."""
        if self._identity is None:
            self._identity = self._audit(inputs)
        fingerprint = self._identity.fingerprint(often)
        if fingerprint != self._cache.identity:
            wasted = self._cache.hits == self._hits_at_opening
            self._wasted_fills = self._wasted_fills + 1 if wasted else 0
            if self._wasted_fills > 2:
                raise UnsafeToCache("the teacher keeps changing")
            self._cache.open(fingerprint)
            self._hits_at_opening = self._cache.hits
        self._verified = True

    def _audit(self, inputs: Tree) -> Identity:
        function = tf.function(lambda x: self._summarize(self._pass.run(x)), autograph=False)
        try:
            traced = function.get_concrete_function(any_batch_like(inputs))
        except rows.BATCH_ERRORS as error:
            raise UnsafeToCache("the teacher needs a fixed batch size") from error
        identity = Identity(traced)
        rows.check_independent(traced, inputs, self._pass.tolerance)
        return identity
