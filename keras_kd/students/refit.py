"""Refit each layer of a cut student, so that from its own inputs it gives the teacher's outputs.

The layers go in order, so each also mends what it can of the errors before it (He et al. 2017).
"""

import math
from collections.abc import Callable

import keras
import numpy as np
from keras import layers

from keras_kd.common.interception import class_of
from keras_kd.common.types import Tensor, Tree
from keras_kd.students.blocks import find_shortcuts, following_norms
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.importance import reading_layers
from keras_kd.students.least_squares import refitted
from keras_kd.students.passes import as_floats, real_positions, rows_at, visits
from keras_kd.students.readers import Reader, Visit
from keras_kd.students.transfer import Transfer

_MAX_UNKNOWNS = 4608  # For each output of a kernel: 3 x 3 x 512.
_NORMS = (layers.BatchNormalization, layers.LayerNormalization)


def refitted_layers(transfer: Transfer) -> list[keras.Layer]:
    """The student's, in the order in which they run."""
    readers = set(reading_layers(transfer.student))
    known = (x for x in transfer.student.first_calls if x in readers or _is_plain_norm(x))
    open_to_change = transfer.teacher.rules.keys() - transfer.teacher.closed
    return [x for x in known if transfer.pairs.get(x) in open_to_change]


def refit(transfer: Transfer, inputs: Tree, advance: Callable[[], None]) -> None:
    """Calls `advance` once for each of `refitted_layers`."""
    teacher, student, own = transfer.teacher, transfer.student, refitted_layers(transfer)
    theirs, norms = [transfer.pairs[layer] for layer in own], following_norms(student)
    heads = _tied_heads(student)
    ahead: dict[keras.Layer, Visit] = {}
    with (
        visits(teacher.model, inputs, theirs, find_shortcuts(teacher)) as teachers,
        visits(student.model, inputs, own, find_shortcuts(student)) as students,
    ):
        for _, visit in zip(own, students, strict=False):
            while transfer.pairs[visit.layer] not in ahead:
                reached = next(teachers)
                ahead[reached.layer] = reached
            site = _Site(transfer, visit, ahead.pop(transfer.pairs[visit.layer]))
            if not site.is_exact:
                if _is_plain_norm(visit.layer):
                    site.refit_norm(heads.get(visit.layer))
                else:
                    site.refit_kernels(norms.get(visit.layer))
            advance()


