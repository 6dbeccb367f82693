"""Checks of the teacher's answers to each batch, at the positions that count."""

import functools
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Tensor, Tree
from keras_kd.objective.counting import BatchCounting
from keras_kd.objective.labels import label_loss_on
from keras_kd.objective.objective import Objective
from keras_kd.objective.terms import Term
from keras_kd.probing.probe import ModelProbe
from keras_kd.probing.records import TapInfo, TapValues, masks_of
from keras_kd.training.chance import ChanceCheck


class TeacherChecks:
    """Refuses answers that are not numbers, and warns of a teacher that is near chance."""

    def __init__(self, objective: Objective, student: ModelProbe) -> None:
        self._objective, self._student = objective, student
        self._chance = ChanceCheck() if objective.agreement else None
        self._masks = {
            training: TraceCache(functools.partial(self._student_masks, training=training))
            for training in (False, True)
        }
        if (wide := objective.wide) and wide.keeps_hidden and wide.teacher:
            _check_head(wide.teacher)

    def before_step(self, batch: Tree, targets: Tree, training: bool) -> None:
        summaries = tree.flatten([target["summary"] for target in targets["terms"]])
        if not all(np.isfinite(x).all() for x in summaries if x.dtype.is_floating):
            soundness = self._soundness(batch, targets, self._masks[training](batch[0]))
            for term, sound in zip(self._objective.terms, soundness, strict=True):
                if not sound:
                    raise ValueError(_complaint(term))
        if training and self._chance and not self._chance.done:
            self._observe(self._chance, batch, targets)

    def inside_step(self, batch: Tree, targets: Tree, values: TapValues) -> Tensor:
        """For a step that ran the teacher itself. XLA drops assertions, so it also gets a flag."""
        soundness = self._soundness(batch, targets, self._masks_in(values))
        for term, sound in zip(self._objective.terms, soundness, strict=True):
            tf.debugging.Assert(sound, [_complaint(term)])
        return tf.reduce_all([True, *soundness])

    def end_pass(self) -> None:
        if self._chance:
            self._chance.conclude()

    def _soundness(self, batch: Tree, targets: Tree, masks: Tree) -> Sequence[Tensor]:
        counting = self._counting(batch)
        return [
            term.is_sound(target, own, counting.at(term.taps[-1]))
            for term, target, own in zip(
                self._objective.terms, targets["terms"], masks["terms"], strict=True
            )
        ]

    def _observe(self, chance: ChanceCheck, batch: Tree, targets: Tree) -> None:
        assert self._objective.agreement
        tap, y = self._objective.agreement.student, keras.utils.unpack_x_y_sample_weight(batch)[1]
        label_loss = label_loss_on(tap, self._objective.label_losses)
        if label_loss and label_loss.label_index is not None:
            y = tree.flatten(y)[label_loss.label_index]
        masks, weights = self._counting(batch).at(tap)
        own = self._masks[True](batch[0])["top"] if tap.masked else []
        limits = [*targets["top"]["masks"], *own, *masks, weights]
        if isinstance(y, tf.Tensor):
            chance.observe(self._objective.top_classes(targets), y, limits)
        else:
            chance.done = True

    def _counting(self, batch: Tree) -> BatchCounting:
        return BatchCounting(batch, self._student.table, self._objective.label_losses)

    def _student_masks(self, x: Tree, training: bool) -> Tree:
        """Masks seldom depend on weights, so TensorFlow drops most of this pass."""
        if not any(tap.masked for tap in self._student.table.by_tap.values()):
            return self._masks_in({})
        with keras.StatelessScope():
            inputs = self._student.pipeline.inputs(x, training)
            return self._masks_in(self._student.run(inputs, training).values)

    def _masks_in(self, values: TapValues) -> Tree:
        agreement = self._objective.agreement
        return {
            "terms": [masks_of(term.student, values) for term in self._objective.terms],
            "top": masks_of(agreement.student, values) if agreement else [],
        }


def _check_head(tap: TapInfo) -> None:
    """The targets of a wide head are its hidden states, which do not show its own faults."""
    for layer in tap.projection.stack if tap.projection else ():
        if not all(tf.reduce_all(tf.cast(x, tf.float32) < np.inf) for x in layer.weights):
            raise ValueError(f"The teacher's layer '{layer.name}' has weights of NaN or infinity.")


def _complaint(term: Term) -> str:
    taps = tree.flatten(term.teacher)
    guessed = any(tap.head_is_guessed for tap in taps)
    return (
        f"The teacher gives NaN or infinity at {[tap.name for tap in taps]}, where loss "
        f"'{term.loss.name}' counts it"
        + guessed
        * ", or values that are no probabilities, though those of the first batch were"
        + ". The student has not learnt from this batch. Mend the teacher or its input, or leave "
        "those positions out with a mask or a sample weight of 0."
    )
