"""Speed, memory and the choice of loss on pretrained transformers. It needs the `hub` extra.

Run it again to go on after an interruption.
"""

import argparse
import copy
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import common
import keras
import pairs
import pretrained
import tables
from arms import Arm, race
from tables import Table

import keras_kd as kd
from keras_kd.losses import AttentionMaps, Blend, Hint, MiniLM, SoftTarget

BLOCKS = "transformer_layer_*", "transformer_layer_*"
ON_TOKENS: dict[str, Callable] = {
    "The labels alone": lambda: None,
    "SoftTarget(1.0)": lambda: SoftTarget(1.0),
    "SoftTarget(1.0, top_k=32)": lambda: SoftTarget(1.0, top_k=32),
    "SoftTarget(2.0)": lambda: SoftTarget(2.0),
    "Blend()": Blend,
    'SoftTarget(1.0, divergence="reverse")': lambda: SoftTarget(1.0, divergence="reverse"),
    'SoftTarget(1.0, divergence="js")': lambda: SoftTarget(1.0, divergence="js"),
}
INSIDE: dict[str, Callable] = {
    "Nothing": list,
    "Hint": lambda: [Hint(*BLOCKS, weight="auto")],
    "AttentionMaps": lambda: [AttentionMaps(*BLOCKS, weight="auto")],
    "MiniLM": lambda: [MiniLM(*BLOCKS, weight="auto")],
}
LANGUAGE_STEPS, ENCODER_STEPS = 60, 30


def speed(_: argparse.Namespace) -> Table:
    """DistilGPT-2 into 2 layers of 128"""
    yield "Tokens", "Peer, s", "Step speed-up", "With top_k=32", "Peak MiB (alone, peer, ours)"
    top_k = {"distillation_losses": SoftTarget(1.0, top_k=32)}
    for pair in "4 x 256", "8 x 512":
        arms = [
            *(Arm(pair, x) for x in ("alone", "peer", "ours")),
            Arm(pair, "ours", options=top_k),
        ]
        _, peer, *ours = timings = race(arms, 3)
        speed_ups = (f"{peer.step_ms / x.step_ms:.2f}x" for x in ours)
        peaks = ", ".join(f"{x.peak_mib:.0f}" for x in timings[:3])
        yield pair, f"{peer.step_ms / 1000:.2f}", *speed_ups, peaks


def memory(_: argparse.Namespace) -> Table:
    """The same, at ten times the tokens"""
    yield "Tokens", "Peak MiB"
    yield "40 x 256", f"{race([Arm('40 x 256', 'ours')], 2)[0].peak_mib:.0f}"


def language_losses(options: argparse.Namespace) -> Table:
    """DistilGPT-2 into 2 layers of 128: perplexity on the validation split of Shakespeare"""
    teacher, cache = pretrained.distilgpt2(), kd.TeacherCache()
    teacher.preprocessor.sequence_length = 64
    texts = common.passages("train", options.data_dir, None)[::10][: 4 * LANGUAGE_STEPS]
    validation = common.passages("validation", options.data_dir, 32)

    def perplexity(make: Callable) -> float:
        keras.utils.set_random_seed(0)
        student, loss = pairs.small_gpt2(), make()
        student.preprocessor = teacher.preprocessor
        distiller = kd.Distiller(loss and teacher, student, loss or [], teacher_cache=cache)
        labels = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        distiller.compile(common.adam(3e-3, LANGUAGE_STEPS), labels)
        distiller.fit(texts, batch_size=4, verbose=0)
        return kd.compare({"": student}, validation, batch_size=4, verbose=False).to_dict()[""][
            "perplexity"
        ]

    yield "Loss", f"After {LANGUAGE_STEPS} steps"
    for number, (name, make) in enumerate(ON_TOKENS.items()):
        yield name, f"{tables.kept(options, f'tokens {number}', perplexity, make):,.0f}"


def encoder_losses(options: argparse.Namespace) -> Table:
    """MiniLM-L6 at a third of its cost: correlation on held-out pairs of STS-B's training split"""
    teacher, data = pretrained.minilm(), common.load_columns("glue/stsb", "train", options.data_dir)
    texts, held_out = (
        data["sentence1"][: 32 * ENCODER_STEPS],
        {k: x[-500:] for k, x in data.items()},
    )
    start = functools.cache(lambda: kd.shrink(teacher, texts, cost=1 / 3, verbose=False))

    def correlation(make: Callable) -> float:
        keras.utils.set_random_seed(0)
        student = copy.deepcopy(start())
        student.backbone.token_embedding.trainable = False
        distiller = kd.Distiller(teacher, student, [Hint(distance="cosine"), *make()])
        distiller.compile(common.adam(3e-4, ENCODER_STEPS))
        distiller.fit(texts, batch_size=32, verbose=0)
        return common.sts_correlation(student, held_out)

    yield "Beside the cosine of the embeddings", f"After {ENCODER_STEPS} steps"
    for name, make in INSIDE.items():
        yield name, f"{tables.kept(options, f'encoder {name}', correlation, make):.4f}"


if __name__ == "__main__":
    studies = speed, memory, language_losses, encoder_losses
    tables.run(tables.training_parser(__doc__, "runs/transformers"), studies, lambda x: x)
