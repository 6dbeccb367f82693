"""One checklist, run on every loss."""

import functools
import json

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf
from helpers import assert_close, features, normal, value_and_gradients
from scipy.special import expit

import keras_kd as kd
from keras_kd.losses import (
    DIST,
    FSP,
    MMD,
    AttentionTransfer,
    Blend,
    ChannelWise,
    Decoupled,
    Hint,
    LogitMatching,
    Relational,
    Review,
    SimilarityPreserving,
    SoftTarget,
)


def unweighted(formula, **settings):
    return lambda student, teacher, weights: formula(student, teacher, **settings)


def mmd_case(student, teacher, **settings):
    return lambda: MMD("t", "s", **settings), unweighted(oracle.mmd, **settings), student, teacher


def hint_case(student, teacher, distance="mse"):
    formula = functools.partial(oracle.hint, distance=distance)
    return lambda: Hint("t", "s", distance), formula, student, teacher


def fsp_case(student, teacher):
    return lambda: FSP(("a", "b"), ("c", "d")), oracle.fsp, student, teacher


def top_two(student, teacher):
    return oracle.top_k(student, teacher, 2)


# name: (the loss, its formula, the student's shape, the teacher's shape), without the batch
CASES = {
    "soft": (lambda: SoftTarget(3.0), unweighted(oracle.soft_target, temperature=3), (7,), (7,)),
    "soft, sequence": (SoftTarget, unweighted(oracle.soft_target), (4, 7), (4, 7)),
    "soft, sigmoid": (
        lambda: SoftTarget(head="sigmoid"),
        unweighted(oracle.bernoulli_soft_target),
        (7,),
        (7,),
    ),
    "soft, top k": (lambda: SoftTarget(top_k=2), unweighted(top_two), (4, 7), (4, 7)),
    "logit matching": (LogitMatching, unweighted(oracle.logit_matching), (7,), (7,)),
    "standardized": (
        lambda: SoftTarget(standardize=True),
        unweighted(oracle.standardized(oracle.soft_target)),
        (7,),
        (7,),
    ),
    "standardized, top k": (
        lambda: SoftTarget(top_k=2, standardize=True),
        unweighted(oracle.standardized(top_two)),
        (7,),
        (7,),
    ),
    "decoupled": (
        lambda: Decoupled(2.0, 0.5, 8.0),
        unweighted(oracle.decoupled, temperature=2, a=0.5, b=8),
        (4, 7),
        (4, 7),
    ),
    "decoupled, sigmoid": (
        lambda: Decoupled(head="sigmoid"),
        unweighted(oracle.bernoulli_soft_target),
        (7,),
        (7,),
    ),
    "dist": (
        lambda: DIST(2.0, 1.0, 3.0),
        unweighted(oracle.dist, temperature=2, b=1, g=3),
        (4, 7),
        (4, 7),
    ),
    "dist, sigmoid": (
        lambda: DIST(2.0, head="sigmoid"),
        unweighted(oracle.dist, temperature=2, squash=expit),
        (7,),
        (7,),
    ),
    "blend": (
        lambda: Blend(2.0, 3.0),
        unweighted(oracle.blend, temperature=2, b=3),
        (4, 7),
        (4, 7),
    ),
    "blend, sigmoid": (
        lambda: Blend(1.0, head="sigmoid"),
        unweighted(oracle.bernoulli_soft_target, temperature=1),
        (7,),
        (7,),
    ),
    "attention": (AttentionTransfer, unweighted(oracle.attention_transfer), (6, 5, 2), (3, 4, 3)),
    "relational": (Relational, unweighted(oracle.relational), (2, 3), (9,)),
    "similarity": (SimilarityPreserving, unweighted(oracle.similarity_preserving), (2, 3), (9,)),
    "channel-wise": (ChannelWise, oracle.channel_wise, (6, 5, 2), (3, 4, 3)),
    "review": (
        lambda: Review(("a", "b"), ("c", "d")),
        oracle.review,
        [(5, 6, 2), (3, 3, 3)],
        [(6, 6, 4), (3, 2, 5)],
    ),
    "hint": hint_case((7,), (7,)),
    "hint, 8 against 1": hint_case((8,), (1,)),
    "hint, rank 3": hint_case((4, 2), (7, 3)),
    "hint, rank 4, cosine": hint_case((6, 5, 2), (3, 4, 3), "cosine"),
    "hint, rank 5": hint_case((2, 3, 4, 3), (3, 3, 2, 3)),
    "fsp": fsp_case([(4, 4, 2), (2, 2, 3)], [(8, 8, 2), (4, 4, 3)]),
    "fsp, adapters, odd sizes": fsp_case([(7, 5, 2), (4, 3, 3)], [(3, 3, 4), (5, 4, 5)]),
    "fsp, rank 2": fsp_case([(2,), (3,)], [(2,), (4,)]),
    "fsp, rank 5": fsp_case([(2, 4, 4, 2), (2, 2, 2, 3)], [(2, 2, 2, 3), (2, 2, 2, 3)]),
    "mmd, by channel": mmd_case((4, 4, 3), (4, 4, 5)),
    "mmd, by position": mmd_case((4, 3, 3), (2, 2, 9)),
    "mmd, cubic": mmd_case((6, 3), (6, 9), degree=3, offset=0.5),
    "mmd, linear": mmd_case((2, 3, 2, 3), (2, 2, 4, 5), kernel="linear"),
    "mmd, gaussian": mmd_case((4, 4, 3), (3, 3, 5), kernel="gaussian"),
    "mmd, fixed sigma": mmd_case((4, 4, 3), (4, 4, 5), kernel="gaussian", sigma=0.7),
}


