"""Each formula in float64 NumPy, written from the papers and sharing nothing with the package."""

import itertools

import numpy as np
from scipy import ndimage
from scipy.special import log_expit, log_softmax


def f64(x):
    return np.asarray(x, np.float64)


def soft_target(student, teacher, temperature=4.0):
    log_p, log_q = (log_softmax(f64(x) / temperature, axis=-1) for x in (teacher, student))
    return temperature**2 * np.sum(np.exp(log_p) * (log_p - log_q), axis=-1)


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
    student, teacher = resized(student, teacher.shape[1:-1]), f64(teacher)
    if len(weights):
        student = student @ weights[0] + weights[1]
    if distance == "cosine":
        return 1 - np.sum(unit(student, -1) * unit(teacher, -1), axis=-1)
    return np.mean((student - teacher) ** 2, axis=-1)


def max_pooled(maps, sizes):
    pooled = np.empty((len(maps), *sizes, maps.shape[-1]))
    for cell in itertools.product(*map(range, sizes)):
        window = [
            slice(int(np.floor(i * old / new)), int(np.ceil((i + 1) * old / new)))
            for i, old, new in zip(cell, maps.shape[1:-1], sizes, strict=True)
        ]
        pooled[:, *cell] = maps[:, *window].max(axis=tuple(range(1, maps.ndim - 1)))
    return pooled


def flow(first, second):
    sizes = np.minimum(first.shape[1:-1], second.shape[1:-1]).astype(int)
    first, second = (max_pooled(x, sizes).reshape(len(x), -1, x.shape[-1]) for x in (first, second))
    return np.einsum("bpm,bpn->bmn", first, second) / first.shape[1]


def fsp(student, teacher, weights=()):
    ours, theirs, weights = flow(*student), flow(*teacher), list(weights)
    if ours.shape[1] != theirs.shape[1]:
        ours = weights.pop(0).T @ ours
    if ours.shape[2] != theirs.shape[2]:
        ours = ours @ weights.pop(0)
    return np.mean((ours - theirs) ** 2, axis=(1, 2))


def mmd(student, teacher, kernel="polynomial", degree=2, offset=0.0, sigma=None):
    student = resized(student, teacher.shape[1:-1])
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
