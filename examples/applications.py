"""Distil a `keras.applications` teacher into a small network that sees smaller images.

The teacher is a MobileNet inside a classifier, and takes colour images of 64 x 64 in -1..1. The
student takes the 8 x 8 grey digits as they are. Besides soft targets, a hint ties a layer of the
student to one deep inside the teacher's nested backbone.

The data is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak). The teacher has
1,200 labels; the student alone has 100, and the distilled one the teacher's answers instead.
"""

import common
import keras
import tensorflow as tf
from keras import layers

import keras_kd as kd

LABELLED, BATCH = 100, 50


def for_teacher(digits: tf.Tensor) -> tf.Tensor:
    return tf.image.grayscale_to_rgb(tf.image.resize(2 * digits - 1, (64, 64)))


def train_teacher(data: common.Split, weights: str | None, epochs: int) -> keras.Model:
    backbone = keras.applications.MobileNet(
        (64, 64, 3), alpha=0.25, include_top=False, weights=weights, pooling="avg", name="backbone"
    )
    for layer in backbone.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.8  # The default needs thousands of steps to find its statistics.
    teacher = keras.Sequential([keras.Input((64, 64, 3)), backbone, layers.Dense(10, "softmax")])
    rate = keras.optimizers.schedules.CosineDecay(5e-3, epochs * len(data[0]) // BATCH)
    teacher.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    teacher.fit(for_teacher(data[0]), data[1], batch_size=BATCH, epochs=epochs)
    return teacher


def new_student() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((8, 8, 1), name="digits"),
            layers.Conv2D(8, 3, padding="same", activation="relu"),
            layers.Conv2D(16, 3, 2, padding="same", activation="relu", name="features"),
            layers.Flatten(),
            layers.Dense(10, "softmax"),
        ]
    )


def main() -> None:
    parser = common.parser(__doc__, "applications")
    parser.add_argument("--weights", help="the backbone's: a file, or `imagenet` (a download)")
    parser.add_argument("--teacher-epochs", type=common.positive, default=12)
    parser.add_argument("--epochs", type=common.positive, default=30, help="for each student")
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    (x, y), (x_test, y_test) = common.load_digits((8, 8, 1), args.seed)

    print("The teacher")
    teacher = train_teacher((x, y), args.weights, args.teacher_epochs)

    print(f"The student alone, on {LABELLED} labels")
    alone = new_student()
    alone.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    alone.fit(*common.few_labels((x, y), LABELLED), batch_size=BATCH, epochs=args.epochs)

    print("The distilled student")
    distiller = kd.Distiller(
        teacher,
        new_student(),
        [kd.losses.SoftTarget(), kd.losses.Hint("backbone/conv_pw_11_relu", "features")],
        teacher_preprocessing=for_teacher,
    )
    distiller.compile(keras.optimizers.Adam(0.01))
    history = distiller.fit(x, batch_size=BATCH, epochs=args.epochs)
    distiller.summary()

    on_digits = keras.Sequential([keras.Input((8, 8, 1)), layers.Lambda(for_teacher), teacher])
    models = {"teacher": on_digits, "student alone": alone, "distilled student": distiller.student}
    common.report(models, (x_test, y_test), args.out)
    kd.plot_history(history).savefig(args.out / "history.png")
    common.export_and_check(distiller.student, args.out, x_test)


if __name__ == "__main__":
    main()
