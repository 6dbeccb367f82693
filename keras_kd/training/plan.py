"""All that follows from one `compile` and its first batch, and the steps that carry it out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import tree
from keras.utils import unpack_x_y_sample_weight

from keras_kd import distribute
from keras_kd.common.rows import count_rows
from keras_kd.common.specs import spec_of
from keras_kd.common.types import Logs, Tensor, Tree
from keras_kd.losses import LogitLoss
from keras_kd.objective.labels import find_label_losses
from keras_kd.objective.objective import Objective
from keras_kd.objective.pairing import find_agreement, pair_taps, with_task
from keras_kd.probing.gradient_reach import weights_beyond
from keras_kd.probing.probe import ModelProbe
from keras_kd.teachers.base import TeacherPass
from keras_kd.teachers.cache.source import TargetSource
from keras_kd.training import arguments
from keras_kd.training.chance import ChanceCheck
from keras_kd.training.setup import Setup


class Feed(NamedTuple):
    """One replica's argument of a step."""

    batch: Tree  # `(x, y, sample_weight)`, cut to what was given.
    targets: Tree  # `None` makes the step run the teacher.
    counted: Tensor | None  # 0 where the rows are copies of another replica's.


class TrainingPlan:
    """What each step computes. Making it runs every check that needs data.

    A batch flows one way: `targets`, then the student's pass, the terms and the update.
    """

    def __init__(self, setup: Setup, batch: Tree) -> None:
        x, y, sample_weight = unpack_x_y_sample_weight(batch)
        teacher, student = _probe_models(setup, x)
        labels = find_label_losses(setup.compiled, student.table, y, sample_weight)
        paired = pair_taps(setup.losses, teacher.table, student.table)
        terms = [with_task(term, labels).built() for term in paired]
        alpha = setup.alpha if labels else 0.0
        features_only = alpha == 0 and not any(term.reads_scores for term in terms)
        agreement = (
            None if features_only else find_agreement(terms, teacher.table, student.table, labels)
        )

        self.setup, self._student = setup, student
        self.objective = Objective(terms, labels, alpha, setup.auto_weights, agreement)
        setup.compiled.build_metrics(y, student.table.output_specs)
        arguments.check_built(setup)
        self._source = TargetSource(
            teacher, self.objective.targets, setup.cache, setup.strategy, setup.mode
        )
        self._chance = ChanceCheck(agreement, labels)
        self._measure_gradients = self.compiled(self._gradient_norms, xla=False)
        # Weight decay, regularisers and BatchNorm would move the layers that no term reaches.
        tapped = tree.flatten([term.student for term in terms])
        self._idle = weights_beyond(student, tapped) if features_only else []

    def check(self, batch: Tree, training: bool) -> None:
        """Raises if the steps cannot run on batches like this one."""
        rows = count_rows(batch[0]) * self.setup.strategy.num_replicas_in_sync
        for loss in self.setup.losses:
            loss.check_batch_size(rows)
        if training:
            if not self._trained_weights():
                raise ValueError(
                    f"The student '{self.setup.student.model.name}' has no trainable weight that "
                    "the losses reach. Unfreeze it with `trainable = True`, or tap a later layer."
                )
            self.setup.build_optimizer()

    def compiled(
        self, step: Callable[[Feed], Logs], xla: bool = True
    ) -> Callable[[Sequence[Feed]], Logs]:
        """`step` as a function of a feed for each local replica."""
        setup = self.setup
        mode = setup.mode._replace(xla=xla and setup.mode.xla)
        return distribute.step_function(setup.strategy, step, mode, setup.optimizer, setup.logs)

    def targets(
        self, batches: Sequence[Tree], training: bool, teacher_may_change: bool
    ) -> Sequence[Tree]:
        """What the step needs from the teacher, for each local replica's batch."""
        targets = self._source.fetch([batch[0] for batch in batches], training, teacher_may_change)
        if training:
            self._chance.observe(batches[0], targets[0])
        return targets

    def before_update(self, feeds: Sequence[Feed]) -> None:
        self.setup.auto_weights.before_update(lambda: self._measure_gradients(feeds))

    def train_step(self, feed: Feed) -> Logs:
        optimizer, feed = self.setup.optimizer, self._with_targets(feed)
        with _restored([w for w in self._idle if not w.trainable]), tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_sum(self._loss_parts(feed, training=True)))
        weights = self._trained_weights()
        distribute.apply(optimizer, tape.gradient(loss, weights), weights)
        distribute.average_statistics(self.setup.student.model)
        return self.setup.logs()

    def test_step(self, feed: Feed) -> Logs:
        self._loss_parts(self._with_targets(feed), training=False)
        return self.setup.logs()

    def expect_new_data(self) -> None:
        self._source.expect_new_data()

    def end_pass(self) -> None:
        self._chance.conclude()
        self._source.end_pass()

    def _with_targets(self, feed: Feed) -> Feed:
        if feed.targets is not None:
            return feed
        return feed._replace(targets=self._source.live(feed.batch[0]))

    def _loss_parts(self, feed: Feed, training: bool) -> Tensor:
        """Runs the student once, updates the logs, and returns this replica's parts of the loss."""
        student, compiled, optimizer = self.setup.student, self.setup.compiled, self.setup.optimizer
        x, y, sample_weight = unpack_x_y_sample_weight(feed.batch)
        inputs = student.inputs(x, training)
        with distribute.own_added_losses(student.model):
            result = self._student.run(inputs, training)
        regularisers = student.model.losses
        compiled.update_metrics(
            *distribute.counted_rows((y, result.outputs, sample_weight), feed.counted)
        )
        return self.objective(
            result.values,
            feed.targets,
            compiled.match_labels(y, result.outputs, sample_weight),
            regularisers,
            sample_weight,
            step=0 if optimizer is None else tf.convert_to_tensor(optimizer.iterations),
            counted=feed.counted,
        )

    def _gradient_norms(self, feed: Feed) -> Logs:
        def forward() -> dict[str, Tensor]:
            return self.objective.apart_from_auto(self._loss_parts(self._with_targets(feed), True))

        return self.setup.auto_weights.measure(forward, self.setup.student.model.trainable_weights)

    def _trained_weights(self) -> list[keras.Variable]:
        idle = set(map(id, self._idle))
        return [weight for weight in self.setup.trainable_variables() if id(weight) not in idle]


def _probe_models(setup: Setup, x: Tree) -> tuple[TeacherPass, ModelProbe]:
    """Both models, with the heads known of all taps that may score classes."""
    teacher, student = setup.trace(spec_of(x))
    terms = pair_taps(setup.losses, teacher.table, student.table)
    outputs_count = setup.compiled.has_loss or any(term.reads_scores for term in terms)
    scored = []
    for table, side in (teacher.table, "teacher"), (student.table, "student"):
        taps = [
            tap
            for term in terms
            for tap in tree.flatten(getattr(term, side))
            if tap.is_output or isinstance(term.loss, LogitLoss)
        ]
        scored.append({tap.key for tap in taps + table.outputs * outputs_count})
    return teacher.checked_on(x, scored[0]), student.with_heads_from_values(x, scored[1])


@contextlib.contextmanager
def _restored(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Gives the variables their old values back after the block."""
    before = [tf.identity(variable.value) for variable in variables]
    yield
    for variable, value in zip(variables, before, strict=True):
        variable.assign(value)
