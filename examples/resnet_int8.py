"""From the pretrained ResNet-18 to an int8 LiteRT file at a quarter of its multiply-adds.

The teacher gets a new head for CIFAR-100 (Krizhevsky, 2009). It needs the extras `hub`, `litert`.
"""

import common
import keras
import keras_hub
from sklearn.linear_model import LogisticRegression

import keras_kd as kd

SIZE, BATCH = 64, 64


def main() -> None:
    parser = common.parser(__doc__, "resnet_int8", tfds=True)
    parser.add_argument("--epochs", type=common.positive, default=2)
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    (x, y), (x_test, y_test) = common.load_images("cifar100", args.data_dir, args.examples)

    teacher = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=100
    )
    # LiteRT has no bicubic resizing, which is this model's own.
    own = teacher.preprocessor.image_converter
    teacher.preprocessor.image_converter = type(own)((SIZE, SIZE), own.scale, own.offset)
    parts = [teacher.preprocessor.image_converter, teacher.backbone, teacher.pooler]
    head = LogisticRegression(C=0.05).fit(keras.Sequential(parts).predict(x, BATCH, verbose=2), y)
    teacher.output_dense.set_weights([head.coef_.T, head.intercept_])

    student = kd.shrink(teacher, x, cost=0.25)
    distiller = kd.Distiller(teacher, student)
    rate = keras.optimizers.schedules.CosineDecay(1e-3, args.epochs * len(x) // BATCH)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    distiller.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    distiller.fit(x, y, BATCH, args.epochs, verbose=2)

    path = args.out / "student.tflite"
    distiller.export(path, format="litert", quantize="int8", data=x)
    print(kd.compare({"teacher": teacher, "student": student, "int8 file": path}, x_test, y_test))


if __name__ == "__main__":
    main()
