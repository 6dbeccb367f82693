"""Cut DistilGPT-2 to half its cost, and distil it on Shakespeare and then on its own samples.

The text is Karpathy's tiny Shakespeare. It needs the `hub` extra.
"""

import common
import keras
import pretrained

import keras_kd as kd

TOKENS, BATCH = 64, 4


def main() -> None:
    args = common.parser(__doc__, "shakespeare", tfds=True).parse_args()
    keras.utils.set_random_seed(args.seed)
    texts = common.passages("train", args.data_dir, args.examples)
    test = common.passages("test", args.data_dir, 32)

    teacher = pretrained.distilgpt2()
    teacher.preprocessor.sequence_length = TOKENS
    student = kd.shrink(teacher, texts, cost=0.5)

    # The preprocessor makes the labels, as it does in the model's own `fit`.
    distiller = kd.Distiller(teacher, student, student_loss_weight=0.5)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    distiller.compile(common.adam(2e-4, len(texts) // BATCH), loss, weighted_metrics=["accuracy"])
    distiller.fit(texts, batch_size=BATCH, verbose=2)

    prompts = [text[:60] for text in texts[::16]]
    on_policy = kd.Distiller(teacher, student, kd.losses.SoftTarget(1.0, divergence="js"))
    on_policy.compile(keras.optimizers.Adam(1e-5))
    on_policy.fit(kd.data.generated(student, prompts, batch_size=BATCH), verbose=2)

    print(student.generate("ROMEO:\nBut soft, what light", max_length=48))
    print(kd.compare({"teacher": teacher, "student": student}, test, batch_size=BATCH))
    distiller.export(args.out / "student")


if __name__ == "__main__":
    main()
