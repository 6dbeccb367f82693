"""Give each of the models that are compared its own form of a batch."""

from collections.abc import Mapping
from typing import NamedTuple

from keras.utils import unpack_x_y_sample_weight

from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Tree
from keras_kd.probing.preprocessing import Pipeline
from keras_kd.probing.tokens import sharing_tokens
from keras_kd.teachers.external import kinds


class Batch(NamedTuple):
    x: Tree  # As it came.
    xs: list[Tree]  # For each model.
    y: Tree
    sample_weight: Tree


class Feeder:
    """The first model with a preprocessor makes the labels, if that is what its `fit` does."""

    def __init__(self, models: Mapping[str, kinds.AnyModel]) -> None:
        self.models = models
        stored = {key for model in models.values() for key in kinds.stored_keys(model)}
        self.pipelines = [
            Pipeline(kinds.model_of(x), hidden=stored - kinds.stored_keys(x))
            for x in models.values()
        ]
        self._leader = next((x for x in self.pipelines if x.preprocessor is not None), None)
        self._traced = TraceCache(self._split)

    def __call__(self, batch: Tree) -> Batch:
        return self._traced(batch) if self._leader else self._split(batch)

    def _split(self, batch: Tree) -> Batch:
        x, leader = batch[0], self._leader
        if leader is None:
            return Batch(x, [x] * len(self.pipelines), *batch[1:])
        ready, y, weights = unpack_x_y_sample_weight(own := leader.prepared(batch))
        xs = [
            ready if each is leader else sharing_tokens(each, leader, x, own)
            for each in self.pipelines
        ]
        return Batch(x, xs, y, weights)
