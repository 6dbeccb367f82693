"""Distil a small classifier of handwritten digits, with no download.

A teacher has learnt from 1,200 labelled digits. We have the same images, but labels for only 50.
A student alone can use those 50. A distilled student also learns from the teacher's answers on
all the images, and needs no labels for that. Both students train for the same number of steps.

The data is scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak).
"""

import common
import keras
from keras import layers

import keras_kd as kd

LABELLED, BATCH, EPOCHS = 50, 50, 30


def classifier(*widths: int) -> keras.Model:
    hidden = [layers.Dense(width, activation="relu") for width in widths]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, activation="softmax")])


def main() -> None:
    args = common.parser(__doc__, "quickstart").parse_args()
    keras.utils.set_random_seed(args.seed)
    (x, y), (x_test, y_test) = common.load_digits((64,), args.seed)

    print("The teacher, on 1,200 labels")
    teacher = classifier(256, 256)
    teacher.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    teacher.fit(x, y, batch_size=BATCH, epochs=EPOCHS)

    print(f"The student alone, on {LABELLED} labels")
    alone = classifier(32)
    alone.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    alone.fit(*common.few_labels((x, y), LABELLED), batch_size=BATCH, epochs=EPOCHS)

    print("The distilled student, on the teacher's answers")
    distiller = kd.Distiller(teacher, classifier(32), kd.losses.SoftTarget(temperature=4.0))
    distiller.compile(keras.optimizers.Adam(0.01))
    distiller.fit(x, batch_size=BATCH, epochs=EPOCHS)

    models = {"teacher": teacher, "student alone": alone, "distilled student": distiller.student}
    common.report(models, (x_test, y_test), args.out)
    common.export_and_check(distiller.student, args.out, x_test)


if __name__ == "__main__":
    main()
