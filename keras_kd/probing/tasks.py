"""Decide whether an output holds a softmax's classes, sigmoid labels or plain values."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

import keras
import numpy as np
from keras import losses

from keras_kd.common.types import Task
from keras_kd.probing.heads import Head
from keras_kd.probing.records import TapInfo

TASKS: tuple[Task, ...] = get_args(Task)

_OF_HEADS: dict[Head, Task] = {Head.SOFTMAX: "softmax", Head.SIGMOID: "sigmoid"}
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
    models: Sequence[keras.Model] = (),
    labels: np.ndarray | None = None,
    override: str = "task",
) -> Task | None:
    """The task of outputs that answer the same question, or `None` where nothing tells.

    Args:
        outputs: One of each model. Their heads are the strongest evidence.
        label_loss: The task of the loss that is to train the last of them, if any.
        models: Whose compiled losses count where that tells nothing.
        labels: A batch of them, which counts last.
        override: The argument with which the user settles a conflict.
    """
    found = [_OF_HEADS.get(output.head) for output in outputs]
    if label_loss == "regression" and "softmax" not in found:
        return label_loss
    if label_loss != "regression":
        found[-1] = found[-1] or label_loss
    tasks = set(filter(None, found)) or {t for model in models if (t := task_of_loss(model.loss))}
    if not tasks and labels is not None:
        tasks = {_task_of_labels(labels, outputs[0])}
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


def as_sigmoid(output: TapInfo) -> TapInfo:
    """The output in a task of independent labels, where values within [0, 1] are a sigmoid's."""
    is_sigmoid = output.head is Head.UNIT_RANGE
    return dataclasses.replace(output, head=Head.SIGMOID) if is_sigmoid else output


def _task_of_labels(y: np.ndarray, output: TapInfo) -> Task:
    several, axis = (output.shape[-1] or 1) > 1, output.channel_axis or -1
    if several and (y.ndim < len(output.shape) or y.shape[axis] == 1):
        return "softmax"
    if several and y.min() >= 0 and np.allclose(y.sum(axis=axis), 1):
        return "softmax"
    return "sigmoid" if np.isin(y, (0, 1)).all() else "regression"
