"""Find the groups of classes that a model confuses."""

import numbers
import warnings

import keras
import numpy as np
import tensorflow as tf

from keras_kd.common import schedules
from keras_kd.common.batches import batches
from keras_kd.common.types import Tensor, Tree
from keras_kd.specialists.specialist import class_logits
from keras_kd.teachers.scores import Scores

MAX_CLASSES = 16_384  # The covariance matrix then takes 2 GiB.


def cluster_classes(
    generalist: keras.Model,
    x: Tree,
    clusters: int,
    *,
    temperature: float = 4.0,
    batch_size: int = 256,
    steps: int | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> list[list[int]]:
    """Groups the classes whose predictions rise and fall together. It needs no labels.

    This is k-means on the columns of the predictions' covariance matrix, with each class scaled
    to variance 1, so that a frequent class does not become a cluster of its own.

    Args:
        generalist: A classifier of up to 16,384 classes.
        x: Arrays, or any Keras data source. It is read once, in constant memory.
        clusters: How many groups to make. None of them is empty.
        temperature: Softens the predictions, or a confident model would show no confusion.
        batch_size: For arrays.
        steps: The number of batches to read, if not all.
        seed: Of k-means.
        verbose: Whether to show a progress bar.

    Returns:
        Each cluster's classes. Every class is in exactly one.

    Example:

    ```python
    for classes in kd.specialists.cluster_classes(teacher, x, clusters=2):
        print(classes)  # Such as [0, 3, 4]
    ```
    """
    # Importing scikit-learn takes a second, which most programs need not pay.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    schedules.check_temperature(temperature)
    scores = Scores(generalist, "generalist")

    @tf.function(autograph=False, reduce_retracing=True)
    def predict(inputs: Tree) -> Tensor:
        logits = class_logits(scores, inputs, training=False)
        _check_sizes(clusters, logits.shape[-1])
        return tf.nn.softmax(tf.cast(logits, tf.float64) / temperature)

    rows, sums, products = 0, 0.0, 0.0
    for inputs, _, _ in batches(x, None, batch_size, steps, verbose):
        p = predict(inputs).numpy()
        rows += len(p)
        sums += p.sum(axis=0)
        products += p.T @ p
    covariance = products / rows - np.outer(sums, sums) / rows**2
    deviations = np.sqrt(np.maximum(covariance.diagonal(), 1e-24))
    covariance /= np.outer(deviations, deviations)

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        owners = KMeans(clusters, n_init=10, random_state=seed).fit_predict(covariance)
    groups = [np.flatnonzero(owners == cluster).tolist() for cluster in range(clusters)]
    for group in groups:
        if not group:  # Some classes have the same column.
            group.append(max(groups, key=len).pop())
    return sorted(groups)


def _check_sizes(clusters: int, classes: int) -> None:
    if classes > MAX_CLASSES:
        raise ValueError(f"`generalist` may have {MAX_CLASSES:,} classes. Received: {classes:,}")
    if not (isinstance(clusters, numbers.Integral) and 1 <= clusters <= classes):
        raise ValueError(
            f"`clusters` must be a whole number from 1 to the generalist's {classes} classes. "
            f"Received: clusters={clusters!r}"
        )
