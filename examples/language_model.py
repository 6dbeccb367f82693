"""Distil a character-level language model, with no download.

Each model reads 64 characters and predicts the next one at every position, so the teacher gives
64 soft targets for each example. The text is the Python language reference that comes with Python
(Python Software Foundation). The teacher learns from all of the training text. Both students see
only a small part of it, for the same number of steps: one learns from the true next characters,
and the other from the teacher's distribution over them.
"""

from pydoc_data.topics import topics

import common
import keras
import numpy as np
from keras import layers
from sklearn.model_selection import train_test_split

import keras_kd as kd

LENGTH, CHARACTERS, BATCH, STUDENT_EXAMPLES = 64, 128, 32, 160


def load_windows() -> np.ndarray:
    # The topics quote each other, and a repeated paragraph would leak into the test set.
    paragraphs = (" ".join(x.split()) for topic in topics.values() for x in topic.split("\n\n"))
    text = " ".join(dict.fromkeys(paragraphs)).encode("ascii", "replace")
    codes = np.frombuffer(text, np.uint8).astype("int32")
    return codes[: len(codes) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)


def language_model(width: int) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((LENGTH,), dtype="int32", name="characters"),
            layers.Embedding(CHARACTERS, 32),
            layers.GRU(width, return_sequences=True),
            layers.Dense(CHARACTERS),
        ]
    )


def train(model: keras.Model, windows: np.ndarray, epochs: int) -> keras.Model:
    rate = keras.optimizers.schedules.CosineDecay(0.01, epochs * len(windows) // BATCH)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, metrics=["accuracy"])
    model.fit(windows[:, :-1], windows[:, 1:], batch_size=BATCH, epochs=epochs)
    return model


def main() -> None:
    parser = common.parser(__doc__, "language_model")
    parser.add_argument("--teacher-epochs", type=common.positive, default=5)
    parser.add_argument("--epochs", type=common.positive, default=120, help="for each student")
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    windows, test = train_test_split(load_windows(), test_size=0.1, random_state=args.seed)

    print("The teacher")
    teacher = train(language_model(192), windows, args.teacher_epochs)
    print("The student alone")
    alone = train(language_model(64), windows[:STUDENT_EXAMPLES], args.epochs)
    print("The distilled student")
    distiller = kd.Distiller(teacher, language_model(64), kd.losses.SoftTarget(temperature=1.0))
    train(distiller, windows[:STUDENT_EXAMPLES], args.epochs)

    models = {"teacher": teacher, "student alone": alone, "distilled student": distiller.student}
    names = [repr(chr(code)) for code in range(CHARACTERS)]
    common.report(models, (test[:, :-1], test[:, 1:]), args.out, class_names=names)
    common.export_and_check(distiller.student, args.out, test[:8, :-1])


if __name__ == "__main__":
    main()
