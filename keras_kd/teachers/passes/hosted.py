"""The pass of a function, of a file, or of an ensemble that has such members."""

import functools
from collections.abc import Collection

from keras_kd.common.types import Tree
from keras_kd.probing.records import TapValues
from keras_kd.teachers.base import TeacherPass
from keras_kd.teachers.external import kinds
from keras_kd.teachers.external.hosted import Hosted, supplying
from keras_kd.teachers.passes.consulting import ConsultingPass


class HostedPass(ConsultingPass):
    @property
    def is_opaque(self) -> bool:
        return any(host.is_opaque for host in self._hosts)

    def identity(self) -> str:
        return repr([host.identity() for host in self._hosts])

    def checked_on(self, x: Tree, scored: Collection[str]) -> TeacherPass:
        # Supplied, or Keras would rewrite the teacher's exceptions.
        with supplying(self._hosts, self.consult(self.inputs(x))):
            return super().checked_on(x, scored)

    def consult(self, inputs: Tree) -> Tree:
        return kinds.consult(self._model, inputs)

    def answers(self, inputs: Tree, consulted: Tree) -> TapValues:
        with supplying(self._hosts, consulted):
            return self._run(inputs, self.shortcuts)

    @functools.cached_property
    def _hosts(self) -> list[Hosted]:
        return kinds.hosts(self._model)

    @property
    def rounding(self) -> float:
        return 3e-2 if any(x.is_half_precision for x in self._hosts) else super().rounding
