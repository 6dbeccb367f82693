"""The result of `compare`: its figures, as a table, a page or a plot."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_kd.common.tables import Table
from keras_kd.shipping import plots

_WORST = 5


def _size(count: float) -> str:
    return f"{count / 1e3:,.1f} kB" if count < 1e6 else f"{count / 1e6:,.1f} MB"


def _metric(value: Any) -> str:
    return " ".join(map("{:.4g}".format, np.ravel(value)))


_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "parameters": ("Parameters", "{:,}".format),
    "size_bytes": ("Size", _size),
    "latency_ms": ("Latency", lambda ms: f"{float(f'{ms:.3g}'):,g} ms"),
    "throughput": ("Rows/s", "{:,.0f}".format),
    "accuracy": ("Accuracy", "{:.2%}".format),
    "agreement": ("Agreement", "{:.2%}".format),
    "kl": ("KL", "{:.3f}".format),
    "calibration_error": ("ECE", "{:.3f}".format),
    "perplexity": ("Perplexity", "{:,.2f}".format),
    "mae": ("MAE", "{:.4g}".format),
    "rmse": ("RMSE", "{:.4g}".format),
    "distance": ("Distance", "{:.4g}".format),
    "similarity_correlation": ("Similarity correlation", "{:.4f}".format),
}


class Comparison:
    """Prints as a table, and shows as one in a notebook."""

    def __init__(
        self, figures: Mapping[str, dict[str, Any]], class_names: Sequence[str] | None
    ) -> None:
        self._figures, self._class_names = dict(figures), class_names
        self._reference = next(iter(figures.values()))

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Each model's figures, by its name. Those that the task or the data lack are left out."""
        return copy.deepcopy(self._figures)

    def plot(self) -> Any:
        """A matplotlib figure of quality against latency, and of the classes that lose most."""
        keys = "accuracy", "rmse", "agreement", "distance", "similarity_correlation"
        key = next(x for x in keys if all(x in own for own in self._figures.values()))
        timed = {name: own for name, own in self._figures.items() if "latency_ms" in own}
        points = {name: (own["latency_ms"], own[key]) for name, own in timed.items()}
        return plots.plot_comparison(points, _COLUMNS[key][0], self._gaps(), self._class_name)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "\n".join(table.html() for table in self._tables())

    def _class_name(self, index: int) -> str:
        return str(index if self._class_names is None else self._class_names[index])

    def _gaps(self) -> dict[str, dict[int, float]]:
        """For each model but the first, each class's recall minus the first model's."""
        recalls = self._reference.get("recall", {})
        return {
            name: {index: own["recall"][index] - recall for index, recall in recalls.items()}
            for name, own in list(self._figures.items())[1:]
            if recalls
        }

    def _tables(self) -> list[Table]:
        found = {key: None for own in self._figures.values() for key in own if key != "recall"}
        columns = {key: column for key, column in _COLUMNS.items() if key in found}
        columns |= {key: (key, _metric) for key in found if key not in _COLUMNS}
        rows = [
            [str(name), *(show(own[k]) if k in own else "-" for k, (_, show) in columns.items())]
            for name, own in self._figures.items()
        ]
        tables = [Table(["Model", *(title for title, _ in columns.values())], rows)]
        losses = []
        for name, gaps in self._gaps().items():
            worst = [i for i in sorted(gaps, key=gaps.__getitem__)[:_WORST] if gaps[i] < 0]
            listed = ", ".join(f"{self._class_name(i)} ({100 * gaps[i]:+.1f})" for i in worst)
            losses.append([str(name), listed or "None"])
        if losses:
            tables.append(Table(["Model", "Classes that lose most (points of recall)"], losses, 2))
        return tables
