"""Decide whether an output holds a softmax's classes, sigmoid labels or plain values."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import keras
import numpy as np
from keras import losses

from keras_kd.common.types import Task
from keras_kd.probing.heads import Head
from keras_kd.probing.records import TapInfo

TASKS: tuple[Task, ...] = get_args(Task.__value__)

_OF_HEADS: dict[Head, Task] = {
    Head.SOFTMAX: "softmax",
    Head.LOG_SOFTMAX: "softmax",
    Head.SIGMOID: "sigmoid",
}
_OF_LOSSES: dict[Any, Task] = {
    losses.binary_crossentropy: "sigmoid",
    losses.binary_focal_crossentropy: "sigmoid",
    losses.categorical_crossentropy: "softmax",
    losses.categorical_focal_crossentropy: "softmax",
    losses.sparse_categorical_crossentropy: "softmax",
    losses.cosine_similarity: "regression",
    losses.huber: "regression",
    losses.log_cosh: "regression",
    losses.mean_absolute_error: "regression",
    losses.mean_absolute_percentage_error: "regression",
    losses.mean_squared_error: "regression",
    losses.mean_squared_logarithmic_error: "regression",
    losses.poisson: "regression",
}


class TaskConflict(ValueError):
    """The evidence points to two tasks."""


def decide_task(
    outputs: Sequence[TapInfo],
    *,
    label_loss: Task | None = None,
    labels: np.ndarray | None = None,
    override: str = "task",
) -> Task | None:
    """The task of outputs that answer the same question, or `None` where nothing tells.

    Args:
        outputs: One of each model. Their heads are the strongest evidence, then the losses that
            their own models were compiled with.
        label_loss: The task of the loss that is to train the last of them, if any.
        labels: A batch of them, which counts last.
        override: The argument with which the user settles a conflict.
    """
    found = [_OF_HEADS.get(output.head) for output in outputs]
    if label_loss == "regression" and "softmax" not in found:
        return label_loss
    if label_loss != "regression":
        found[-1] = found[-1] or label_loss
    tasks = set(filter(None, found))
    compiled = {output.compiled_task for output in outputs if output.compiled_task}
    if tasks == {"sigmoid"} and compiled == {"regression"} and not label_loss:
        return "regression"  # Of values from 0 to 1.
    tasks = tasks or compiled
    if not tasks and labels is not None:
        tasks = {_task_of_labels(labels, outputs[0])}
    if not tasks and any(output.head is Head.ROUNDED for output in outputs):
        tasks = {"softmax"}
    if any(output.shape[-1] == 1 for output in outputs):  # One unit is the logit of a label.
        tasks = {"sigmoid" if task == "softmax" else task for task in tasks}
    if len(tasks) > 1:
        ends = ", and ".join(
            f"'{x.name}' ends in a {x.head.value}" for x in outputs if x.head in _OF_HEADS
        )
        raise TaskConflict(
            f"The heads and compiled losses stand for different tasks, {sorted(tasks)}"
            f"{ends and ': '}{ends}. Make them agree, or say which holds with `{override}=`."
        )
    return next(iter(tasks), None)


def task_of_loss(loss: Any) -> Task | None:
    """The task that one of Keras's losses is for: an object, a function or a name."""
    loss = losses.get(loss) if isinstance(loss, str) else loss
    return _OF_LOSSES.get(getattr(loss, "fn", loss)) if callable(loss) else None


def compiled_task(model: keras.Model, tap: TapInfo) -> Task | None:
    """The task of the loss that `model` was compiled with for this output."""
    return task_of_loss(_compiled_loss(model, tap))


def ignored_class(model: keras.Model, tap: TapInfo) -> int | None:
    """The `ignore_class` of that loss."""
    loss = _compiled_loss(model, tap)
    is_stock = isinstance(loss, keras.Loss) and task_of_loss(loss)
    return loss.get_config().get("ignore_class") if is_stock else None


def _compiled_loss(model: keras.Model, tap: TapInfo) -> Any:
    for_another = isinstance(model.loss, Mapping) and tap.name not in model.loss
    return None if for_another or not tap.is_output else tap.own_part(model.loss)


def as_probabilities(task: Task, outputs: Sequence[TapInfo]) -> list[TapInfo]:
    """The outputs in a task with classes, where values within [0, 1] are probabilities."""
    # Next to a single unit, two units are a softmax's.
    softmax = task == "softmax" or any(output.shape[-1] == 1 for output in outputs)
    partial = Head.SOFTMAX if softmax else Head.SIGMOID
    heads = {Head.ROUNDED: partial, Head.CUT: partial, Head.UNIT_RANGE: Head.SIGMOID}
    return [dataclasses.replace(x, head=heads.get(x.head, x.head)) for x in outputs]


def _task_of_labels(y: np.ndarray, output: TapInfo) -> Task:
    several, axis = (output.shape[-1] or 1) > 1, output.channel_axis or -1
    if several and (y.ndim < len(output.shape) or y.shape[axis] == 1):
        return "softmax"
    if several and y.min() >= 0:
        sums = y.sum(axis=axis)
        if sums.any() and np.allclose(sums[sums > 0], 1, atol=1e-3):  # An empty row has no label.
            return "softmax"
    return "sigmoid" if np.isin(y, (-1, 0, 1)).all() and len(np.unique(y)) < 3 else "regression"
