"""What the examples share: arguments, data, and the closing comparison and export."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import scipy.stats
import sklearn.datasets
import tensorflow as tf
from sklearn.model_selection import train_test_split

import keras_kd as kd

Split = tuple[np.ndarray, np.ndarray]
FORMS = 9 * 9 * 2  # The crops and flips of one CIFAR image.


def parser(description: str | None, name: str, tfds: bool = False) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--seed", type=int, default=0)
    result.add_argument(
        "--out", type=Path, default=Path("runs", name), help="for models (default: %(default)s)"
    )
    if tfds:
        result.add_argument("--data-dir", help="the TFDS folder (default: $TFDS_DATA_DIR)")
        result.add_argument("--examples", type=positive, help="use this many of each split")
    return result


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")
    return int(text)


def load_images(
    name: str, data_dir: str | None, limit: int | None, label: str = "label"
) -> tuple[Split, Split]:
    """A TFDS data set's training and test split, as uint8 images and labels."""
    splits, _ = _load(name, data_dir)
    batches = (split.take(limit or -1).batch(4096).as_numpy_iterator() for split in splits)
    train, test = (zip(*((x["image"], x[label]) for x in split), strict=True) for split in batches)
    return tuple(map(np.concatenate, train)), tuple(map(np.concatenate, test))


def load_columns(
    name: str, split: str, data_dir: str | None, limit: int | None = None
) -> dict[str, np.ndarray]:
    """One split of a TFDS data set, with an array for each of its features."""
    (data,), _ = _load(name, data_dir, [split])
    return next(data.take(limit or -1).batch(len(data)).as_numpy_iterator())


def class_names(name: str, data_dir: str | None) -> list[str]:
    return _load(name, data_dir)[1].features["label"].names


def _load(
    name: str, data_dir: str | None, splits: Sequence[str] = ("train", "test")
) -> tuple[list[tf.data.Dataset], Any]:
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds

    folder = Path(data_dir or os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    try:
        return tfds.load(
            name,
            split=list(splits),
            data_dir=str(folder),
            with_info=True,
            download=not any(folder.glob(f"{name}/*/dataset_info.json")),
        )
    except Exception as error:  # TFDS passes on whatever the network or the disk raised.
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        sys.exit(
            f"Cannot load {name}: {reason}\nPass --data-dir with a TFDS folder that holds it, "
            "or run examples/quickstart.py, which needs no download."
        )


def load_digits(shape: tuple[int, ...], seed: int) -> tuple[Split, Split]:
    """scikit-learn's bundled digits in 0..1: 1,200 for training and 597 for the test."""
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    images = images.reshape(-1, *shape).astype("float32") / 16
    x, x_test, y, y_test = train_test_split(images, labels, train_size=1200, random_state=seed)
    return (x, y), (x_test, y_test)


def passages(split: str, data_dir: str | None, limit: int | None) -> list[str]:
    """Shakespeare, in runs of whole lines that fill about 64 of GPT-2's tokens."""
    text = load_columns("tiny_shakespeare", split, data_dir)["text"][0].decode()
    return re.findall(r"(?s).{170}.*?\n", text)[:limit]


def sts_correlation(model: keras.Model, pairs: Mapping[str, np.ndarray]) -> float:
    """Spearman's, of STS-B's scores with the cosines of the model's unit vectors."""
    first, second = (model.predict(pairs[f"sentence{i}"].tolist(), verbose=0) for i in (1, 2))
    return scipy.stats.spearmanr(np.sum(first * second, axis=1), pairs["label"]).statistic


def adam(peak: float, steps: int) -> keras.Optimizer:
    """With a warm-up and a cosine decay, as suits a pretrained transformer."""
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, warmup_target=peak, warmup_steps=steps // 10
    )
    return keras.optimizers.Adam(rate, global_clipnorm=1.0)


