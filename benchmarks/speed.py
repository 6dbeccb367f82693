"""Time this Distiller against `keras.distillation.Distiller` and the student alone.

Prints Markdown tables. All of them take about half an hour on 2 cores; name some to run fewer.
"""

import argparse
import os
import statistics
from collections.abc import Sequence

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import combiner_cost
import mmd_cost
import tables
import worker_cost
from arms import KINDS, Arm, Timing, race
from pairs import PAIRS, RESNETS
from tables import Table

from keras_kd.losses import SoftTarget


def repeating(pairs: Sequence[str]) -> Table:
    """Repeating inputs, default options, 20 epochs"""
    yield [
        "Pair",
        "Alone, ms",
        "Peer, ms",
        "Ours, ms",
        "Ours / alone",
        "Step speed-up",
        "Whole-fit speed-up",
        "Peak MiB (alone, peer, ours)",
    ]
    whole_fits = []
    for pair in pairs:
        alone, peer, ours = arms = race([Arm(pair, x) for x in ("alone", "peer", "ours")], 20)
        whole_fits.append(peer.fit_s / ours.fit_s)
        yield [
            pair,
            *_times(*arms),
            *_ratios(ours.step_ms / alone.step_ms, peer.step_ms / ours.step_ms, whole_fits[-1]),
            ", ".join(f"{arm.peak_mib:.0f}" for arm in arms),
        ]
    yield ["Geometric mean", *[""] * 5, *_ratios(statistics.geometric_mean(whole_fits)), ""]


def features(pairs: Sequence[str]) -> Table:
    """Repeating inputs, with a feature loss (ours MMD, the peer's MSE)"""
    yield ["Pair", "Peer, ms", "Ours, ms", "Step speed-up"]
    for pair in filter(RESNETS.__contains__, pairs):
        peer, ours = race([Arm(pair, x, features=True) for x in ("peer", "ours")], 5)
        yield [
            pair,
            *_times(peer, ours),
            *_ratios(peer.step_ms / ours.step_ms),
        ]


def fresh(pairs: Sequence[str]) -> Table:
    """Inputs that never repeat: step speed-up over the peer"""
    yield ["Pair", "Default options", "With a bfloat16 teacher", "With a feature loss", "With both"]
    rows = []
    for pair in filter(RESNETS.__contains__, pairs):
        row = []
        for tapped in False, True:
            ours = [
                Arm(pair, "ours", "fresh", tapped, options={"teacher_dtype": x})
                for x in (None, "bfloat16")
            ]
            peer, *timings = race([Arm(pair, "peer", "fresh", tapped), *ours], 8)
            row += [peer.step_ms / timing.step_ms for timing in timings]
        rows.append(row)
        yield [pair, *_ratios(*row)]
    yield ["Geometric mean", *_ratios(*map(statistics.geometric_mean, zip(*rows, strict=True)))]


def int8(pairs: Sequence[str]) -> Table:
    """Inputs that never repeat, with an int8 teacher"""
    yield ["Pair", "Peer, ms", "Ours, ms", "Step speed-up"]
    speed_ups = []
    for pair in filter(RESNETS.__contains__, pairs):
        ours = Arm(pair, "ours", "fresh", options={"teacher_dtype": "int8"})
        peer, timing = race([Arm(pair, "peer", "fresh"), ours], 6)
        speed_ups.append(peer.step_ms / timing.step_ms)
        yield [pair, *_times(peer, timing), *_ratios(speed_ups[-1])]
    yield ["Geometric mean", "", "", *_ratios(statistics.geometric_mean(speed_ups))]


def kinds(_: Sequence[str]) -> Table:
    """Each kind of teacher: a later step over the student's alone"""
    yield ["Pair", *KINDS]
    for pair in "mlp-30", "resnet-56-8":
        alone, *ours = race([Arm(pair, "alone"), *(Arm(pair, "ours", kind=x) for x in KINDS)], 8)
        yield [pair, *_ratios(*(timing.step_ms / alone.step_ms for timing in ours))]


def xla(_: Sequence[str]) -> Table:
    """With XLA, on mlp-30: a later step"""
    yield ["`steps_per_execution`", "Alone, ms", "Ours, ms", "Ours / alone"]
    for steps in 1, 32:
        options = {"jit_compile": True, "steps_per_execution": steps}
        alone, ours = race([Arm("mlp-30", x, compile=options) for x in ("alone", "ours")], 15)
        yield [str(steps), *_times(alone, ours), *_ratios(ours.step_ms / alone.step_ms)]