def test_every_loss_has_a_case():
    covered = {type(make()).__name__ for make, *_ in CASES.values()}
    covered |= {"AttentionMaps", "MiniLM"}  # They need a model: see `test_encoders.py`.
    assert set(kd.losses.__all__) - covered == {"DistillationLoss", "LogitLoss"}


@pytest.mark.parametrize("case", CASES)
class TestContract:
    @pytest.fixture(autouse=True)
    def inputs(self, case):
        make, self.formula, student, teacher = CASES[case]
        self.loss, self.student, self.teacher = make(), features(student, 1), features(teacher, 5)

    def run(self, student=None, teacher=None):
        student = self.student if student is None else student
        return value_and_gradients(self.loss, student, self.teacher if teacher is None else teacher)

    def test_equals_its_formula(self):
        for seed in range(3):
            student, teacher = keras.tree.map_structure(
                lambda x, seed=seed: normal(*x.shape, seed=seed + int(tf.size(x))) * (1 + seed) + x,
                (self.student, self.teacher),
            )
            values, _ = self.run(student, teacher)
            arrays = keras.tree.map_structure(oracle.f64, (student, teacher))
            assert values.dtype == tf.float32
            assert_close(values, self.formula(*arrays, self.loss.get_weights()), 2e-5)

    @pytest.mark.parametrize("scales", [(0, 0), (0, 1), (1, 0), (300, 300), (1e4, 1e4)])
    def test_is_finite_at_zero_and_at_huge_inputs(self, scales):
        student, teacher = (
            keras.tree.map_structure(lambda x, scale=scale: x * scale, side)
            for side, scale in zip((self.student, self.teacher), scales, strict=True)
        )
        assert all(np.isfinite(x).all() for x in keras.tree.flatten(self.run(student, teacher)))

    def test_survives_a_config_round_trip(self):
        self.loss.weight, expected = 2.5, self.run()
        config = json.loads(json.dumps(keras.saving.serialize_keras_object(self.loss)))
        twin = keras.saving.deserialize_keras_object(config)
        twin.set_weights(self.loss.get_weights())
        assert json.dumps(twin.get_config()) == json.dumps(self.loss.get_config())
        assert_close(value_and_gradients(twin, self.student, self.teacher), expected)

    def test_is_the_same_under_xla(self):
        expected = self.run()
        assert_close(tf.function(self.run, jit_compile=True)(self.student, self.teacher), expected)

    def test_is_the_same_with_sizes_unknown_until_run(self):
        expected, arguments = self.run(), (self.student, self.teacher)
        specs = keras.tree.map_structure(
            lambda x: tf.TensorSpec([None] * (x.ndim - 1) + [x.shape[-1]]), arguments
        )
        assert_close(tf.function(self.run, input_signature=specs)(*arguments), expected)

    def test_summarizes_each_row_by_itself(self):
        last_row = functools.partial(keras.tree.map_structure, lambda x: x[-1:])
        summary = self.loss.summarize(self.teacher)
        assert_close(self.loss.summarize(last_row(self.teacher)), last_row(summary))
