"""The matplotlib figures. It is imported on first use, as most programs draw none."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_kd.common.tables import printable

_CLASSES_SHOWN = 10
_LONGEST_LABEL = 40


def plot_history(history: keras.callbacks.History | Mapping[str, Sequence[float]]) -> Any:
    """A matplotlib figure with a panel for each log of `fit`: each term, the agreement and so on.

    Args:
        history: What `fit` returned, or its `history`.

    Example:

    ```python
    distiller = kd.Distiller(teacher, student)
    distiller.compile("adam", loss)
    kd.plot_history(distiller.fit(x, y, epochs=2)).savefig("history.png")
    ```
    """
    logs = getattr(history, "history", history)
    if not isinstance(logs, Mapping) or not logs:
        raise ValueError(f"`history` must be the result of `fit`. Received: history={history!r}")
    keys = [key for key in logs if not key.startswith("val_") and np.ndim(logs[key]) == 1]
    keys.sort(key=lambda key: key != "loss")
    figure, panels = _panels(len(keys), width=3.4, height=2.7)
    for key, axes in zip(keys, panels, strict=True):
        epochs = np.array(getattr(history, "epoch", range(len(logs[key])))) + 1
        axes.plot(epochs, logs[key], marker=".", label="training")
        if validation := list(logs.get(f"val_{key}", ())):
            every = len(epochs) // len(validation)  # From `validation_freq`.
            shown = epochs[every - 1 :: every][: len(validation)]
            axes.plot(shown, validation, marker=".", label="validation")
        axes.set_title(_label(key), parse_math=False)
        axes.set_xlabel("Epoch")
        axes.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    panels[0].legend(frameon=False)
    return figure


def plot_comparison(
    points: Mapping[str, tuple[float, float]],
    quality: str,
    gaps: Mapping[str, Mapping[int, float]],
    class_name: Callable[[int], str],
) -> Any:
    """Each model's latency and `quality`, and the gaps in recall if there are any."""
    figure, panels = _panels(1 + bool(gaps), width=5.0, height=3.8)
    axes, colours = panels[0], {name: f"C{index}" for index, name in enumerate({**points, **gaps})}
    dots = [axes.scatter(*point, s=60, color=colours[name]) for name, point in points.items()]
    names = list(map(_label, points))
    legend = figure.legend(dots, names, loc="outside upper center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="Latency at batch 1, ms", ylabel=quality)
    axes.set_xlim(0, 1.1 * max(latency for latency, _ in points.values()))
    axes.margins(y=0.15)
    if quality in ("Accuracy", "Agreement"):
        axes.yaxis.set_major_formatter("{x:.1%}")
    if gaps:
        *_, last = gaps.values()
        worst = sorted(last, key=last.__getitem__)[:_CLASSES_SHOWN]
        axes, height = panels[1], 0.8 / len(gaps)
        for index, (name, own) in enumerate(gaps.items()):
            rows = np.arange(len(worst)) + (index + 0.5) * height - 0.4
            axes.barh(rows, [100 * own[i] for i in worst], height, color=colours[name])
        axes.set_yticks(range(len(worst)), [_label(class_name(i)) for i in worst], parse_math=False)
        axes.invert_yaxis()
        axes.axvline(0, color=colours[next(iter(points))])
        axes.set_xlabel(f"Points of recall against {names[0]}", parse_math=False)
        axes.set_ylabel("Class")
    return figure


def _label(name: object) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _panels(count: int, width: float, height: float) -> tuple[Any, list[Any]]:
    from matplotlib import pyplot

    rows = math.ceil(count / 3)
    columns = math.ceil(count / rows)
    figure = pyplot.figure(figsize=(width * columns, height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels
