"""Run several models over the same data, and compare them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from keras_kd.common.batches import batches
from keras_kd.common.checks import check_choice
from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.types import Tap, Task, Tree
from keras_kd.losses.logits import IMPOSSIBLE, same_classes
from keras_kd.objective import reduction
from keras_kd.probing.records import TapInfo
from keras_kd.probing.tasks import TASKS, decide_task, ignored_class
from keras_kd.probing.tokens import check_same_tokens
from keras_kd.shipping.candidate import Candidate
from keras_kd.shipping.comparison import Comparison
from keras_kd.shipping.costs import costs
from keras_kd.shipping.feeder import Batch, Feeder
from keras_kd.shipping.keras_metrics import KerasMetrics
from keras_kd.shipping.label_reader import LabelReader
from keras_kd.shipping.similarity import WIDEST, SimilarityTally
from keras_kd.shipping.tally import Tally
from keras_kd.teachers.external import kinds

_SCORES_AT_ONCE = 2**26  # Of a language model, whose batch of 128 rows would take gigabytes.
_VALUES_AT_ONCE = 2**16  # Figures are computed in float64, on a part of a batch at a time.


def compare(
    models: Mapping[str, kinds.AnyModel | str | os.PathLike | Callable],
    x: Tree,
    y: Tree = None,
    *,
    metrics: Sequence[Any] | None = None,
    task: Task | None = None,
    output: Tap = None,
    class_names: Sequence[str] | None = None,
    ignore_class: int | None = None,
    batch_size: int = 128,
    steps: int | None = None,
    verbose: bool = True,
) -> Comparison:
    """Measures each model's size, speed and quality, with the first as the reference.

    Args:
        models: Each model by its name. Like a teacher, it may be a Keras model, a file's path, a
            function, or one of `kd.teachers`. Each is timed in its own runtime.
        x: Arrays, or any Keras data source, whose sample weights count. It is read once.
        y: With arrays, the labels, if there are any. Negative class numbers and empty one-hot
            rows are left out.
        metrics: Keras's metrics or their names, to compute on the labels and each model's output.
        task: `"softmax"`, `"sigmoid"` or `"regression"`. By default it follows from the models'
            heads, their compiled losses, or the first batch's labels. Where nothing shows that
            the outputs score classes, they are compared as plain values.
        output: The name or position of the output to judge, where the models have several.
        class_names: A name for each class.
        ignore_class: A label to leave out, such as 255 for void pixels. By default that of a loss
            that a model was compiled with.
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
    if not (isinstance(models, Mapping) and models):
        raise TypeError(f"`models` must map names to models. Received: models={models!r}")
    if not isinstance(metrics, list | tuple | None):
        raise TypeError(f"`metrics` must be a list of Keras metrics. Received: metrics={metrics!r}")
    given = {name: kinds.as_teacher(f"models[{name!r}]", model) for name, model in models.items()}
    check_choice("task", task, (None, *TASKS))
    feeder, run = Feeder(given), None
    for raw in batches(x, y, batch_size, steps, verbose):
        batch = feeder(raw)
        run = run or _Run(feeder, batch, metrics or (), task, output, class_names, ignore_class)
        for start in range(0, count_rows(batch.x), run.rows_at_once):
            run.add(take_rows(batch, slice(start, start + run.rows_at_once)))
    assert run is not None  # No batches would have raised.
    return run.result()


