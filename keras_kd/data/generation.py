"""Batches that a language model writes itself."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_kd.common.checks import check_count
from keras_kd.common.rows import count_rows, take_rows
from keras_kd.common.scopes import outside_any_strategy
from keras_kd.common.specs import holds_strings
from keras_kd.common.strings import with_text_as_tensors
from keras_kd.common.types import Tree
from keras_kd.data.sampling import Sampler
from keras_kd.probing.preprocessing import own_preprocessor


def generated(
    model: keras.Model,
    prompts: Tree,
    length: int | None = None,
    *,
    batch_size: int = 8,
    temperature: float = 1.0,
    end_token: int | None = None,
    seed: int | None = None,
) -> keras.utils.PyDataset:
    """Batches of `(tokens, next tokens, weights)` in which `model` has continued the prompts.

    With the student as the model, training is on-policy: it learns to mend its own mistakes
    (Agarwal et al. 2024). With the teacher, it is sequence-level (Kim and Rush 2016). Only the new
    tokens have a weight. In a Distiller's `fit`, each batch is sampled just before its step.

    Args:
        model: A KerasHub `CausalLM`, or any causal model from token numbers to their scores.
        prompts: Texts, for a model with a preprocessor; rows of token numbers of any lengths; or
            a dict of `token_ids` and `padding_mask`, with the padding last.
        length: Of a prompt and its continuation together. By default the preprocessor's
            `sequence_length`, or that of the model's input.
        batch_size: Prompts in a batch.
        temperature: Of the sampling, which draws from the whole vocabulary.
        end_token: The token that ends a sample. By default the tokenizer's, if there is one.
        seed: For the sampling. By default it follows from `keras.utils.set_random_seed`.

    Example:

    ```python
    samples = kd.data.generated(small_decoder, [[1, 2], [3], [4, 1, 2]], length=8)
    distiller = kd.Distiller(decoder, small_decoder, kd.losses.SoftTarget(1.0, divergence="js"))
    distiller.compile("adam")
    distiller.fit(samples, epochs=2)
    ```
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a `keras.Model`. Received: model={model!r}")
    if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
        raise ValueError(f"`temperature` must be above 0. Received: temperature={temperature!r}")
    preprocessor = own_preprocessor(model)
    if length is None:
        declared = getattr(model, "inputs", None)
        length = getattr(
            preprocessor, "sequence_length", declared[0].shape[1] if declared else None
        )
    if end_token is None and preprocessor is not None:
        end_token = preprocessor.tokenizer.end_token_id
    tokens = _tokenized(prompts, check_count("length", length), preprocessor)
    sampler = Sampler(model, temperature, end_token, seed)
    return Generated(sampler, tokens, check_count("batch_size", batch_size))


class Generated(keras.utils.PyDataset):
    def __init__(self, sampler: Sampler, prompts: dict[str, np.ndarray], batch_size: int) -> None:
        super().__init__()
        self._sampler, self.prompts, self.batch_size = sampler, prompts, batch_size

    def __len__(self) -> int:
        return math.ceil(count_rows(self.prompts) / self.batch_size)

    def __getitem__(self, index: int) -> Tree:
        if not 0 <= index < len(self):
            raise IndexError(f"There are {len(self)} batches. Received: {index}")
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return keras.tree.map_structure(
            np.asarray, self.continued((take_rows(self.prompts, rows),))
        )

    def continued(self, batch: Tree) -> Tree:
        """The batch for some rows of `prompts`."""
        given = batch[0]["padding_mask"]
        tokens, real = outside_any_strategy(self._sampler, batch[0]["token_ids"], given)
        # Each position is scored on the token after it.
        labels, weights = (tf.pad(x[:, 1:], [(0, 0), (0, 1)]) for x in (tokens, real & ~given))
        return self._sampler.inputs(tokens, real), labels, tf.cast(weights, tf.float32)


def _tokenized(prompts: Any, length: int, preprocessor: Any) -> dict[str, np.ndarray]:
    if holds_strings(texts := with_text_as_tensors(prompts)):
        if preprocessor is None:
            raise ValueError("`prompts` that are texts need a `model` with a `preprocessor`.")
        prompts = preprocessor.generate_preprocess(texts, sequence_length=length)
    if isinstance(prompts, Mapping):
        ids, mask = np.asarray(prompts["token_ids"]), np.asarray(prompts["padding_mask"], bool)
        prompts = [row[real] for row, real in zip(ids, mask, strict=True)]
    sizes = np.array([np.size(row) for row in prompts], int)
    if not (len(sizes) and sizes.min() > 0 and sizes.max() < length):
        raise ValueError(
            f"Each of `prompts` must have 1 to {length - 1} tokens, which leaves room for more "
            f"within `length`. Received: {len(sizes)} prompts, with {sorted({*sizes.tolist()})}"
        )
    real = np.arange(length) < sizes[:, None]
    tokens = np.zeros(real.shape, "int32")
    tokens[real] = np.concatenate(prompts)
    return {"token_ids": tokens, "padding_mask": real}
