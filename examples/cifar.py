"""Distil one ResNet into another on CIFAR-10 or CIFAR-100 (Krizhevsky, 2009).

It trains a teacher, a student alone and a distilled student. Run the same command again to go on
after an interruption; models that are finished are reloaded. It uses every visible GPU, and joins
a cluster if TF_CONFIG is set.

Methods, which can be combined:
  soft  soft targets (Hinton et al., 2015)
  fsp   flow matrices alone for the first quarter of the epochs, then the rest (Yim et al., 2017)
  mmd   neuron selectivity transfer at the last stage (Huang and Wang, 2017)
"""

import argparse
import os

import common
import keras
import tensorflow as tf
from resnet import FLOWS, resnet

import keras_kd as kd


def parse_arguments() -> argparse.Namespace:
    parser = common.parser(__doc__, "cifar", tfds=True)
    add = parser.add_argument
    add("--dataset", choices=["cifar10", "cifar100"], default="cifar100")
    add("--method", choices=["soft", "fsp", "mmd"], nargs="+", default=["soft"])
    for role, depth in ("teacher", 20), ("student", 8):
        add(
            f"--{role}-depth", type=int, choices=range(8, 111, 6), default=depth, metavar="8,14,..."
        )
        add(f"--{role}-width", type=common.positive, default=1)
    add("--teacher-epochs", type=common.positive, default=30)
    add("--epochs", type=common.positive, default=30, help="for each student")
    add("--batch-size", type=common.positive, default=64, help="over all devices")
    add(
        "--views",
        type=common.positive,
        metavar="K",
        help="replay K seeded augmentations of each image, and keep the teacher's answers on disk",
    )
    return parser.parse_args()


def choose_strategy() -> tf.distribute.Strategy:
    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.list_logical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def main() -> None:
    args = parse_arguments()
    strategy = choose_strategy()
    keras.utils.set_random_seed(args.seed)
    data, (x_test, y_test) = common.load_images(args.dataset, args.data_dir, args.examples)
    classes = int(args.dataset.removeprefix("cifar"))
    batches = common.cropped_and_flipped(data, args.batch_size, args.seed, args.views)

    # Each folder's name holds every setting that its model depends on.
    recipe = f"{args.dataset}-{len(data[0])}-batch{args.batch_size}-seed{args.seed}"
    of_teacher = f"{args.teacher_depth}x{args.teacher_width}-epochs{args.teacher_epochs}"
    of_student = f"{args.student_depth}x{args.student_width}-epochs{args.epochs}-views{args.views}"
    distilled = f"{'+'.join(sorted(args.method))}-{of_student}-from-{of_teacher}"

    def train(
        name: str, distiller: kd.Distiller, data: tf.data.Dataset, epochs: int, labels: bool = True
    ) -> kd.Distiller:
        print(f"\n{name}")
        rate = keras.optimizers.schedules.CosineDecay(0.05, epochs * len(data))
        distiller.compile(
            keras.optimizers.SGD(rate, momentum=0.9, weight_decay=5e-3, global_clipnorm=5.0),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True) if labels else None,
            metrics=["accuracy"] if labels else None,
        )
        backup = keras.callbacks.BackupAndRestore(args.out / recipe / name, delete_checkpoint=False)
        distiller.fit(data, epochs=epochs, shuffle=False, callbacks=[backup])
        return distiller

    def new_student() -> keras.Model:
        keras.utils.set_random_seed(args.seed)
        return resnet(args.student_depth, args.student_width, classes)

    with strategy.scope():
        # With no teacher a Distiller trains on the labels alone, which, unlike a plain Keras
        # model, it can do on several workers.
        teacher = resnet(args.teacher_depth, args.teacher_width, classes)
        all_views = common.cropped_and_flipped(data, args.batch_size, args.seed)
        train(
            f"teacher-{of_teacher}", kd.Distiller(None, teacher, []), all_views, args.teacher_epochs
        )
        alone = train(
            f"alone-{of_student}", kd.Distiller(None, new_student(), []), batches, args.epochs
        )

        student, epochs = new_student(), args.epochs
        cache = args.out / "teacher_cache" if args.views else "auto"
        if "fsp" in args.method:
            flows = [kd.losses.FSP(pair, pair, weight=10.0) for pair in FLOWS]
            first_stage = max(epochs // 4, 1)
            epochs = max(epochs - first_stage, 1)
            distiller = kd.Distiller(teacher, student, flows, teacher_cache=cache)
            train(f"first-stage-{distilled}", distiller, batches, first_stage, labels=False)
        losses = {
            "soft": kd.losses.SoftTarget(temperature=4.0),
            "mmd": kd.losses.MMD("stage3_sum", "stage3_sum", weight=25.0),
        }
        chosen = [loss for method, loss in losses.items() if method in args.method]
        distiller = kd.Distiller(
            teacher if chosen else None,
            student,
            chosen,
            student_loss_weight=0.1 if "soft" in args.method else 0.5,
            teacher_cache=cache,
        )
        train(distilled, distiller, batches, epochs)
        print(distiller.teacher_cache)

    models = {"teacher": teacher, "student alone": alone.student, "distilled student": student}
    common.report(models, (x_test, y_test), args.out)
    distiller.export(args.out / "student", verbose=False)  # On several workers, by the chief alone.


if __name__ == "__main__":
    main()
