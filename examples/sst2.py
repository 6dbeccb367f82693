"""Cut DistilBERT to a quarter of its cost, distil it on raw text, and serve it.

The data is SST-2 (Socher et al., 2013). It needs the `hub` extra.
"""

import common
import keras
import numpy as np
import pretrained

import keras_kd as kd

BATCH = 32


def main() -> None:
    args = common.parser(__doc__, "sst2", tfds=True).parse_args()
    keras.utils.set_random_seed(args.seed)
    train, test = (
        common.load_columns("glue/sst2", x, args.data_dir) for x in ("train", "validation")
    )
    # Most of the training set is short phrases, while the task is on sentences.
    rows = np.flatnonzero([text.count(b" ") >= 10 for text in train["sentence"]])[: args.examples]
    texts, labels = train["sentence"][rows], train["label"][rows]

    teacher = pretrained.distilbert()
    student = kd.shrink(teacher, texts, cost=0.25)
    student.backbone.embeddings.trainable = (
        False  # They are the teacher's, and most of the weights.
    )

    distiller = kd.Distiller(teacher, student)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    distiller.compile(common.adam(1e-4, len(texts) // BATCH), loss, metrics=["accuracy"])
    distiller.fit(texts, labels, BATCH, verbose=2)

    distiller.export(args.out / "student")
    models = {"teacher": teacher, "served student": args.out / "student"}
    print(kd.compare(models, test["sentence"], test["label"], batch_size=BATCH))


if __name__ == "__main__":
    main()
