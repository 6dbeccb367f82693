"""Run several models over the same data, and compare them."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.batches import batches
from keras_kd.common.checks import check_choice
from keras_kd.common.classes import class_numbers
from keras_kd.common.types import Tap, Task, Tree
from keras_kd.losses.logits import same_classes
from keras_kd.objective import reduction
from keras_kd.probing.tasks import TASKS, decide_task
from keras_kd.shipping.candidate import Candidate
from keras_kd.shipping.comparison import Comparison
from keras_kd.shipping.costs import costs
from keras_kd.shipping.tally import Tally


def compare(
    models: Mapping[str, keras.Model],
    x: Tree,
    y: Tree = None,
    *,
    task: Task | None = None,
    output: Tap = None,
    class_names: Sequence[str] | None = None,
    batch_size: int = 128,
    steps: int | None = None,
    verbose: bool = True,
) -> Comparison:
    """Measures each model's size, speed and quality, with the first as the reference.

    Args:
        models: Each model by its name.
        x: Arrays, or any Keras data source, whose sample weights count. It is read once.
        y: With arrays, the labels, if there are any. Negative class numbers are left out.
        task: `"softmax"`, `"sigmoid"` or `"regression"`. By default it follows from the models'
            heads, their compiled losses, or the first batch's labels.
        output: The name or position of the output to judge, where the models have several.
        class_names: A name for each class.
        batch_size: For arrays. Throughput is measured on the first batch.
        steps: The number of batches to read, if not all.
        verbose: Whether to show a progress bar.

    Example:

    ```python
    comparison = kd.compare({"teacher": teacher, "student": student}, x_test, y_test)
    print(comparison)
    accuracy = comparison.to_dict()["student"]["accuracy"]
    ```
    """
    named = isinstance(models, Mapping) and models
    if not (named and all(isinstance(model, keras.Model) for model in models.values())):
        raise TypeError(f"`models` must map names to Keras models. Received: models={models!r}")
    check_choice("task", task, (None, *TASKS))
    run = None
    for batch in batches(x, y, batch_size, steps, verbose):
        run = run or _Run(models, batch, task, output, class_names)
        run.add(*batch)
    assert run is not None  # No batches would have raised.
    return run.result()


class _Run:
    """A comparison under way. Its first batch settles the task."""

    def __init__(
        self,
        models: Mapping[str, keras.Model],
        batch: Tree,
        task: Task | None,
        output: Tap,
        class_names: Sequence[str] | None,
    ) -> None:
        self._models, self._first = models, batch[0]
        self._candidates = [
            Candidate(name, model, output, batch[0]) for name, model in models.items()
        ]
        outputs = [candidate.output for candidate in self._candidates]
        if not all(same_classes(outputs[0].shape, x.shape) for x in outputs):
            shapes = {name: x.shape for name, x in zip(models, outputs, strict=True)}
            raise ValueError(f"All `models` must have outputs of one shape. Received: {shapes}")
        self._output, widths = outputs[0], {x.shape[-1] or 1 for x in outputs}
        if len(widths) > 1:
            task = "softmax"
        task = task or decide_task(
            outputs, models=list(models.values()), labels=self._own(batch[1])
        )
        task = task or ("regression" if 1 in widths else "softmax")
        # One unit is read as two classes, so that each has its own recall.
        self._binary = 1 in widths and task != "regression"
        self._task: Task = "sigmoid" if self._binary else task
        self._tallies = [Tally("softmax" if self._binary else self._task) for _ in models]
        self._classes = 2 if self._binary else max(widths)
        self._class_names = class_names
        if class_names is not None and len(class_names) != self._classes:
            raise ValueError(
                f"`class_names` must name {self._classes} classes. Received: {len(class_names)}"
            )

    def add(self, x: Tree, y: Tree, sample_weight: Tree) -> None:
        answers = [candidate.answer(x, self._task) for candidate in self._candidates]
        weights: np.ndarray = np.ones(answers[0].scores.shape[:-1])
        for factor in [self._own(sample_weight), *(answer.mask for answer in answers)]:
            if factor is not None:
                weights *= np.asarray(reduction.align(factor, tf.constant(weights)))
        weights = weights.ravel()
        y = self._own(y)
        labels = None if y is None else self._labels(y, len(weights))
        counted = weights != 0
        if labels is not None:
            counted &= (labels >= 0).all(axis=1) | (self._task == "regression")
            labels = labels[counted]
        scores = [answer.scores.reshape(len(weights), -1)[counted] for answer in answers]
        if self._binary:
            scores = [np.pad(own, [(0, 0), (2 - own.shape[1], 0)]) for own in scores]
        for tally, own in zip(self._tallies, scores, strict=True):
            tally.add(own, scores[0], labels, weights[counted])

    def result(self) -> Comparison:
        figures: dict[str, dict] = {}
        prices = costs(list(self._models.values()), self._first)
        for name, price, tally in zip(self._models, prices, self._tallies, strict=True):
            figures[name] = price | tally.figures()
            if recalls := tally.recalls():
                figures[name]["recall"] = recalls
        return Comparison(figures, self._class_names)

    def _own(self, values: Tree) -> np.ndarray | None:
        """The judged output's part of the labels or the sample weights."""
        own = self._output.own_part(values)
        if own is None and any(part is not None for part in tree.flatten(values)):
            raise ValueError(
                f"The labels or weights have no entry for the output '{self._output.name}'."
            )
        return None if own is None else np.asarray(own, "float64")

    def _labels(self, y: np.ndarray, rows: int) -> np.ndarray:
        """`y` as `Tally.add` takes it."""
        output, classes = self._output, self._classes
        if y.ndim == len(output.shape) and output.channel_axis is not None:
            y = np.moveaxis(y, output.channel_axis, -1)
        one_class = self._binary or self._task == "softmax"
        if one_class and y.size == rows * classes:
            y = np.asarray(class_numbers(y.reshape(rows, classes), rank=1))
        if y.size != rows * (1 if one_class else classes):
            raise ValueError(
                f"`y` does not fit a {self._task} output of shape {output.shape}. Check the "
                f"labels, or name the `task`. Received: a batch of shape {y.shape}"
            )
        y = y.reshape(rows, -1)
        if self._task == "regression":
            return y
        if y.max() > (largest := classes - 1 if one_class else 1):
            raise ValueError(f"The labels in `y` may go up to {largest}. Received: {y.max():g}")
        return y.round().astype(int)
