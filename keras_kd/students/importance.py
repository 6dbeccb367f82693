"""Measure, on real rows, what each channel and each block is worth to a teacher's outputs."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np

from keras_kd.common.types import Tree
from keras_kd.students.channels import Counts
from keras_kd.students.choice import compressed, rank_channels
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.passes import as_floats, real_positions, rows_at, visits
from keras_kd.students.readers import Reader, Visit
from keras_kd.students.sensitivity import Sensitivity, sensitivities


@dataclasses.dataclass(frozen=True)
class Importance:
    """Errors estimate the squared change of the model's outputs, so they can be added up."""

    orders: Mapping[int, np.ndarray]  # Each group's channels, best first.
    errors: Mapping[int, np.ndarray]  # By the number kept, for the groups that a kernel reads.
    silencing: Mapping[keras.Layer, float]  # The error if a layer's kernel were zero.

    def error(self, group: int, counts: Counts) -> float:
        """It grows without bound as a group nears the loss of all that it carries."""
        if group not in self.errors or not (curve := self.errors[group])[0]:
            return 0.0
        lost = curve[counts.get(group, -1)]
        return lost / max(1 - lost / curve[0], 1e-3)


def measure(graph: ChannelGraph, inputs: Tree, advance: Callable[[], None]) -> Importance:
    """Calls `advance` once for each of `reading_layers`."""
    layers = reading_layers(graph)
    felt = sensitivities(graph, inputs, layers)
    unread = collections.Counter(
        group for x in layers for reader in graph.rules[x].readers for group in _read(graph, reader)
    )
    seen, orders, errors, silencing = collections.defaultdict(list), by_norm(graph), {}, {}
    with visits(graph.model, inputs, layers) as each:
        for _, visit in zip(layers, each, strict=False):
            silencing[visit.layer] = 0.0
            for reader in graph.rules[visit.layer].readers:
                x, kernel = _weighted(reader, visit, felt.get(visit.layer), bool(felt))
                silencing[visit.layer] += _energy(x, kernel)
                for group, covariance, own in _by_group(graph, reader, x, kernel):
                    seen[group].append((covariance, own))
                    unread[group] -= 1
                    if not unread[group]:
                        orders[group], errors[group] = rank_channels(
                            *zip(*seen.pop(group), strict=True)
                        )
            advance()
    return Importance(orders, errors, silencing)


def reading_layers(graph: ChannelGraph) -> list[keras.Layer]:
    return [x for x in graph.first_calls if x in graph.rules and graph.rules[x].readers]


def by_norm(graph: ChannelGraph) -> dict[int, np.ndarray]:
    """Each group's channels by the norm of all their kernels, which needs no data."""
    groups = graph.groups
    norms: dict[int, np.ndarray] = {}
    for weight in graph.model.weights:
        for place, axis in enumerate(graph.weight_axes(weight)):
            if isinstance(axis, np.ndarray) and (own := groups.repeats(axis)):
                values = np.moveaxis(as_floats(weight), place, 0).reshape(len(axis), -1)
                squares = np.einsum("ij,ij->i", values, values) * (weight.ndim > 1)
                for group in own:
                    norms[group] = norms.get(group, 0) + squares[groups.places(axis, group)].sum(1)
    return {group: np.argsort(-own, kind="stable") for group, own in norms.items()}


def _read(graph: ChannelGraph, reader: Reader) -> dict[int, int]:
    """The groups that a kernel ranks. Of heads and their sizes, those are the heads."""
    return graph.groups.repeats(graph.weight_axes(reader.kernel)[reader.in_axes[0]])


def _weighted(
    reader: Reader, visit: Visit, felt: Sensitivity | None, differentiable: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A sample of a kernel's inputs, and the kernel with each output scaled by what it is worth."""
    inputs = reader.inputs(visit)
    places = real_positions(tuple(inputs.shape[:-1]), visit.mask, inputs.shape[-1])
    x = rows_at(inputs, places)
    if not (len(x) and np.isfinite(x).all()):
        raise ValueError(
            f"On `x`, the teacher's layer '{visit.layer.name}' gets NaN, infinity or only padding."
        )
    kernel = reader.matrix(reader.kernel.numpy())
    worth = np.array(0.0 if differentiable else 1.0)
    if felt:
        share = _coherent_share(x, places // np.prod(inputs.shape[1:-1], dtype=int))
        worth = np.resize((1 - share) * felt.scattered + share * felt.coherent, kernel.shape[-1])
    return x.reshape(-1, reader.width), kernel * np.sqrt(worth, dtype="float32")


def _coherent_share(x: np.ndarray, rows: np.ndarray) -> float:
    """The share of the variance that two positions of one row have in common."""
    _, starts, counts = np.unique(rows, return_index=True, return_counts=True)
    x = x[:, :: 1 + x.shape[1] // 64]
    x = x - x.mean(axis=0)
    squares, pairs = np.sum(x**2, dtype=float), np.sum(counts * (counts - 1))
    products = np.sum(np.add.reduceat(x, starts) ** 2, dtype=float) - squares
    return float(np.clip(products / pairs / (squares / len(x)), 0, 1)) if pairs and squares else 0.0


def _energy(x: np.ndarray, kernel: np.ndarray) -> float:
    """The mean squared output, from a few of the rows, as if each tap read another position."""
    x = x[:: 1 + len(x) // 256]
    return float(np.sum(np.square(x @ kernel), dtype=float)) / len(x)


def _by_input(kernel: np.ndarray) -> np.ndarray:
    return np.moveaxis(kernel, 1, 0).reshape(kernel.shape[1], -1)


def _by_group(
    graph: ChannelGraph, reader: Reader, x: np.ndarray, kernel: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each group's covariance and kernel. A channel's repeats count as more rows and more taps."""
    axis = graph.weight_axes(reader.kernel)[reader.in_axes[0]]
    for group in _read(graph, reader):
        assert isinstance(axis, np.ndarray)
        places = graph.groups.places(axis, group)
        own = x.reshape(len(x), len(axis), -1)[:, places]
        own = np.moveaxis(own - own.mean(axis=0), 1, -1).reshape(-1, len(places))
        weights = _by_input(kernel).reshape(len(axis), -1)[places].reshape(len(places), -1)
        yield group, own.T @ own / len(own), compressed(weights)
