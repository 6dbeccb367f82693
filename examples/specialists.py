"""Specialists on CIFAR-100 (Krizhevsky, 2009), as in Hinton, Vinyals and Dean (2015).

It trains a generalist, clusters the classes that it confuses, trains a specialist for each
cluster, combines them, and distils the lot back into one network of the generalist's size. As a
control, the generalist also trains on for as many steps as all the specialists together.

Finished models are reloaded. To train the specialists in parallel, let the generalist finish, and
then start one process for each `--only N`.
"""

import argparse
import functools

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.metrics import adjusted_mutual_info_score

import keras_kd as kd

BATCH = 64


def parse_arguments() -> argparse.Namespace:
    parser = common.parser(__doc__, "specialists", tfds=True)
    add = parser.add_argument
    add("--clusters", type=common.positive, default=20)
    add("--epochs", type=common.positive, default=12, help="for the generalist and the student")
    add("--specialist-epochs", type=common.positive, default=6, help="over its own examples")
    add("--top-n", type=common.positive, default=1, help="classes that call on specialists")
    add("--only", type=int, nargs="+", metavar="N", help="train these specialists, and stop")
    return parser.parse_args()


def network(classes: int) -> keras.Model:
    stack = [keras.Input((32, 32, 3), name="images"), layers.Rescaling(1 / 64, offset=-2)]
    for channels, stride in (32, 2), (48, 2), (64, 1), (128, 2):
        convolution = layers.Conv2D(channels, 3, stride, padding="same", use_bias=False)
        stack += [convolution, layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(classes)])


def train(model: keras.Model, batches: tf.data.Dataset, steps: int, rate: float) -> keras.Model:
    model.compile(
        keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(rate, steps), 0.05),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(batches.repeat(), steps_per_epoch=steps, shuffle=False, verbose=2)
    return model.student if isinstance(model, kd.Distiller) else model


def copy_of(model: keras.Model) -> keras.Model:
    twin = keras.models.clone_model(model)
    twin.set_weights(model.get_weights())
    return twin


def specialist_batches(
    specialist: kd.specialists.Specialist, data: common.Split
) -> tf.data.Dataset:
    batches = common.batched(specialist.half_and_half(*data), BATCH)
    return batches.map(lambda images, labels: (common.crop_and_flip(images), labels))


def train_specialist(
    generalist: keras.Model, classes: list[int], data: common.Split, epochs: int
) -> keras.Model:
    specialist, start = (kd.specialists.make_specialist(generalist, classes, data[1]) for _ in "ab")
    # An untrained twin gives the generalist's soft targets, which hold overfitting back.
    distiller = kd.Distiller(start, specialist, kd.losses.SoftTarget(1.0), student_loss_weight=0.9)
    batches = specialist_batches(specialist, data)
    return train(distiller, batches, epochs * len(batches), rate=2e-3)


def main() -> None:
    args = parse_arguments()
    keras.utils.set_random_seed(args.seed)
    data, test = common.load_images("cifar100", args.data_dir, args.examples)
    names = common.class_names("cifar100", args.data_dir)
    batches = common.cropped_and_flipped(data, BATCH, args.seed)
    steps = args.epochs * len(batches)
    # Each folder's name holds every setting that its models depend on.
    base = args.out / f"{len(data[0])}-images-{args.epochs}-epochs-seed-{args.seed}"
    folder = base / f"{args.clusters}-specialists-{args.specialist_epochs}-epochs"

    generalist = common.trained_once(
        base / "generalist.keras", lambda: train(network(len(names)), batches, steps, rate=5e-3)
    )

    clusters = kd.specialists.cluster_classes(generalist, data[0], args.clusters, seed=args.seed)
    for index, cluster in enumerate(clusters):
        print(f"{index:2}: {', '.join(names[label] for label in cluster)}")
    (_, coarse), _ = common.load_images("cifar100", args.data_dir, args.examples, "coarse_label")
    superclass = dict(zip(data[1], coarse, strict=True))
    pairs = [(i, superclass[x]) for i, own in enumerate(clusters) for x in own if x in superclass]
    score = adjusted_mutual_info_score(*zip(*pairs, strict=True))
    print(f"Adjusted mutual information with the superclasses: {score:.2f} (chance: 0)")

    specialists = [
        common.trained_once(
            folder / f"specialist-{i}.keras",
            functools.partial(
                train_specialist, generalist, clusters[i], data, args.specialist_epochs
            ),
        )
        for i in args.only or range(len(clusters))
    ]
    if args.only:
        return
    combined = kd.specialists.Combined(generalist, specialists, args.top_n)

    extra = args.specialist_epochs * sum(len(specialist_batches(x, data)) for x in specialists)
    control = common.trained_once(
        folder / "control.keras", lambda: train(copy_of(generalist), batches, extra, rate=2e-3)
    )

    def distil() -> keras.Model:
        distiller = kd.Distiller(combined, copy_of(generalist), kd.losses.SoftTarget(2.0))
        # Two views of each image repeat, so the cache spares most runs of the 21 networks.
        views = common.cropped_and_flipped(data, BATCH, args.seed, views=2)
        return train(distiller, views, steps, rate=2e-3)

    student = common.trained_once(folder / f"student-top-{args.top_n}.keras", distil)
    models = {
        "with specialists": combined,
        "generalist": generalist,
        "generalist, trained on": control,
        "distilled student": student,
    }
    common.report(models, test, args.out, class_names=names)
    common.export_and_check(student, args.out, test[0][:64].astype(np.float32))


if __name__ == "__main__":
    main()
