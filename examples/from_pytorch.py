"""From a Hugging Face model under PyTorch to a Keras student that is served from raw text.

The teacher is DistilBERT, tuned on SST-2 (Socher et al., 2013). It needs `torch`, `transformers`.
"""

import common
import keras
import numpy as np
import tensorflow as tf
import torch
import transformers
from keras import layers

import keras_kd as kd

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> None:
    args = common.parser(__doc__, "from_pytorch", tfds=True).parse_args()
    keras.utils.set_random_seed(args.seed)
    train = common.load_columns("glue/sst2", "train", args.data_dir, args.examples)
    test = common.load_columns("glue/sst2", "validation", args.data_dir, args.examples)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).eval()

    @torch.no_grad()
    def teacher(texts: np.ndarray) -> torch.Tensor:
        return model(**tokenizer(list(texts), padding=True, return_tensors="pt")).logits

    words = layers.TextVectorization(20_000, ngrams=2)
    words.adapt(train["sentence"])
    stack = [layers.Embedding(20_000, 32, mask_zero=True), layers.GlobalAveragePooling1D()]
    student = keras.Sequential([keras.Input((), dtype="string"), words, *stack, layers.Dense(2)])

    # Texts of one length share a batch, so that the teacher spends little on padding.
    rows = np.argsort(list(map(len, train["sentence"])))
    data = tf.data.Dataset.from_tensor_slices((train["sentence"][rows], train["label"][rows]))
    function = kd.teachers.Function(teacher, version=NAME)
    distiller = kd.Distiller(function, student, teacher_cache=args.out / "teacher_cache")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    distiller.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    distiller.fit(data.batch(64).shuffle(len(rows)), epochs=4, verbose=2)

    distiller.export(args.out / "student")
    models = {"teacher": teacher, "served student": args.out / "student"}
    print(kd.compare(models, test["sentence"], test["label"], batch_size=32))


if __name__ == "__main__":
    main()
