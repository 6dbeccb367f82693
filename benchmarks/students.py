"""Compare the distillation methods, and the defaults, by their students on CIFAR-100.

Prints Markdown tables, a row as each run ends. Every network is kept under --out, so run it again
to go on. Processes that are given different tables can run side by side once the teacher is there.
"""

import functools
import re
import statistics
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tables
from cifar_runs import BATCH, SETTINGS, Runs, accuracy
from methods import ON_FEATURES, ON_LOGITS, WITH_THE_DEFAULT, Method, with_soft_targets
from resnet import FLOWS
from tables import Table

import keras_kd as kd

SEEDS = range(3)
TRAINERS: dict[str, Callable[[Runs, keras.Model], keras.Model]] = {
    "Student alone": lambda _, student: student,
    "keras.distillation": lambda runs, student: keras.distillation.Distiller(
        runs.teacher(), student, keras.distillation.LogitsDistillation()
    ),
    "Our default": lambda runs, student: kd.Distiller(
        runs.teacher(), student, teacher_cache=runs.cache
    ),
}


def teacher(runs: Runs) -> Table:
    """The teacher"""
    yield ["Parameters", "Validation", "Test", "CPU seconds"]
    model = runs.teacher()
    scores = (f"{accuracy(model, runs.splits[x]):.1f}" for x in ("validation", "test"))
    yield [f"{model.count_params():,}", *scores, f"{runs.seconds('teacher'):.0f}"]


def defaults(runs: Runs) -> Table:
    """Default settings, three seeds"""
    yield ["Trainer", "Validation", "Test accuracy", "Mean", "Gain", "CPU seconds"]
    for name in TRAINERS:
        validation, scores = (_scores(runs, name, split) for split in ("validation", "test"))
        seconds = statistics.median(runs.seconds(f"{name}, seed {seed}") for seed in SEEDS)
        mean = statistics.mean(scores)
        listed = ", ".join(f"{score:.1f}" for score in scores)
        figures = f"{statistics.mean(validation):.1f}", listed, f"{mean:.1f}", _gain(runs, mean)
        yield [name, *figures, f"{seconds:.0f}"]


def comparison(runs: Runs) -> Table:
    """What the default gives, seed 0, as `kd.compare` reports it"""
    yield ["Model", "Parameters", "Agreement", "Calibration error"]
    models = {
        "teacher": runs.teacher(),
        "student alone": trained(runs, "Student alone", seed=0),
        "distilled student": trained(runs, "Our default", seed=0),
    }
    result = kd.compare(models, *runs.splits["test"], class_names=runs.class_names, verbose=False)
    result.plot().savefig(runs.folder / "comparison.png")
    for name, x in result.to_dict().items():
        yield [
            name,
            f"{x['parameters']:,}",
            f"{x['agreement']:.1%}",
            f"{x['calibration_error']:.3f}",
        ]


def logit_losses(runs: Runs) -> Table:
    """Losses on logits, one seed"""
    return _candidates(runs, ON_LOGITS)


def combinations(runs: Runs) -> Table:
    """The default with hints at `weight="auto"`, one seed"""
    return _candidates(runs, WITH_THE_DEFAULT)


def feature_losses(runs: Runs) -> Table:
    """Losses on features, without soft targets, one seed"""
    yield ["Loss", "Weight", "Test", "Gain", "CPU seconds"]
    for name, method in ON_FEATURES.items():
        yield [name, f"{method.weight:g}", *_row(runs, name, method)]


def auto_weights(runs: Runs) -> Table:
    """`weight="auto"` against the published weights, one seed"""
    yield ["Loss", "Published weight", "Gain", "Auto weight", "Gain"]
    for name in "Hint", "AttentionTransfer", "Relational", "MMD, polynomial":
        method, auto = ON_FEATURES[name], f"{name}, auto"
        gains = _row(runs, name, method)[1], _row(runs, auto, method._replace(weight="auto"))[1]
        log = runs.log(auto)
        keys = [key for key in log.dtype.names if re.fullmatch(r"(?!val_).*_weight", key)]
        keys.sort(key=lambda key: key.removesuffix("_weight"))
        chosen = ", ".join(f"{log[key][-1]:.0f}" for key in keys)
        yield [name, f"{method.weight:g}", gains[0], chosen, gains[1]]


def mmd_and_soft_targets(runs: Runs) -> Table:
    """MMD with soft targets, one seed"""
    yield ["Loss", "Test", "Gain", "CPU seconds"]
    for name in filter(lambda name: name.startswith("MMD"), ON_FEATURES):
        both = f"{name}, with SoftTarget"
        yield [both, *_row(runs, both, with_soft_targets(ON_FEATURES[name]))]


