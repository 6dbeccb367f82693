"""All that follows from one `compile` and its first batch, and the steps that carry it out."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf
from keras import tree
from keras.utils import unpack_x_y_sample_weight

from keras_kd import distribute
from keras_kd.common import schedules
from keras_kd.common.rows import count_rows
from keras_kd.common.specs import has_labels, spec_of
from keras_kd.common.types import Logs, Tensor, Tree
from keras_kd.losses import LogitLoss
from keras_kd.objective.auto_weights import SCALE
from keras_kd.objective.counting import BatchCounting
from keras_kd.objective.labels import find_label_losses
from keras_kd.objective.means import Gradient
from keras_kd.objective.objective import Objective, features_only
from keras_kd.objective.own_loss import overrides_loss, own_loss, own_loss_applies
from keras_kd.objective.pairing import find_agreement, pair_taps, with_task
from keras_kd.objective.wide_means import find_wide_head
from keras_kd.probing.gradient_reach import weights_beyond
from keras_kd.probing.padding import PaddingInputs
from keras_kd.probing.probe import ModelProbe
from keras_kd.probing.records import TapValues
from keras_kd.probing.tokens import check_same_tokens
from keras_kd.teachers.base import TeacherPass
from keras_kd.teachers.cache.source import TargetSource
from keras_kd.training import arguments
from keras_kd.training.setup import Prepared, Setup
from keras_kd.training.student_checks import check_inference
from keras_kd.training.teacher_checks import TeacherChecks


class Feed(NamedTuple):
    """One replica's argument of a step."""

    batch: Tree  # `(x, y, sample_weight)`, cut to what was given.
    targets: Tree  # `None` makes the step run the teacher.
    counted: Tensor | None  # 0 where the rows are copies of another replica's.
    teacher_x: Tree = None  # Where there are no targets.


