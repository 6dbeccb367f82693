"""Soft targets on MNIST, with the networks of Hinton, Vinyals and Dean (2015).

The teacher, 784-1200-1200-10, is regularised with dropout, weight decay and constraints, and
shifts of up to two pixels. The student, 784-800-800-10, has none of these. It trains once on the
labels alone, and once on the teacher's soft targets, from the same weights and for the same steps.

MNIST is by LeCun, Cortes and Burges.
"""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_kd as kd

BATCH = 256


def network(width: int, dropout: tuple[float, float] | None = None) -> keras.Model:
    """`dropout` has the rates for the pixels and the hidden units, and adds a weight constraint."""
    model = keras.Sequential(
        [keras.Input((28, 28, 1)), layers.Rescaling(1 / 255), layers.Flatten()]
    )
    limit = keras.constraints.MaxNorm(3.5) if dropout else None
    hidden = [layers.Dense(width, activation="relu", kernel_constraint=limit) for _ in range(2)]
    for index, dense in enumerate([*hidden, layers.Dense(10)]):
        if dropout and (rate := dropout[min(index, 1)]):
            model.add(layers.Dropout(rate))
        model.add(dense)
    return model


def jitter(images: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Shifts each image of a batch by up to two pixels each way."""
    starts = tf.random.uniform((tf.shape(images)[0], 2), maxval=5, dtype=tf.int32)
    return common.shifted(images, starts, margin=2), labels


def train(
    model: keras.Model, data: common.Split, epochs: int, regularised: bool = False
) -> keras.Model:
    examples = tf.data.Dataset.from_tensor_slices(data).shuffle(len(data[0]))
    batches = common.batched(examples, BATCH)
    batches = batches.map(jitter) if regularised else batches
    rate = keras.optimizers.schedules.CosineDecay(
        2e-3 if regularised else 5e-3, epochs * len(batches)
    )
    model.compile(
        keras.optimizers.Adam(rate, weight_decay=0.02 if regularised else None),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(batches, epochs=epochs, shuffle=False)
    return model


def main() -> None:
    parser = common.parser(__doc__, "mnist", tfds=True)
    parser.add_argument("--epochs", type=common.positive, default=20, help="for each student")
    parser.add_argument("--teacher-epochs", type=common.positive, default=30)
    parser.add_argument("--temperature", type=float, default=8.0)
    args = parser.parse_args()
    soft_targets = kd.losses.SoftTarget(args.temperature)
    data, (x_test, y_test) = common.load_images("mnist", args.data_dir, args.examples)

    keras.utils.set_random_seed(args.seed)
    teacher = common.trained_once(
        args.out
        / f"teacher-{args.teacher_epochs}-epochs-{len(data[0])}-images-seed-{args.seed}.keras",
        lambda: train(network(1200, (0.1, 0.3)), data, args.teacher_epochs, regularised=True),
    )

    print("Training the student alone")
    keras.utils.set_random_seed(args.seed)
    alone = train(network(800), data, args.epochs)

    print("Distilling the student")
    keras.utils.set_random_seed(args.seed)
    distiller = kd.Distiller(teacher, network(800), soft_targets, student_loss_weight=0.0)
    train(distiller, data, args.epochs)

    models = {"teacher": teacher, "student alone": alone, "distilled student": distiller.student}
    common.report(models, (x_test, y_test), args.out)
    common.export_and_check(distiller.student, args.out, x_test[:64].astype(np.float32))


if __name__ == "__main__":
    main()