def fsp_claims(runs: Runs) -> Table:
    """FSP's three claims, one seed, each against labels alone for the same total steps"""
    yield ["Claim", "Teacher", "Student alone", "FSP", "Gain", "CPU seconds"]
    setting, train, test = runs.setting, runs.splits["train"], runs.splits["test"]

    def alone(claim: str, epochs: int, data: tuple) -> keras.Model:
        name = f"{claim}, alone"
        return runs.model(name, lambda student: runs.fit(name, student, epochs, data))

    def with_fsp(claim: str, teacher: keras.Model, epochs: int, data: tuple) -> keras.Model:
        def two_stages(student: keras.Model) -> None:
            flows, first = [kd.losses.FSP(x, x, weight=50.0) for x in FLOWS], max(epochs // 4, 1)
            runs.fit(claim, kd.Distiller(teacher, student, flows), first, data, labels=False)
            runs.fit(claim, student, max(epochs - first, 1), data)

        return runs.model(claim, two_stages)

    def row(claim: str, teacher: float, students: list[keras.Model], test: tuple) -> list[str]:
        before, after = (accuracy(student, test) for student in students)
        scores = (f"{score:.1f}" for score in (teacher, before, after))
        return [claim, *scores, f"{after - before:+.1f}", f"{runs.seconds(claim):.0f}"]

    claim, teacher, epochs = "A smaller network", runs.teacher(), setting.epochs
    students = [trained(runs, "Student alone", seed=0), with_fsp(claim, teacher, epochs, train)]
    yield row(claim, accuracy(teacher, test), students, test)

    claim, epochs = "The same network in a third of the steps", max(setting.epochs // 3, 1)
    teacher = trained(runs, "Student alone", seed=1)
    students = [alone(claim, epochs, train), with_fsp(claim, teacher, epochs, train)]
    yield row(claim, accuracy(teacher, test), students, test)

    def train_on_first_half(network: keras.Model) -> None:
        half = _rows(train, train[1] < 50)
        runs.fit("half teacher", network, setting.epochs, half, all_views=True)

    claim, epochs = "Transfer to 50 other classes", 5 * setting.epochs
    teacher = runs.model("half teacher", train_on_first_half, setting.teacher)
    few = _rows(train, np.flatnonzero(train[1] >= 50)[:1500])
    students = [alone(claim, epochs, few), with_fsp(claim, teacher, epochs, few)]
    known, new = _rows(test, test[1] < 50), _rows(test, test[1] >= 50)
    yield row(claim, accuracy(teacher, known), students, new)


def trained(runs: Runs, trainer: str, seed: int) -> keras.Model:
    name = f"{trainer}, seed {seed}"

    def train(student: keras.Model) -> None:
        runs.fit(name, TRAINERS[trainer](runs, student), runs.setting.epochs, seed=seed)

    return runs.model(name, train, seed=seed)


def distilled(runs: Runs, name: str, method: Method) -> keras.Model:
    def train(student: keras.Model) -> None:
        weight, epochs = method.weight, runs.setting.epochs
        if method.warm_up:
            steps = epochs * len(runs.splits["train"][0]) / BATCH
            weight = keras.optimizers.schedules.PolynomialDecay(0.0, steps / 12, weight)
        options = {"student_loss_weight": method.alpha, "teacher_cache": runs.cache}
        runs.fit(
            name, kd.Distiller(runs.teacher(), student, method.make(weight), **options), epochs
        )

    return runs.model(name, train)


def _candidates(runs: Runs, methods: Mapping[str, Method]) -> Table:
    """With the validation data, on which the default is chosen."""
    yield ["Loss", "Validation", "Test", "Gain", "CPU seconds"]
    for name, method in methods.items():
        score = accuracy(distilled(runs, name, method), runs.splits["validation"])
        yield [name, f"{score:.1f}", *_row(runs, name, method)]


def _rows(data: tuple, chosen: np.ndarray) -> tuple:
    return data[0][chosen], data[1][chosen]


def _scores(runs: Runs, trainer: str, split: str) -> list[float]:
    return [accuracy(trained(runs, trainer, seed), runs.splits[split]) for seed in SEEDS]


@functools.cache
def _baseline(runs: Runs) -> float:
    return statistics.mean(_scores(runs, "Student alone", "test"))


def _gain(runs: Runs, score: float) -> str:
    return f"{score - _baseline(runs):+.1f}"


def _row(runs: Runs, name: str, method: Method) -> list[str]:
    score = accuracy(distilled(runs, name, method), runs.splits["test"])
    return [f"{score:.1f}", _gain(runs, score), f"{runs.seconds(name):.0f}"]


def main() -> None:
    of_features = feature_losses, mmd_and_soft_targets, auto_weights, combinations, fsp_claims
    studies = teacher, defaults, comparison, logit_losses, *of_features
    parser = tables.training_parser(__doc__, "runs/students")
    parser.add_argument(
        "--setting",
        choices=SETTINGS,
        default="short",
        help="'published' is ResNet-32x4 into ResNet-8x4 for 240 epochs, and needs a GPU",
    )
    tables.run(parser, studies, lambda x: Runs(SETTINGS[x.setting], x.out / x.setting, x.data_dir))


if __name__ == "__main__":
    main()
