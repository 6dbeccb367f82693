"""Train MNIST networks from recipes, and keep each one so that a study can resume."""

import contextlib
import dataclasses
import hashlib
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_kd as kd

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import common
import mnist

VALIDATION_SHARE = 1 / 12


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that a network depends on. The optimizer is AdamW with a cosine decay."""

    width: int = 800
    epochs: int = 20  # Of the whole training set: a smaller `data` is repeated.
    rate: float = 5e-3
    decay: float = 0.0
    dropout: tuple[float, float] | None = None  # Of the pixels, and of the hidden units.
    jitter: bool = False
    warp: bool = False  # Jitter, with a little rotation, scaling and shear.
    mixup: bool = False
    data: str = "all"  # "no-3s", "7s-and-8s" or "3-percent"
    teachers: tuple[Recipe, ...] = ()
    trainer: str = "no labels"  # Or with labels, and all else by default: "ours" or "peer".
    temperature: float = 20.0  # Infinity stands for logit matching.
    seed: int = 0

    def but(self, **changes: object) -> Recipe:
        return dataclasses.replace(self, **changes)

    @property
    def file_name(self) -> str:
        return f"{self.width}-{hashlib.sha256(repr(self).encode()).hexdigest()[:16]}.keras"


class Runs:
    """MNIST with the end of its training set held out, and the networks trained on the rest."""

    def __init__(self, folder: Path, data_dir: str | None) -> None:
        splits = common.load_images("mnist", data_dir, None)
        self.splits = common.with_validation(*splits, VALIDATION_SHARE)
        self.folder = folder

    def model(self, *recipes: Recipe) -> keras.Model:
        """The recipe's network, or the ensemble of several."""
        if len(recipes) > 1:
            return kd.Ensemble([self.model(recipe) for recipe in recipes])
        with contextlib.redirect_stdout(sys.stderr):
            path = self.folder / recipes[0].file_name
            return common.trained_once(path, lambda: self._train(recipes[0]))

    def scores(self, split: str, *recipes: Recipe) -> tuple[np.ndarray, np.ndarray]:
        """The outputs and the labels."""
        x, y = self.splits[split]
        return self.model(*recipes)(x).numpy(), y

    def errors(self, split: str, *recipes: Recipe) -> int:
        outputs, y = self.scores(split, *recipes)
        return int(np.sum(outputs.argmax(axis=1) != y))

    def over_seeds(self, recipe: Recipe) -> tuple[str, str]:
        """The test errors of three seeds, and their mean."""
        errors = [self.errors("test", recipe.but(seed=seed)) for seed in range(3)]
        return ", ".join(map(str, errors)), f"{np.mean(errors):.1f}"

    def _train(self, recipe: Recipe) -> keras.Model:
        teacher = self.model(*recipe.teachers) if recipe.teachers else None
        print(recipe)
        keras.utils.set_random_seed(recipe.seed)
        network = mnist.network(recipe.width, recipe.dropout)
        model, label_loss = _trainer(recipe, teacher, network)
        steps = -(-len(self.splits["train"][0]) // mnist.BATCH)
        rate = keras.optimizers.schedules.CosineDecay(
            0.0,
            recipe.epochs * steps - steps // 2,
            warmup_target=recipe.rate,
            warmup_steps=steps // 2,
        )
        model.compile(
            keras.optimizers.Adam(rate, weight_decay=recipe.decay or None),
            label_loss,
            jit_compile=not recipe.dropout,  # On a CPU, XLA speeds up all but random numbers.
        )
        batches = self._batches(recipe)
        model.fit(batches, epochs=recipe.epochs, steps_per_epoch=steps, shuffle=False, verbose=2)
        return network

    def _batches(self, recipe: Recipe) -> tf.data.Dataset:
        x, y = self.splits["train"]
        kept = {
            "all": y >= 0,
            "no-3s": y != 3,
            "7s-and-8s": np.isin(y, (7, 8)),
            "3-percent": np.arange(len(y)) < 0.03 * len(y),
        }[recipe.data]
        examples = tf.data.Dataset.from_tensor_slices((x[kept], y[kept])).shuffle(len(y)).repeat()
        batches = common.batched(examples, mnist.BATCH)
        batches = batches.map(mnist.jitter) if recipe.jitter else batches
        batches = batches.map(_warp) if recipe.warp else batches
        return batches.map(_mix_up) if recipe.mixup else batches


def _trainer(recipe: Recipe, teacher: keras.Model | None, network: keras.Model) -> tuple:
    """The model to fit, and its label loss."""
    label_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if teacher is None:
        return network, label_loss
    if recipe.trainer == "ours":
        return kd.Distiller(teacher, network), label_loss
    if recipe.trainer == "peer":
        peer = keras.distillation
        return peer.Distiller(teacher, network, peer.LogitsDistillation()), label_loss
    finite = np.isfinite(recipe.temperature)
    loss = kd.losses.SoftTarget(recipe.temperature) if finite else kd.losses.LogitMatching()
    return kd.Distiller(teacher, network, loss), None


def _warp(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    rows, centre = tf.shape(images)[0], tf.fill((2, 1), 13.5)
    linear = tf.eye(2) + tf.random.uniform((rows, 2, 2), -0.15, 0.15)
    shift = centre - linear @ centre + tf.random.uniform((rows, 2, 1), -2, 2)
    transforms = tf.pad(tf.reshape(tf.concat([linear, shift], 2), (rows, 6)), [[0, 0], [0, 2]])
    return keras.ops.image.affine_transform(tf.cast(images, tf.float32), transforms), labels


def _mix_up(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Blends each image with another. The labels are not used: the teacher judges the blend."""
    images = tf.cast(images, tf.float32)
    shares = tf.random.uniform((tf.shape(images)[0], 1, 1, 1)) ** 2 / 2
    return images + shares * (tf.roll(images, 1, axis=0) - images), labels