def with_validation(train: Split, test: Split, share: float) -> dict[str, Split]:
    """The three splits by name, with the last `share` of the training data held out."""
    (x, y), cut = train, round((1 - share) * len(train[0]))
    return {"train": (x[:cut], y[:cut]), "validation": (x[cut:], y[cut:]), "test": test}


def few_labels(data: Split, count: int) -> Split:
    """The first `count` examples, repeated so that an epoch has as many steps as on all."""
    chosen = np.arange(len(data[0])) % count
    return data[0][chosen], data[1][chosen]


def batched(examples: tf.data.Dataset, size: int) -> tf.data.Dataset:
    options = tf.data.Options()
    options.autotune.enabled = False  # The autotuner can stall for seconds at an epoch's end.
    return examples.batch(size).prefetch(2).with_options(options)


def shifted(images: tf.Tensor, starts: tf.Tensor, margin: int, fill: int = 0) -> tf.Tensor:
    """Pads a batch by `margin`, and crops each image at its own `starts`: a row and a column."""
    padded = tf.pad(images, [[0, 0], [margin] * 2, [margin] * 2, [0, 0]], constant_values=fill)
    for axis in 1, 2:
        kept = starts[:, axis - 1, None] + tf.range(images.shape[axis])
        padded = tf.gather(padded, kept, axis=axis, batch_dims=1)
    return padded


def crop_and_flip(images: tf.Tensor, forms: tf.Tensor | None = None) -> tf.Tensor:
    """CIFAR's usual augmentation: pad by 4, crop, and maybe flip. By default the form is random."""
    if forms is None:
        forms = tf.random.uniform(tf.shape(images)[:1], maxval=FORMS, dtype=tf.int32)
    images = shifted(images, tf.stack([forms % 9, forms // 9 % 9], axis=1), margin=4, fill=128)
    flipped = tf.gather(images, tf.range(images.shape[2])[::-1], axis=2)
    return tf.where(forms[:, None, None, None] < FORMS // 2, images, flipped)


def cropped_and_flipped(
    data: Split, batch_size: int, seed: int, views: int | None = None
) -> tf.data.Dataset:
    """Shuffled batches. With `views`, each image has that many forms, the same in every run."""
    forms = np.random.default_rng(0).integers(FORMS, size=(len(data[0]), views or 1), dtype="int32")

    def augment(images: tf.Tensor, labels: tf.Tensor, forms: tf.Tensor) -> tuple:
        view = tf.random.uniform(tf.shape(labels), maxval=views or 1, dtype=tf.int32)
        chosen = tf.gather(forms, view, batch_dims=1) if views else None
        return crop_and_flip(images, chosen), labels

    examples = tf.data.Dataset.from_tensor_slices((*data, forms)).shuffle(len(forms), seed)
    return batched(examples, batch_size).map(augment)


def trained_once(path: Path, train: Callable[[], keras.Model]) -> keras.Model:
    """The model that an earlier run saved at `path`, or else a newly trained one."""
    if path.exists():
        print(f"Reloading {path}")
        return keras.saving.load_model(path, compile=False)
    print(f"Training {path.stem}")
    model = train()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}.keras")
    model.save(partial)
    partial.replace(path)
    return model


def report(models: Mapping[str, keras.Model], test: Split, out: Path, **options: Any) -> None:
    """Prints the models' comparison on the test data, and saves its plot."""
    comparison = kd.compare(models, *test, **options)
    print(f"\n{comparison}")
    out.mkdir(parents=True, exist_ok=True)
    comparison.plot().savefig(out / "comparison.png")


def export_and_check(student: keras.Model, out: Path, x: np.ndarray) -> None:
    """Exports the student, and serves it as a program without Keras would."""
    path = out / "student"
    student.export(path, verbose=False)
    served = tf.saved_model.load(str(path))
    np.testing.assert_allclose(served.serve(x), student(x), rtol=1e-3, atol=1e-3)
    print(f"\nThe student is in {path}, and gives the same predictions when served from there.")