class TrainingPlan:
    """What each step computes. Making it runs every check that needs data.

    A batch flows one way: `targets`, then the student's pass, the terms and the update.
    """

    def __init__(self, setup: Setup, first: Prepared) -> None:
        batch, x = first.batch, first.batch[0]
        schedules.check_alpha(setup.alpha)
        arguments.check_cache(setup.teacher.given, setup.cache)
        PaddingInputs(x, setup.student.model).check()
        teacher, student = _probe_models(setup, x, first.teacher_x)
        self.setup, self._teacher, self._student = setup, teacher, student
        self.objective = objective = _objective(setup, teacher, student, batch)
        arguments.check_built(setup, objective.losses)
        self._source = TargetSource(
            teacher, objective.targets, setup.cache, setup.strategy, setup.mode
        )
        self._checks = TeacherChecks(objective, student)
        self._measure_gradients = self.compiled(self._gradient_norms, xla=False)
        # Weight decay, regularisers and BatchNorm would move the layers that no term reaches.
        tapped = tree.flatten([term.student for term in objective.terms])
        self._idle = weights_beyond(student, tapped) if objective.features_only else []
        self._settings, self._brought = setup.settings, self._brings(batch)
        self._can_train = self._can_evaluate = False

    def holds_for(self, setup: Setup, batch: Tree, thorough: bool) -> bool:
        """Whether the settings, the teacher and the form of the data are still those planned for.

        Args:
            setup: The Distiller's, as it is now.
            batch: The first of a pass.
            thorough: See `TeacherPass.is_stale`.
        """
        labels, weights = self._brings(batch)
        covered = labels == self._brought[0] and weights <= self._brought[1]
        return covered and setup.settings == self._settings and not self._teacher.is_stale(thorough)

    def check(self, batch: Tree, training: bool, evaluating: bool) -> None:
        """Raises if these kinds of step cannot run on batches like this one."""
        rows = count_rows(batch[0]) * self.setup.strategy.num_replicas_in_sync
        for loss in self.setup.losses:
            loss.check_batch_size(rows)
        if evaluating and not self._can_evaluate:
            with self.setup.strategy.scope():
                check_inference(self._student, batch[0])
            self._can_evaluate = True
        if training and not self._can_train:
            if not self._trained_weights():
                raise ValueError(
                    f"The student '{self.setup.student.model.name}' has no trainable weight that "
                    "the losses reach. Unfreeze it with `trainable = True`, or tap a later layer."
                )
            self.setup.build_optimizer()
            self._can_train = True

    def compiled(
        self, step: Callable[[Feed], Logs], xla: bool = True, stacked: bool = False
    ) -> Callable[[Sequence[Feed]], Logs]:
        """`step` as a function of a feed for each local replica, or of a stack of them."""
        setup = self.setup
        mode = setup.mode._replace(xla=xla and setup.mode.xla)
        optimizer, logs = setup.optimizer, setup.logs
        return distribute.step_function(setup.strategy, step, mode, optimizer, logs, stacked)

    @property
    def compiles_whole(self) -> bool:
        """Whether XLA can take a step that runs the teacher and all preprocessing itself."""
        preprocesses = self._teacher.preprocesses or self.setup.student.preprocesses
        return self._teacher.supports_xla and not preprocesses

    def targets(
        self, batches: Sequence[Prepared], training: bool, teacher_may_change: bool
    ) -> Sequence[Tree]:
        """What the step needs from the teacher, for each local replica's batch."""
        targets = self._source.fetch([x.teacher_x for x in batches], training, teacher_may_change)
        return self._checked(batches, targets, training)

    def recalled_targets(self, rows: Sequence[Prepared], training: bool) -> Sequence[Tree] | None:
        """`targets` for the rows of many batches at once, if the cache holds all of them."""
        targets = self._source.recall([x.teacher_x for x in rows], training)
        return None if targets is None else self._checked(rows, targets, training)

    def before_update(self, feeds: Sequence[Feed]) -> None:
        self.setup.auto_weights.before_update(lambda: self._measure_gradients(feeds))

    def train_step(self, feed: Feed) -> Logs:
        optimizer = self.setup.optimizer
        targets = self._targets_of(feed)
        with (
            distribute.restored([w for w in self._idle if not w.trainable]),
            tf.GradientTape() as tape,
        ):
            parts, values = self._forward(feed, targets, Gradient(optimizer.scale_loss(1.0)))
            loss = optimizer.scale_loss(tf.reduce_sum(parts))
        weights = self._trained_weights()
        gradients = tape.gradient(loss, weights)
        if feed.targets is None:
            sound = self._checks.inside_step(feed.batch, targets, values)
            gradients = [g if g is None else _zero_unless(sound, g) for g in gradients]
        idle = [weight for weight in self._idle if weight.trainable]
        distribute.apply(optimizer, gradients + [None] * len(idle), weights + idle)
        distribute.average_statistics(self.setup.student.model)
        return self.setup.logs()

    def test_step(self, feed: Feed) -> Logs:
        self._forward(feed, self._targets_of(feed), gradient=None)
        return self.setup.logs()

    def expect_new_data(self) -> None:
        self._source.expect_new_data()

    def note_own_step(self, name: str) -> None:
        self._source.note_own_step(name)

    def end_pass(self, whole: bool) -> None:
        """`whole` is false for the single step of `train_on_batch` and its kin."""
        self._checks.end_pass()
        self._source.end_pass(whole)

    def _checked(
        self, batches: Sequence[Prepared], targets: Sequence[Tree], training: bool
    ) -> Sequence[Tree]:
        for (batch, _), own in zip(batches, targets, strict=True):
            self._checks.before_step(batch, own, training)
        return targets

    def _brings(self, batch: Tree) -> tuple[bool, bool]:
        """Whether a batch has labels for the student's own loss, and weights for a pooling term."""
        own_loss = overrides_loss(self.setup.student.model)
        pools = any(term.pools for term in self.objective.terms)
        return (
            own_loss and has_labels(unpack_x_y_sample_weight(batch)[1]),
            pools and bool(self._counting(batch).position_shapes),
        )

    def _counting(self, batch: Tree) -> BatchCounting:
        return BatchCounting(batch, self._student.table, self.objective.label_losses)

    def _targets_of(self, feed: Feed) -> Tree:
        return self._source.live(feed.teacher_x) if feed.targets is None else feed.targets

    def _forward(
        self, feed: Feed, targets: Tree, gradient: Gradient | None
    ) -> tuple[Tensor, TapValues]:
        """Runs the student once, and updates the logs. Returns this replica's parts of the loss."""
        student, compiled, optimizer = self.setup.student, self.setup.compiled, self.setup.optimizer
        x, y, sample_weight = unpack_x_y_sample_weight(feed.batch)
        training, wide = gradient is not None, self.objective.wide
        inputs = student.inputs(x, training)
        with distribute.own_added_losses(student.model):
            result = self._student.run(inputs, training)
        regularisers = student.model.losses
        labelled = y, result.outputs, sample_weight
        if not (wide and wide.update_metrics):
            compiled.update_metrics(*distribute.counted_rows(labelled, feed.counted))
        own = None
        if self.objective.own_loss:
            own = own_loss(student.model, compiled, inputs, *labelled, training)
        parts = self.objective(
            result.values,
            targets,
            self._counting(feed.batch),
            compiled.match_labels(*labelled),
            own,
            regularisers,
            step=0 if optimizer is None else tf.convert_to_tensor(optimizer.iterations),
            counted=feed.counted,
            gradient=gradient,
        )
        return parts, result.values

    def _gradient_norms(self, feed: Feed) -> Logs:
        def forward() -> Mapping[str, Tensor]:
            parts, _ = self._forward(
                feed, self._targets_of(feed), Gradient(SCALE, of_each_part=True)
            )
            return self.objective.apart_from_auto(parts)

        return self.setup.auto_weights.measure(forward, self.setup.student.model.trainable_weights)

    def _trained_weights(self) -> list[keras.Variable]:
        idle = set(map(id, self._idle))
        return [weight for weight in self.setup.trainable_variables() if id(weight) not in idle]