class _Run:
    """A comparison under way. Its first batch settles the task."""

    def __init__(
        self,
        feeder: Feeder,
        batch: Batch,
        metrics: Sequence[Any],
        task: Task | None,
        output: Tap,
        class_names: Sequence[str] | None,
        ignore_class: int | None,
    ) -> None:
        self._models = models = feeder.models
        parts = zip(models.items(), feeder.pipelines, batch.xs, strict=True)
        self._candidates = [Candidate(*model, pipeline, output, x) for model, pipeline, x in parts]
        if any(each.output.padding for each in self._candidates):
            pairs = zip(models, feeder.pipelines, batch.xs, strict=True)
            check_same_tokens({name: each.inputs(x) for name, each, x in pairs}, "`compare` goes")
        if all(each.output.is_vocabulary for each in self._candidates):
            width = min(each.output.shape[-1] or 0 for each in self._candidates)
            for each in self._candidates:
                each.output = each.output.with_width(width)
        outputs = [candidate.output for candidate in self._candidates]
        self.rows_at_once = max(
            1, _SCORES_AT_ONCE // math.prod(x or 64 for x in outputs[0].shape[1:])
        )
        self._first = take_rows(batch.x, slice(self.rows_at_once))
        self._output, widths = outputs[0], {x.shape[-1] or 1 for x in outputs}
        labelled = any(part is not None for part in tree.flatten(batch.y))
        if metrics and not labelled:
            raise ValueError("`metrics` need labels. Pass `y`, or batches of `(x, y)`.")
        embeddings = not labelled and _may_be_embeddings(outputs, task)
        if not (embeddings or all(same_classes(outputs[0].shape, x.shape) for x in outputs)):
            shapes = {name: x.shape for name, x in zip(models, outputs, strict=True)}
            raise ValueError(
                "All `models` must have outputs of one shape. Only embeddings, which come without "
                f"labels, may have any widths from 2 to {WIDEST}. Received: {shapes}"
            )
        if len(widths) > 1 and not embeddings:
            task = "softmax"
        known = task or decide_task(outputs)
        task = known or decide_task(outputs, labels=self._own(batch.y)) or "regression"
        # One unit is read as two classes, so that each has its own recall.
        self._binary = 1 in widths and task != "regression"
        self._task: Task = "sigmoid" if self._binary else task
        tallied: Task = "softmax" if self._binary else task
        self._tallies = [Tally(tallied, of_sequences=len(outputs[0].shape) == 3) for _ in models]
        self._similarities = [SimilarityTally() for _ in models if embeddings]
        self._metrics = [KerasMetrics(metrics) for _ in models if metrics]
        self._classes = classes = 2 if self._binary else max(widths)
        if ignore_class is None:
            compiled = [ignored_class(x.pipeline.model, x.output) for x in self._candidates]
            ignore_class = next((x for x in compiled if x is not None), None)
        self._labels = LabelReader(self._output, tallied, classes, ignore_class, known is None)
        self._class_names = class_names
        if class_names is not None and len(class_names) != classes:
            raise ValueError(
                f"`class_names` must name {classes} classes. Received: {len(class_names)}"
            )

    def add(self, batch: Batch) -> None:
        _, xs, y, sample_weight = batch
        answers = [each.answer(x, self._task) for each, x in zip(self._candidates, xs, strict=True)]
        weights: np.ndarray = np.ones(answers[0].scores.shape[:-1])
        for factor in [self._own(sample_weight), *(answer.mask for answer in answers)]:
            if factor is not None:
                weights *= np.asarray(reduction.align(factor, tf.constant(weights)))
        weights = weights.ravel()
        labels = None if (y := self._own(y)) is None else self._labels.by_row(y, len(weights))
        scores = [answer.scores.reshape(len(weights), -1) for answer in answers]
        counted, size = np.flatnonzero(weights), max(1, _VALUES_AT_ONCE // self._classes)
        for start in range(0, len(counted), size):
            rows, truth = counted[start : start + size], None
            if labels is not None:
                truth, labelled = self._labels.read(labels[rows])
                weights[rows[~labelled]] = 0
                rows, truth = rows[labelled], truth[labelled]
            part = [self._checked(*pair, rows) for pair in zip(self._models, scores, strict=True)]
            for tally, own in zip(self._tallies, part, strict=True):
                tally.add(own, part[0], truth, weights[rows])
            for similarity, own in zip(self._similarities, part, strict=False):
                similarity.add(own, part[0], weights[rows])
        for metrics, answer in zip(self._metrics, answers, strict=False):
            metrics.add(y, answer.raw, weights.reshape(answer.scores.shape[:-1]))

    def result(self) -> Comparison:
        self._labels.check_signs()
        if not self._tallies[0].weight:
            raise ValueError(
                "No row of the data counts: each has a weight of 0, is masked, or has no label."
            )
        figures: dict[str, dict] = {}
        prices = costs(self._candidates, self._first)
        for name, price, tally in zip(self._models, prices, self._tallies, strict=True):
            figures[name] = price | tally.figures()
            if recalls := tally.recalls():
                figures[name]["recall"] = recalls
        for own, similarity in zip(figures.values(), self._similarities, strict=False):
            own |= similarity.figures()
        for own, metrics in zip(figures.values(), self._metrics, strict=False):
            own |= {f"{k}_metric" if k in own else k: x for k, x in metrics.figures().items()}
        return Comparison(figures, self._class_names)

    def _checked(self, name: str, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """These rows of a model's scores, as `Tally.add` takes them."""
        own = scores[rows].astype("float64")
        if self._task == "sigmoid":
            own = np.maximum(own, IMPOSSIBLE)
        if not np.isfinite(own.max(axis=1)).all():  # -inf may rule some classes out.
            raise ValueError(
                f"Model {name!r} gives NaN or infinity on rows that count, or probabilities on "
                "some rows and other values on others. Check its weights and its input."
            )
        return np.pad(own, [(0, 0), (2 - own.shape[1], 0)]) if self._binary else own

    def _own(self, values: Tree) -> np.ndarray | None:
        """The judged output's part of the labels or the sample weights."""
        own = self._output.own_part(values)
        if own is None and any(part is not None for part in tree.flatten(values)):
            raise ValueError(
                f"The labels or weights have no entry for the output '{self._output.name}'."
            )
        return None if own is None else np.asarray(own)


def _may_be_embeddings(outputs: Sequence[TapInfo], task: Task | None) -> bool:
    positions = tf.TensorShape(outputs[0].shape[:-1])
    fit = all(1 < (x.shape[-1] or 0) <= WIDEST for x in outputs)
    fit &= all(positions.is_compatible_with(x.shape[:-1]) for x in outputs)
    return fit and (task or decide_task(outputs)) in (None, "regression")