def workers(_: Sequence[str]) -> Table:
    """On two local workers, on mlp-30: a later step"""
    yield ["With no teacher, ms", "Ours, ms", "Ratio"]
    alone, ours = worker_cost.step_ms()
    yield [f"{alone:.3g}", f"{ours:.3g}", *_ratios(ours / alone)]


def overhead(_: Sequence[str]) -> Table:
    """The cost of a cache that never hits"""
    yield ["Pair", "Time with it / without", "MiB held at the end"]
    for pair in "mlp-30", "resnet-56-8":
        arms = [Arm(pair, "ours", "fresh", options={"teacher_cache": x}) for x in ("auto", False)]
        # Two processes with one job can differ by more than this cost, so each job gets two.
        timings = race(arms * 2, 15)
        on, off = (sum(x.step_ms for x in timings[start::2]) for start in (0, 1))
        yield [pair, *_ratios(on / off), f"{timings[0].cache_mib:.1f}"]


def shortcuts(_: Sequence[str]) -> Table:
    """What each shortcut gains alone"""
    yield ["Shortcut", "Pair", "Inputs", "Time without it / with it", "MiB held (without, with)"]
    for name, pair, source in [
        ("Folding BatchNorm", "resnet-56-8", "fresh"),
        ("Reading ahead", "mlp-30", "tf.data"),
        ("Pausing the cache", "mlp-30", "fresh"),
    ]:
        timings = race([Arm(pair, "ours", source, without=x) for x in (name, None)] * 2, 8)
        off, on = (sum(x.step_ms for x in timings[start::2]) for start in (0, 1))
        inputs = "Never repeat" if source == "fresh" else "Repeat"
        held = ", ".join(f"{x.cache_mib:.0f}" for x in timings[:2])
        yield [name, pair, inputs, *_ratios(off / on), held]


def variants(_: Sequence[str]) -> Table:
    """Other sources of data, and plain soft targets, on the pair where overhead shows most"""
    yield ["mlp-30", "Ours / alone", "Step speed-up", "Whole-fit speed-up"]
    for name, source, options in [
        ("Arrays", "arrays", {}),
        ("PyDataset", "PyDataset", {}),
        ("SoftTarget()", "tf.data", {"distillation_losses": SoftTarget()}),
    ]:
        arms = [Arm("mlp-30", x, source, options=options) for x in ("alone", "peer", "ours")]
        alone, peer, ours = race(arms, 10)
        ratios = ours.step_ms / alone.step_ms, peer.step_ms / ours.step_ms, peer.fit_s / ours.fit_s
        yield [name, *_ratios(*ratios)]


def scaling(_: Sequence[str]) -> Table:
    """Ten times the examples (mlp-30: 60,160 and 601,600)"""
    yield ["Whole fit", "Time for a step", "Cache memory"]
    small, large = race([Arm("mlp-30", "ours", scale=x) for x in (1, 10)], 4)
    yield _ratios(
        large.fit_s / small.fit_s, large.step_ms / small.step_ms, large.cache_mib / small.cache_mib
    )


def mmd(_: Sequence[str]) -> Table:
    """MMD with its gradient"""
    yield ["Measure", "Result"]
    yield ["Speed-up over the broadcast form at 64 x 8x8 x 256", *_ratios(mmd_cost.speed_up())]
    for kernel in "linear", "polynomial", "gaussian":
        yield [
            f"Peak MiB at 32 x 14x14 x (1024, 256), {kernel}",
            f"{mmd_cost.peak_mib(kernel):.0f}",
        ]


def combiner(_: Sequence[str]) -> Table:
    """Combining 20 specialists for 1,000 rows of 1,000 classes"""
    yield ["Specialists active for a row", "Seconds"]
    for name, share in ("2 on average", 0.1), ("All", 1.0):
        yield [name, f"{combiner_cost.seconds(share):.3f}"]


def _times(*timings: Timing) -> list[str]:
    return [f"{float(f'{timing.step_ms:.3g}'):g}" for timing in timings]


def _ratios(*values: float) -> list[str]:
    return [f"{value:.2f}x" for value in values]


def main() -> None:
    studies = [repeating, features, fresh, int8, kinds, overhead, shortcuts, variants, scaling]
    studies += [xla, workers, mmd, combiner]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", nargs="+", choices=PAIRS, default=list(PAIRS))
    tables.run(parser, studies, lambda args: args.pairs)


if __name__ == "__main__":
    main()
