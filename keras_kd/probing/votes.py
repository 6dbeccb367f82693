"""The arithmetic mean of several models' distributions, at any temperature."""

from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from keras_kd.common.types import Tensor


class Votes(NamedTuple):
    """What an ensemble's output was made from. A loss mixes them anew at its own temperature."""

    logits: Tensor  # (..., members, classes)
    weights: Sequence[float]  # They sum to 1.
    arithmetic: bool
    assumed: bool  # Nothing showed that the members give logits, and not plain values.


def attach_votes(output: Tensor, votes: Votes) -> None:
    # On the tensor, as Keras does with masks, so they also leave a model around the ensemble.
    output.keras_kd_votes = votes


def votes_of(output: Tensor) -> Votes | None:
    return getattr(output, "keras_kd_votes", None)


def mix(votes: Votes, temperature: Tensor | None, sigmoid: bool) -> Tensor:
    """Logits whose distribution at `temperature` is the members' mean at that temperature.

    `None` stands for an infinite temperature, where the two kinds of mean are the same.
    """
    weights = ops.convert_to_tensor([[weight] for weight in votes.weights], "float32")
    if temperature is None or not votes.arithmetic:
        return ops.sum(weights * ops.where(weights > 0, votes.logits, 0.0), axis=-2)

    def log_mean(log_probabilities: Tensor) -> Tensor:
        return temperature * ops.logsumexp(log_probabilities + ops.log(weights), axis=-2)

    scaled = votes.logits / temperature
    if sigmoid:
        return log_mean(ops.log_sigmoid(scaled)) - log_mean(ops.log_sigmoid(-scaled))
    return log_mean(ops.log_softmax(scaled))
