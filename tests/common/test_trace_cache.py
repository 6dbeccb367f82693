import tensorflow as tf
from helpers import assert_close, normal

from keras_kd.common.trace_cache import TraceCache


def test_a_size_that_varies_turns_dynamic_and_another_rank_gets_its_own_trace():
    traced = []

    def double(batch):
        traced.append(tuple(batch["x"].shape))
        return {"y": 2 * batch["x"], "absent": batch["absent"]}

    cache = TraceCache(double)
    for shape in (4, 3), (4, 3), (2, 3), (5, 3), (4,), (4, 3):
        assert_close(
            cache({"x": tf.constant(normal(*shape)), "absent": None})["y"], 2 * normal(*shape)
        )
    assert traced == [(4, 3), (None, 3), (4,)]


def test_a_worker_traces_whenever_another_does():
    traced, others = [], iter([False, False, True])
    cache = TraceCache(
        lambda x: traced.append(x.shape) or x, any_worker=lambda own: next(others) or own
    )
    for _ in range(3):
        cache(tf.ones((4, 3)))
    assert [tuple(shape) for shape in traced] == [(None, 3)] * 2
