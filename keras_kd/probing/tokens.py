"""Whether two models read a text as the same tokens."""

from collections.abc import Mapping

import keras
import numpy as np

from keras_kd.common.types import Tree
from keras_kd.probing.preprocessing import Pipeline, Ready, token_ids
from keras_kd.probing.taps import declared_inputs


def sharing_tokens(follower: Pipeline, leader: Pipeline, x: Tree, prepared: Tree) -> Tree:
    """The follower's `x`, given the batch that the leader has `prepared` from it.

    A language model's preprocessor makes the labels from its tokens, and may mask those at random,
    so a follower with the same vocabulary must read the very same ones.
    """
    ready, labels, _ = keras.utils.unpack_x_y_sample_weight(prepared)
    if not isinstance(ready, Ready) or (tokens := token_ids(ready.inputs)) is None:
        return x
    by_position = len(getattr(labels, "shape", ())) == len(tokens.shape)
    wanted = declared_inputs(follower.model)
    if not (by_position and isinstance(wanted, Mapping) and _same_vocabulary(follower, leader)):
        return x
    own = {} if wanted.keys() <= ready.inputs.keys() else follower.inputs(x)
    return Ready({key: (own | ready.inputs)[key] for key in wanted})


def check_same_tokens(inputs: Mapping[str, Tree], purpose: str) -> None:
    """Raises if the models, by their names, got other tokens for the same batch."""
    found = {name: ids for name, x in inputs.items() if (ids := token_ids(x)) is not None}
    first = next(iter(found.values()), ())
    if not all(np.array_equal(first, ids) for ids in found.values()):
        shown = (f"{name} {ids.shape}, {np.ravel(ids)[:6]}..." for name, ids in found.items())
        raise ValueError(
            f"{purpose} position by position, but the models read other tokens. Give them one "
            "tokenizer and one `sequence_length`, or compare what stands for the whole text, such "
            f"as its class or its embedding. Received: {'; '.join(shown)}"
        )


def _same_vocabulary(*pipelines: Pipeline) -> bool:
    first, second = (getattr(x.preprocessor, "tokenizer", None) for x in pipelines)
    if first is None or second is None:
        return False
    return first is second or list(first.get_vocabulary()) == list(second.get_vocabulary())
