"""Several models as one teacher (Hinton, Vinyals and Dean 2015)."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_kd.common.checks import check_choice
from keras_kd.common.private_api import attach_mask, mask_of
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing.heads import Head
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.tasks import TASKS, decide_task
from keras_kd.probing.votes import Votes, attach_votes, mix
from keras_kd.teachers.composite import Composite
from keras_kd.teachers.external.base import StandIn
from keras_kd.teachers.external.kinds import AnyModel, as_teacher, hosts, model_of, stored_keys
from keras_kd.teachers.scores import Scores


@keras.saving.register_keras_serializable("keras_kd")
class Ensemble(Composite):
    """Predicts the mean of its members' probabilities, with the classes last.

    As a teacher, it takes that mean at each loss's temperature. A tap reaches into a member by
    the member's name, as in `"wide/stage3"`, or with its position in front, `"member_0/wide/..."`.

    Args:
        members: Models with the same input and one output each, of logits or probabilities.
            Each may be anything that a Distiller takes as its teacher.
        member_weights: A number of at least 0 for each member. Only their ratios count.
        mean: `"arithmetic"`, or `"geometric"` for the softmax of the mean logits.
        task: `"softmax"` for one class out of several, `"sigmoid"` for independent labels, or
            `"regression"` to average the outputs as they are. By default it follows from the
            members' heads or their compiled losses; failing that, the outputs are logits.

    Example:

    ```python
    ensemble = kd.Ensemble([teacher, other_teacher], member_weights=[2, 1])
    probabilities = ensemble.predict(x)
    distiller = kd.Distiller(ensemble, student)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """

    def __init__(
        self,
        members: Sequence[AnyModel | str | os.PathLike | Callable],
        member_weights: Sequence[float] | None = None,
        mean: str = "arithmetic",
        *,
        task: str | None = None,
        name: str = "ensemble",
        trainable: bool = True,
    ) -> None:
        if not isinstance(members, list | tuple) or not members:
            raise ValueError(f"`members` must be a list of models. Received: members={members!r}")
        super().__init__(name, trainable)
        named = {f"member_{i}": member for i, member in enumerate(members)}
        self._scores = [Scores(model_of(as_teacher(name, x)), name) for name, x in named.items()]
        self.member_weights = _shares(member_weights, len(members))
        self.mean = check_choice("mean", mean, ("arithmetic", "geometric"))
        self.task = check_choice("task", task, (None, *TASKS))
        if not (hosts(self) or stored_keys(self)):
            self.declare_inputs_of(self._scores[0].model)

    @property
    def members(self) -> list[AnyModel]:
        return [x.source if isinstance(x, StandIn) else x for x in self.members_on_input]

    @property
    def members_on_input(self) -> list[keras.Model]:
        return [scores.model for scores in self._scores]

    @property
    def run_eagerly(self) -> bool:
        """Functions and files run outside any graph."""
        return super().run_eagerly or bool(hosts(self))

    @run_eagerly.setter
    def run_eagerly(self, value: bool) -> None:
        keras.Model.run_eagerly.fset(self, value)

    def call(self, inputs: Tree, training: bool = False) -> Tensor:
        answers = [x(self._inputs_of(x.model, inputs), training=training) for x in self._scores]
        task, assumed = self._settle_task()
        kind = "values" if task == "regression" else "logits"
        stacked = ops.stack([answer[kind] for answer in answers], axis=-2)
        votes = Votes(stacked, tuple(self.member_weights), self.mean == "arithmetic", assumed)
        if task == "regression":
            output = mix(votes, temperature=None, sigmoid=False)
        else:
            output = keras.activations.get(task)(mix(votes, 1.0, sigmoid=task == "sigmoid"))
            attach_votes(output, votes)
        masks = [mask_of(answer[kind]) for answer in answers]
        attach_mask(output, next((mask for mask in masks if mask is not None), None))
        return output

    def _inputs_of(self, member: keras.Model, inputs: Tree) -> Tree:
        hidden = () if stored_keys(member) else stored_keys(self)
        return Pipeline(member, hidden=hidden).visible(inputs)

    def _settle_task(self) -> tuple[str, bool]:
        """The task, and whether it is only assumed."""
        outputs = [scores.info for scores in self._scores]
        if len({(len(x.shape), x.shape[-1]) for x in outputs}) > 1:
            raise ValueError(
                "All `members` must score the same classes. "
                f"Received: outputs of shapes {[x.shape for x in outputs]}"
            )
        one_unit = outputs[0].shape[-1] == 1
        known = self.task or decide_task(outputs)
        task = "sigmoid" if one_unit and known in (None, "softmax") else known or "softmax"
        unclear = [x.name for x in self._scores if x.info.head is Head.UNKNOWN]
        if task == "sigmoid" and unclear:
            raise ValueError(
                f"It is unclear whether {unclear} give logits or probabilities. End each in a "
                'Dense layer or a sigmoid, or pass `task="regression"` to average the outputs.'
            )
        return task, known is None

    def arguments(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("members", "member_weights", "mean", "task")}


def _shares(given: Sequence[float] | None, count: int) -> tuple[float, ...]:
    weights = np.ones(count) if given is None else np.asarray(given)
    numeric = weights.dtype.kind in "iuf" and weights.shape == (count,)
    if not (numeric and weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise ValueError(
            f"`member_weights` must be {count} numbers of at least 0, not all of them 0. "
            f"Received: member_weights={given!r}"
        )
    return tuple((weights / weights.sum()).tolist())
