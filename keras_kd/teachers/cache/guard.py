"""See to it that a section only ever holds the answers of the teacher that it is named after."""

from collections.abc import Callable, Sequence

from keras_kd.common.rows import take_rows
from keras_kd.common.types import Tree
from keras_kd.probing.records import TapValues
from keras_kd.teachers.base import Fingerprinter, TeacherPass, UnsafeToCache
from keras_kd.teachers.cache.codec import signature_of
from keras_kd.teachers.cache.section import Section
from keras_kd.teachers.cache.store import TeacherCache

_WASTED_FILLS = 2  # Of teachers that changed before any hit, after which caching stops.


class SectionGuard:
    """One plan's access to the cache. Its methods raise `UnsafeToCache`.

    Args:
        teacher: Whose answers are stored.
        summarize: From those to the targets.
        cache: Where they are stored.
    """

    def __init__(
        self, teacher: TeacherPass, summarize: Callable[[TapValues], Tree], cache: TeacherCache
    ) -> None:
        self._teacher, self._summarize, self._cache = teacher, summarize, cache
        self._fingerprinter: Fingerprinter | None = None
        self._traced_signature: tuple | None = None
        self._section: Section | None = None
        self._verified = self._at_each_step = self._caught_up = False
        self._wasted_fills, self._hits_at_opening, self._stored_batches = 0, -1, 0
        self._hits_confirmed = False

    @property
    def is_opaque(self) -> bool:
        return bool(self._fingerprinter and self._fingerprinter.is_opaque)

    def fingerprinter(self, inputs: Tree) -> Fingerprinter:
        if self._fingerprinter is None:
            self._fingerprinter = self._teacher.fingerprinter(self._summarize, inputs)
            self._traced_signature = signature_of(inputs)
        return self._fingerprinter

    def section(self, inputs: Tree, at_each_step: bool) -> tuple[Section, bool]:
        """The section of the teacher as it is now, and whether it is another than last time."""
        last, self._at_each_step = self._section, at_each_step
        if last is not None and self._verified and not at_each_step:
            return last, False
        fingerprint = self.fingerprinter(inputs)(often=at_each_step)
        is_new = last is None or fingerprint != last.fingerprint
        if is_new:
            self._leave()
        self._section, self._verified = self._cache.section(fingerprint), True
        if is_new or not self._caught_up:
            self._section.catch_up()
            self._caught_up = True
        return self._section, is_new

    def spot_check(self, inputs: Tree, targets: Tree) -> None:
        """Tests on ever fewer of the batches to be stored that their rows do not interact."""
        if self._fingerprinter and signature_of(inputs) == self._traced_signature:
            self._stored_batches += 1
            if self._stored_batches.bit_count() == 1 and self._fingerprinter.still_applies():
                self._fingerprinter.check_rows(inputs, targets)

    def confirm_hits(self, inputs: Tree, targets: Tree, hits: Sequence[int]) -> None:
        """Asks an opaque teacher about some rows that it has stored, once in each pass."""
        if self._fingerprinter and self.is_opaque and hits and not self._hits_confirmed:
            self._hits_confirmed = True
            self._fingerprinter.check_rows(*take_rows((inputs, targets), hits))

    def put(self, keys: Sequence[int], rows: Sequence[bytes]) -> list[int]:
        """Stores rows that the teacher has just made. Returns the keys of those that it kept."""
        section = self._section
        if section is None or not (self._fingerprinter and self._fingerprinter.still_applies()):
            return []
        added = section.put(keys, rows)
        if section.shards and section.shards.flush_is_due:
            self._flush(section)
        return added

    def expect_new_data(self) -> None:
        self._caught_up, self._hits_confirmed, self._wasted_fills = False, False, 0

    def end_pass(self, flush: bool) -> Section | None:
        section, self._verified = self._section, False
        if flush and self.is_opaque:
            self._hits_confirmed, self._stored_batches = False, 0
        if section is not None:
            if section.shards and (flush or section.shards.flush_is_due):
                self._flush(section)
            section.end_pass()
        return section

    def abandon(self) -> None:
        if self._section is not None:
            self._section.clear()
            self._section.end_pass()
        self._section = None

    def _leave(self) -> None:
        """Frees the rows of the teacher as it was."""
        wasted = self._cache.hits == self._hits_at_opening
        self._wasted_fills = self._wasted_fills + 1 if wasted else 0
        self._hits_at_opening = self._cache.hits
        if self._wasted_fills > _WASTED_FILLS:
            raise UnsafeToCache("the teacher keeps changing")
        self.abandon()

    def _flush(self, section: Section) -> None:
        assert self._fingerprinter and section.shards
        # The data's own code, or another thread, may have changed the teacher in mid-pass.
        unchecked = section.shards.has_pending and not self._at_each_step
        if unchecked and self._fingerprinter(often=False) != section.fingerprint:
            section.clear()
        section.flush()