class _Site:
    """One layer of each model, about to run."""

    def __init__(self, transfer: Transfer, student: Visit, teacher: Visit) -> None:
        self._transfer, self._student, self._teacher = transfer, student, teacher
        self._has_shortcut = student.shortcut is not None and teacher.shortcut is not None

    @property
    def is_exact(self) -> bool:
        """Whether nothing that the layer reads or adds to has been cut."""
        student, teacher = self._student, self._teacher
        recurrent = (
            isinstance(student.layer, layers.RNN) and student.layer.units != teacher.layer.units
        )
        pairs: list[tuple[Tensor, Tensor]] = [(student.x, teacher.x)]
        pairs += [(student.shortcut, teacher.shortcut)] * self._has_shortcut
        return not recurrent and all(np.array_equal(*pair) for pair in pairs)

    def refit_kernels(self, norm: keras.Layer | None) -> None:
        """`norm` is a BatchNorm that follows, which will make up for any shift."""
        sides = (self._transfer.student, self._student), (self._transfer.teacher, self._teacher)
        for own, theirs in zip(*(graph.rules[x.layer].readers for graph, x in sides), strict=True):
            if not own.tied:
                self._refit_kernel(own, theirs, norm)

    def refit_norm(self, head: Reader | None) -> None:
        """Fits each channel's scale and shift. BatchNorm gets the statistics of its new input.

        Args:
            head: A tied one that follows. As it cannot be refitted, this layer aims at its logits.
        """
        norm, kept = self._student.layer, self._transfer.kept(self._student.layer.weights[0], 0)
        x = self._channels_last(self._student.x)
        places = real_positions(
            tuple(x.shape[:-1]), self._student.mask, self._teacher.x.shape[_axis(norm)]
        )
        target = rows_at(self._channels_last(self._teacher.run()), places)
        target = target[:, kept] if head is None else target @ self._through(head)
        if self._has_shortcut:
            target += self._shortcut_error(places, kept)
        is_batch_norm = isinstance(norm, layers.BatchNormalization)
        if is_batch_norm:
            before = rows_at(x, places)
            old_gain = _gain(norm)
        else:
            before = rows_at(self._channels_last(self._student.run()), places)
            old_gain = np.ones(len(target.T), "float32")
        mean, variance = before.mean(axis=0, dtype=float), before.var(axis=0, dtype=float)
        covariance = np.mean((before - mean) * target, axis=0)
        varies = variance > 1e-10 * (1 + mean**2)
        gain = np.where(varies, covariance / np.where(varies, variance, 1), old_gain)
        shift = target.mean(axis=0, dtype=float) - gain * mean
        if is_batch_norm:
            _set_batch_norm(norm, gain, shift, mean, variance)
        else:
            norm.beta.assign(norm.beta * gain + shift)
            norm.gamma.assign(norm.gamma * gain)

    def _through(self, head: Reader) -> np.ndarray:
        """From the teacher's inputs of a head to those with which the student's comes nearest."""
        own, theirs = (as_floats(x) for x in self._transfer.sources[id(head.kernel)])
        return np.linalg.lstsq(own.T @ own, own.T @ theirs, rcond=1e-6)[0].T

    def _refit_kernel(self, own: Reader, theirs: Reader, norm: keras.Layer | None) -> None:
        full = self._transfer.sliced(own.kernel, whole=own.in_axes)
        assert full is not None
        full, kept = own.matrix(full), self._kept(own, own.in_axes)
        wanted = theirs.inputs(self._teacher)
        # A recurrent kernel reads its own results, so the teacher's states stand in for those.
        given = np.asarray(wanted)[..., kept] if own.recurrent else own.inputs(self._student)
        intercept = own.bias is not None or norm is not None
        unknowns = len(full) * own.width
        direct = own.window or self._has_shortcut or full.shape[2] < full.shape[1]
        direct = direct and unknowns <= _MAX_UNKNOWNS and not own.recurrent
        kernel, shift = own.matrix(own.kernel.numpy()), np.zeros(full.shape[2], "float32")
        if not direct or self._periods(own, theirs) * len(full) > 1:
            kernel, shift = self._by_channels(own, theirs, given, wanted, full, kept, intercept)
        if direct:
            kernel, shift = self._by_outputs(own, given, wanted, full, kernel, intercept, norm)
        own.assign(kernel)
        if own.bias is not None:
            own.bias.assign_add(shift.reshape(own.bias.shape).astype(own.bias.dtype))

    def _by_channels(
        self,
        own: Reader,
        theirs: Reader,
        given: Tensor,
        wanted: Tensor,
        full: np.ndarray,
        kept: np.ndarray | None,
        intercept: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predicts all of the teacher's input channels from the student's, alike at each tap."""
        places = real_positions(tuple(given.shape[:-1]), self._student.mask, wanted.shape[-1])
        periods = self._periods(own, theirs)
        old, new = theirs.width // periods, own.width // periods
        guess = np.zeros((new, old), "float32")
        if kept is not None:
            guess[np.arange(new), kept[:new] % old] = 1
        x, targets = (
            rows_at(given, places).reshape(-1, new),
            rows_at(wanted, places).reshape(-1, old),
        )
        mixing, means = refitted(x, targets, guess, intercept)
        taps = full.reshape(-1, old, full.shape[2])
        return (mixing @ taps).reshape(len(full), own.width, -1), (means @ taps).sum(axis=0)

    def _by_outputs(
        self,
        own: Reader,
        given: Tensor,
        wanted: Tensor,
        full: np.ndarray,
        guess: np.ndarray,
        intercept: bool,
        norm: keras.Layer | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Predicts the teacher's outputs from all that the kernel sees at once."""
        positions = tuple(given.shape[1:-1])
        if own.window:
            shape = self._student.layer.compute_output_shape(tuple(self._student.x.shape))
            positions = tuple(np.delete(shape, (0, _axis(self._student.layer))).tolist())
        size = max(len(full) * wanted.shape[-1], full.shape[2])
        places = real_positions((len(given), *positions), self._student.mask, size)
        x, theirs = (
            own.window.patches(as_floats(x), positions, places)
            if own.window
            else rows_at(x, places)[:, None]
            for x in (given, wanted)
        )
        errors = np.zeros((len(places), full.shape[2]), "float32")
        if self._has_shortcut:
            errors = self._shortcut_error(places, self._kept(own, own.out_axes), 1 + len(positions))
            if norm is not None:
                gain = _gain(norm)
                # A channel that BatchNorm has all but turned off is left so.
                errors *= gain / (gain**2 + 1e-2 * np.mean(gain**2) + 1e-12)
        parts = [np.split(part, own.groups, axis=-1) for part in (x, theirs, errors, full, guess)]
        fits = [
            refitted(
                x.reshape(len(x), -1),
                theirs.reshape(len(x), -1) @ _flat(full) + errors,
                _flat(guess),
                intercept,
            )
            for x, theirs, errors, full, guess in zip(*parts, strict=True)
        ]
        kernel, shift = (np.concatenate(part, axis=-1) for part in zip(*fits, strict=True))
        return kernel.reshape(guess.shape), shift

    def _periods(self, own: Reader, theirs: Reader) -> int:
        """At how many positions a kernel reads the same channels, as it does after `Flatten`."""
        graph = self._transfer.teacher
        axis = graph.weight_axes(theirs.kernel)[theirs.in_axes[0]]
        if len(theirs.in_axes) > 1 or not isinstance(axis, np.ndarray):
            return 1
        repeats = math.gcd(own.width, theirs.width, *graph.groups.repeats(axis).values())
        places = np.c_[graph.groups.group[axis], graph.groups.member[axis]].reshape(repeats, -1)
        return repeats if graph.groups.repeats(axis) and (places == places[0]).all() else 1

    def _kept(self, reader: Reader, axes: tuple[int, ...]) -> np.ndarray | None:
        """The flat places that these axes of a kernel keep of the teacher's."""
        kept = [self._transfer.kept(reader.kernel, axis) for axis in axes]
        if any(own is None for own in kept):
            return None
        shape = self._transfer.sources[id(reader.kernel)][1].shape
        return np.ravel_multi_index(np.ix_(*kept), [shape[axis] for axis in axes]).ravel()

    def _shortcut_error(
        self, places: np.ndarray, kept: np.ndarray | None, leading: int | None = None
    ) -> np.ndarray:
        """What the student's side of the sum lacks, which this layer can add."""
        theirs, own = (
            rows_at(self._channels_last(visit.shortcut), places, leading)
            for visit in (self._teacher, self._student)
        )
        return theirs[:, kept] - own

    def _channels_last(self, x: Tensor) -> np.ndarray:
        return np.moveaxis(np.asarray(x), _axis(self._student.layer), -1)


def _tied_heads(graph: ChannelGraph) -> dict[keras.Layer, Reader]:
    """Each by the layer whose output it reads."""
    return {
        maker.call.layer: reader
        for layer in reading_layers(graph)
        for reader in graph.rules[layer].readers
        if reader.tied and (maker := graph.maker(graph.first_calls[layer].inputs[0]))
    }


def _is_plain_norm(layer: keras.Layer) -> bool:
    if class_of(layer) is layers.LayerNormalization:
        return len(layer.weights) == 2 and layer.gamma.ndim == 1
    return class_of(layer) is layers.BatchNormalization


def _axis(layer: keras.Layer) -> int:
    """That of the channels."""
    if isinstance(layer, _NORMS):
        return keras.tree.flatten(layer.axis)[0]
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1


def _flat(kernel: np.ndarray) -> np.ndarray:
    return kernel.reshape(-1, kernel.shape[-1])


def _gain(norm: layers.BatchNormalization) -> np.ndarray:
    gamma = as_floats(norm.gamma) if norm.scale else 1.0
    return gamma / np.sqrt(as_floats(norm.moving_variance) + norm.epsilon)


def _set_batch_norm(
    norm: layers.BatchNormalization,
    gain: np.ndarray,
    shift: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
) -> None:
    """Makes it compute `gain * x + shift`, in training too as far as it has the weights to."""
    if norm.scale:
        norm.moving_variance.assign(variance)
        norm.gamma.assign(gain * np.sqrt(variance + norm.epsilon))
    else:
        norm.moving_variance.assign(
            (np.maximum(gain, _gain(norm) / 8) ** -2 - norm.epsilon).clip(0)
        )
    output_mean, gain = gain * mean + shift, _gain(norm)
    if norm.center:
        norm.moving_mean.assign(mean)
        norm.beta.assign(output_mean)
    else:
        norm.moving_mean.assign(mean - np.divide(output_mean, gain, out=0 * mean, where=gain != 0))