def _probe_models(setup: Setup, x: Tree, teacher_x: Tree) -> tuple[TeacherPass, ModelProbe]:
    """Both models, with the heads known of all taps that may score classes."""
    setup.teacher.meet(teacher_x)
    teacher, student = setup.trace(spec_of(x), spec_of(teacher_x))
    terms = pair_taps(setup.losses, teacher.table, student.table)
    arguments.check_layout(setup.teacher.given, terms)
    if by_position := [x.loss.name for x in terms if any(tap.padding for tap in x.taps)]:
        inputs = {"teacher": teacher.inputs(teacher_x), "student": setup.student.inputs(x)}
        check_same_tokens(inputs, f"Loss '{by_position[0]}' compares the models")
    labelled = setup.compiled.has_loss or overrides_loss(setup.student.model)
    outputs_count = labelled or any(term.reads_scores for term in terms)
    scored = []
    for table, side in (teacher.table, "teacher"), (student.table, "student"):
        taps = [
            tap
            for term in terms
            for tap in tree.flatten(getattr(term, side))
            if tap.is_output or isinstance(term.loss, LogitLoss)
        ]
        scored.append({tap.key for tap in taps + table.outputs * outputs_count})
    return teacher.checked_on(teacher_x, scored[0]), student.with_heads_from_values(
        x, scored[1], trained=False
    )


def _objective(setup: Setup, teacher: TeacherPass, student: ModelProbe, batch: Tree) -> Objective:
    _, y, sample_weight = unpack_x_y_sample_weight(batch)
    labels = find_label_losses(setup.compiled, student.table, y, sample_weight)
    own = own_loss_applies(student, setup.compiled, y, sample_weight)
    positions = BatchCounting(batch, student.table, labels).position_shapes
    paired = pair_taps(setup.losses, teacher.table, student.table)
    terms = [with_task(term, labels).built(positions) for term in paired]
    alpha = setup.alpha if labels or own else 0.0
    agreement = None
    if not features_only(alpha, terms):
        agreement = find_agreement(terms, teacher.table, student.table, labels)
    setup.compiled.build_metrics(y, student.table.output_specs)
    parts = terms, [] if own else labels, agreement
    wide = find_wide_head(*parts, student.table, setup.compiled, y, teacher.in_its_precision)
    return Objective(terms, labels, own, alpha, setup.auto_weights, agreement, wide)


def _zero_unless(condition: Tensor, gradient: Tensor) -> Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        values = _zero_unless(condition, gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return tf.where(condition, gradient, tf.zeros_like(gradient))
