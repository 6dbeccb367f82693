"""Cut MiniLM-L6 to a third of its cost, and distil its sentence embeddings with no labels.

The sentences are STS-B's (Cer et al., 2017). It needs the `hub` extra.
"""

import common
import keras
import numpy as np
import pretrained

import keras_kd as kd

BATCH = 32


def main() -> None:
    parser = common.parser(__doc__, "sentence_embeddings", tfds=True)
    parser.add_argument("--epochs", type=common.positive, default=1)
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    train = common.load_columns("glue/stsb", "train", args.data_dir, args.examples)
    test = common.load_columns("glue/stsb", "validation", args.data_dir)
    texts = np.unique(np.concatenate([train["sentence1"], train["sentence2"]]))

    teacher = pretrained.minilm()
    student = kd.shrink(teacher, texts, cost=1 / 3)
    student.backbone.token_embedding.trainable = False  # These texts hold few of its words.

    distiller = kd.Distiller(teacher, student, kd.losses.Hint(distance="cosine"))
    distiller.compile(common.adam(3e-4, args.epochs * len(texts) // BATCH))
    distiller.fit(texts, batch_size=BATCH, epochs=args.epochs, verbose=2)

    before, after = (common.sts_correlation(model, test) for model in (teacher, student))
    print(f"STS-B correlation: {after:.4f}, which is {after / before:.1%} of the teacher's")
    distiller.export(args.out / "student")
    models = {"teacher": teacher, "served student": args.out / "student"}
    print(kd.compare(models, test["sentence1"][:512], batch_size=BATCH))


if __name__ == "__main__":
    main()
