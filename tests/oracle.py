"""Each formula in float64 NumPy, written from the papers and sharing nothing with the package."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from scipy.special import expit, huber, log_expit, log_softmax, softmax
from scipy.stats import entropy, pearsonr, zscore


def f64(x):
    return np.asarray(x, np.float64)


def soft_target(student, teacher, temperature=4.0):
    log_p, log_q = (log_softmax(f64(x) / temperature, axis=-1) for x in (teacher, student))
    return temperature**2 * np.sum(np.exp(log_p) * (log_p - log_q), axis=-1)


def top_k(student, teacher, k, temperature=4.0):
    order = np.argsort(-f64(teacher), axis=-1)
    p, q = (
        np.take_along_axis(softmax(f64(x) / temperature, -1), order, -1) for x in (teacher, student)
    )
    p, q = (np.concatenate([x[..., :k], x[..., k:].sum(-1, keepdims=True)], -1) for x in (p, q))
    return temperature**2 * entropy(p, q, axis=-1)


def bernoulli_soft_target(student, teacher, temperature=4.0):
    v, z = f64(teacher) / temperature, f64(student) / temperature
    kl = sum(np.exp(log_expit(s * v)) * (log_expit(s * v) - log_expit(s * z)) for s in (1, -1))
    return temperature**2 * kl.mean(axis=-1)


def logit_matching(student, teacher):
    z, v = (f64(x) - f64(x).mean(axis=-1, keepdims=True) for x in (student, teacher))
    return np.mean((z - v) ** 2, axis=-1) / 2


def cross_entropy(logits, labels):
    return -np.take_along_axis(log_softmax(f64(logits), axis=-1), labels[..., None], -1)[..., 0]


def resized(maps, sizes):
    factors = (1, *(new / old for new, old in zip(sizes, maps.shape[1:-1], strict=True)), 1)
    return ndimage.zoom(f64(maps), factors, order=1, mode="nearest", grid_mode=True)


def unit(x, axis):
    norm = np.linalg.norm(x, axis=axis, keepdims=True)
    return np.divide(x, norm, out=np.zeros_like(x), where=norm > 0)


def hint(student, teacher, weights=(), distance="mse"):
    student, teacher = at_one_size(student, teacher)
    if len(weights):
        student = student @ weights[0] + weights[1]
    if distance == "cosine":
        return 1 - np.sum(unit(student, -1) * unit(teacher, -1), axis=-1)
    return np.mean((student - teacher) ** 2, axis=-1)


def pooled(maps, sizes, reduce=np.max):
    cells = np.empty((len(maps), *sizes, maps.shape[-1]))
    for cell in itertools.product(*map(range, sizes)):
        window = [
            slice(int(np.floor(i * old / new)), int(np.ceil((i + 1) * old / new)))
            for i, old, new in zip(cell, maps.shape[1:-1], sizes, strict=True)
        ]
        cells[:, *cell] = reduce(maps[:, *window], axis=tuple(range(1, maps.ndim - 1)))
    return cells


def at_one_size(*maps):
    sizes = np.min([x.shape[1:-1] for x in maps], axis=0).astype(int)
    return [pooled(f64(x), sizes, np.mean) for x in maps]


def flow(first, second):
    sizes = np.minimum(first.shape[1:-1], second.shape[1:-1]).astype(int)
    first, second = (pooled(x, sizes).reshape(len(x), -1, x.shape[-1]) for x in (first, second))
    return np.einsum("bpm,bpn->bmn", first, second) / first.shape[1]


def fsp(student, teacher, weights=()):
    ours, theirs, weights = flow(*student), flow(*teacher), list(weights)
    if ours.shape[1] != theirs.shape[1]:
        ours = weights.pop(0).T @ ours
    if ours.shape[2] != theirs.shape[2]:
        ours = ours @ weights.pop(0)
    return np.mean((ours - theirs) ** 2, axis=(1, 2))


def mmd(student, teacher, kernel="polynomial", degree=2, offset=0.0, sigma=None):
    student, teacher = at_one_size(student, teacher)
    values = []
    for maps in zip(student, f64(teacher), strict=True):
        s, t = (unit(x.reshape(-1, x.shape[-1]).T, -1) for x in maps)
        width = sigma or np.linalg.norm(t[:, None] - s[None], axis=-1).mean()
        means = []
        for x, y in (t, t), (s, s), (t, s):
            products = np.sum(x[:, None] * y[None], axis=-1)
            if kernel == "gaussian":
                means.append(
                    np.exp(-np.sum((x[:, None] - y[None]) ** 2, -1) / (2 * width**2)).mean()
                )
            else:
                means.append(
                    (products if kernel == "linear" else (products + offset) ** degree).mean()
                )
        values.append(means[0] + means[1] - 2 * means[2])
    return np.array(values)


def standardized(formula):
    return lambda student, teacher: formula(zscore(f64(student), -1), zscore(f64(teacher), -1))


def decoupled(student, teacher, labels=None, temperature=4.0, a=1.0, b=2.0):
    p, q = (softmax(f64(x) / temperature, axis=-1) for x in (teacher, student))
    labels, values = p.argmax(-1) if labels is None else labels, np.empty(p.shape[:-1])
    for i in np.ndindex(values.shape):
        rests = [np.delete(x[i], labels[i]) for x in (p, q)]
        pairs = [[x[i][labels[i]], rest.sum()] for x, rest in zip((p, q), rests, strict=True)]
        values[i] = a * entropy(*pairs) + b * entropy(*rests)
    return temperature**2 * values


def dist(student, teacher, temperature=4.0, b=2.0, g=2.0, squash=lambda x: softmax(x, axis=-1)):
    p, q = (squash(f64(x) / temperature).reshape(-1, x.shape[-1]) for x in (teacher, student))
    rows, columns = (pearsonr(p, q, axis=axis).statistic for axis in (1, 0))
    values = temperature**2 * (b * (1 - rows) + g * (1 - columns.mean()))
    return values.reshape(student.shape[:-1])


def blend(student, teacher, temperature=4.0, b=2.0):
    p, q = (softmax(f64(x) / temperature, axis=-1) for x in (teacher, student))
    mean = 1 / p.shape[-1]
    zp, zq = ((x - mean) / np.sqrt(x.var(axis=-1, keepdims=True) + 0.1 * mean**2) for x in (p, q))
    return temperature * (entropy(p, q, axis=-1) + b * np.mean((zp - zq) ** 2, axis=-1) / 2)


def attention_transfer(student, teacher):
    s, t = (np.mean(f64(x) ** 2, axis=-1, keepdims=True) for x in at_one_size(student, teacher))
    s, t = (unit(x.reshape(len(x), -1), 1) for x in (s, t))
    return np.mean((s - t) ** 2, axis=1)


def relational(student, teacher, angle_weight=2.0):
    def relations(feature):
        x = f64(feature).reshape(len(feature), -1)
        arrows = x[None] - x[:, None]
        distances, directions = np.linalg.norm(arrows, axis=-1), unit(arrows, -1)
        mean = distances.sum() / (len(x) * (len(x) - 1))
        return distances / mean, directions @ directions.swapaxes(1, 2)

    pairs = zip(relations(student), relations(teacher), strict=True)
    distances, angles = (huber(1, ours - theirs) for ours, theirs in pairs)
    return distances.mean(axis=1) + angle_weight * angles.mean(axis=(1, 2))


def similarity_preserving(student, teacher):
    s, t = (f64(x).reshape(len(x), -1) for x in (student, teacher))
    return np.mean((unit(s @ s.T, 1) - unit(t @ t.T, 1)) ** 2, axis=1)


def channel_wise(student, teacher, weights=(), temperature=4.0):
    student, teacher = at_one_size(student, teacher)
    if len(weights):
        student = student @ weights[0] + weights[1]
    s, t = (f64(x).reshape(len(x), -1, x.shape[-1]).swapaxes(1, 2) for x in (student, teacher))
    return soft_target(s, t, temperature).mean(axis=-1)


def convolved(maps, kernel, bias):
    padding = [(0, 0), *[(len(kernel) // 2,) * 2] * 2, (0, 0)]
    windows = sliding_window_view(np.pad(maps, padding), kernel.shape[:2], axis=(1, 2))
    return np.einsum("bhwcij,ijcd->bhwd", windows, kernel) + bias


def review(student, teacher, weights):
    layers, stages = list(zip(weights[::2], weights[1::2], strict=True)), len(student)
    laterals, gates, projections = layers[:stages], layers[stages:-stages], layers[-stages:]
    total, fused = 0, None
    for i in reversed(range(stages)):
        x = convolved(student[i], *laterals[i])
        if fused is not None:
            y = resized(fused, x.shape[1:3])
            gate = expit(convolved(np.concatenate([x, y], axis=-1), *gates[i]))
            x = x * gate[..., :1] + y * gate[..., 1:]
        fused = x
        x, target = at_one_size(x, teacher[i])
        error = convolved(x, *projections[i]) - target
        levels = [error, *(pooled(error, (n, n), np.mean) for n in (4, 2, 1) if n < error.shape[1])]
        errors = [np.mean(level**2, axis=(1, 2, 3)) for level in levels]
        total += np.average(errors, axis=0, weights=0.5 ** np.arange(len(levels)))
    return total
