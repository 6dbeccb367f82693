"""The distillation methods that `students.py` compares, mostly with published settings."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_kd import losses

STAGES = ("stage1", "stage2", "stage3")


class Method(NamedTuple):
    """`make` turns `weight` into the losses. Alpha 0.5 keeps a term in its ratio to the labels."""

    make: Callable[[Any], Sequence[losses.DistillationLoss]]
    weight: float | str = 1.0
    alpha: float = 0.5
    warm_up: bool = False  # Of the weight, over the first twelfth of the steps.


def _one(loss: type[losses.DistillationLoss], *args: Any, **kwargs: Any) -> Callable:
    return lambda weight: [loss(*args, weight=weight, **kwargs)]


ON_LOGITS = {
    "SoftTarget": Method(_one(losses.SoftTarget, 4.0), alpha=0.1),
    "SoftTarget, standardized": Method(_one(losses.SoftTarget, 2.0, standardize=True), 10.0, 0.1),
    "LogitMatching": Method(_one(losses.LogitMatching), alpha=0.1),
    "Decoupled": Method(_one(losses.Decoupled), warm_up=True),
    "Decoupled, standardized": Method(
        _one(losses.Decoupled, 2.0, standardize=True), 9.0, warm_up=True
    ),
    "DIST": Method(_one(losses.DIST)),
    "Blend, heavier correlation": Method(_one(losses.Blend, 4.0, 2 * 10**0.5), alpha=0.1),
    "Blend, weight 4": Method(_one(losses.Blend), 4.0, 0.1),
}
ON_FEATURES = {
    "Hint": Method(_one(losses.Hint, "stage2", "stage2"), 100.0),
    "AttentionTransfer": Method(
        lambda weight: [losses.AttentionTransfer(x, x, weight=weight) for x in STAGES], 1000.0
    ),
    "Relational": Method(_one(losses.Relational, "pooled", "pooled"), 25.0),
    "SimilarityPreserving": Method(_one(losses.SimilarityPreserving, "stage3", "stage3"), 3000.0),
    "ChannelWise": Method(_one(losses.ChannelWise, "stage3", "stage3"), 3.0),
    "Review": Method(
        _one(losses.Review, *[[f"{stage}_sum" for stage in STAGES]] * 2), 5.0, warm_up=True
    ),
    **{
        f"MMD, {kernel}": Method(_one(losses.MMD, "stage3_sum", "stage3_sum", kernel), weight)
        for kernel, weight in [("linear", 25.0), ("polynomial", 25.0), ("gaussian", 50.0)]
    },
}


def _default_with_hints(*taps: str) -> Method:
    def make(weight: str) -> list[losses.DistillationLoss]:
        return [losses.Blend(), *(losses.Hint(tap, tap, weight=weight) for tap in taps)]

    return Method(make, "auto", alpha=0.1)


WITH_THE_DEFAULT = {
    "Blend and Hint on the pooled features": _default_with_hints("pooled"),
    "Blend and Hint on the last two stages": _default_with_hints("stage2", "stage3"),
}


def with_soft_targets(method: Method) -> Method:
    return method._replace(make=lambda weight: [losses.SoftTarget(), *method.make(weight)])
