"""Continue sequences of tokens with a language model."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_kd.common.private_api import variant
from keras_kd.common.types import Tensor, Tree
from keras_kd.probing import heads
from keras_kd.probing.taps import declared_inputs


class Sampler:
    """Samples from the model's whole distribution, with its weights as they are at each call."""

    def __init__(
        self, model: keras.Model, temperature: float, end_token: int | None, seed: int | None
    ) -> None:
        self._model, self._temperature, self._end_token = model, temperature, end_token
        self._seeds = random.Random(random.getrandbits(31) if seed is None else seed)
        has_cache = hasattr(model, "generate_step")
        self._sample = tf.function(
            self._with_cache if has_cache else self._plainly, autograph=False, reduce_retracing=True
        )

    def __call__(self, tokens: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """Fills in the tokens that are not `given`. Returns all, and which are not past the end."""
        seed = tf.constant(self._seeds.getrandbits(31))
        tokens = self._sample(tf.constant(tokens), tf.constant(given), seed)
        ends = tf.equal(tokens, -1 if self._end_token is None else self._end_token) & ~given
        real = tf.cumsum(tf.cast(ends, tf.int32), axis=1, exclusive=True) == 0
        return tf.where(real, tokens, 0), real

    def inputs(self, tokens: Tensor, real: Tensor) -> Tree:
        if isinstance(declared_inputs(self._model), Mapping):
            return {"token_ids": tokens, "padding_mask": real}
        return tokens

    def _continued(
        self, tokens: Tensor, given: Tensor, seed: Tensor, next: Callable, state: Tree
    ) -> Tensor:
        """`next(tokens, state, index)` gives the logits for that place, and its state after it."""
        columns = tf.range(tf.shape(tokens)[1])

        def step(index: Tensor, tokens: Tensor, state: Tree) -> tuple:
            logits, state = next(tokens, state, index)
            logits = tf.cast(logits, tf.float32) / self._temperature
            drawn = tf.random.stateless_categorical(logits, 1, [seed, index], tf.int32)
            filled = tf.where(tf.equal(columns, index) & ~given, drawn, tokens)
            return index + 1, tf.ensure_shape(filled, tokens.shape), state

        first = tf.reduce_min(tf.math.count_nonzero(given, axis=1, dtype=tf.int32))
        return tf.while_loop(
            lambda index, *_: index < tf.size(columns), step, (first, tokens, state)
        )[1]

    def _plainly(self, tokens: Tensor, given: Tensor, seed: Tensor) -> Tensor:
        def next(tokens: Tensor, state: Tree, index: Tensor) -> tuple[Tensor, Tree]:
            scores = self._model(self.inputs(tokens, tf.ones_like(given)), training=False)
            return heads.invert_distributions(tf.cast(scores[:, index - 1], tf.float32)), state

        return self._continued(tokens, given, seed, next, ())

    def _with_cache(self, tokens: Tensor, given: Tensor, seed: Tensor) -> Tensor:
        """KerasHub's own step keeps the keys and values. This takes the place of its sampler."""

        def sampler(next: Callable, prompt: Tensor, cache: Tensor, **_: Any) -> Tensor:
            def logits(tokens: Tensor, cache: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
                logits, _, updated = next(tokens, cache, index)
                return logits, tf.ensure_shape(updated, cache.shape)

            return self._continued(prompt, given, seed, logits, cache)

        twin = variant(self._model, sampler=sampler)
        return twin.generate_step(self.inputs(tokens, given))["token_ids"]
