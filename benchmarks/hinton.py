"""Reproduce the MNIST results of Hinton, Vinyals and Dean (2015).

Prints Markdown tables. Every network is kept under --out, so run it again to go on. Processes
that are given different tables can run side by side once the teacher is there.
"""

import math

import numpy as np
import tables
from matplotlib import pyplot
from mnist_runs import Recipe, Runs
from tables import Table

TEACHER = Recipe(1200, epochs=80, rate=2e-3, decay=0.15, dropout=(0.1, 0.1), warp=True)
STUDENT = Recipe(epochs=10, decay=0.1, teachers=(TEACHER,))
TEMPERATURES = (1, 2.5, 4, 8, 20, math.inf)


def teacher(runs: Runs) -> Table:
    """The teacher"""
    yield ["Validation errors", "Test errors"]
    yield [str(runs.errors(split, TEACHER)) for split in ("validation", "test")]


def students(runs: Runs) -> Table:
    """800-800 students, three seeds"""
    yield ["Trained on", "Test errors", "Mean"]
    recipes = {
        "Labels": Recipe(rate=2e-3),
        "Soft targets": STUDENT.but(epochs=60),
        "Soft targets, jitter and mixup": STUDENT.but(
            epochs=40, decay=0.03, jitter=True, mixup=True
        ),
    }
    for name, recipe in recipes.items():
        yield [name, *runs.over_seeds(recipe)]


def missing_classes(runs: Runs) -> Table:
    """Transfer sets that lack classes, with a bias shift chosen on the validation data"""
    yield ["Transfer set", "Errors", "Shift", "Errors after it", "Missing classes right after it"]
    for data, missing in ("no-3s", [3]), ("7s-and-8s", [0, 1, 2, 3, 4, 5, 6, 9]):
        recipe, bias = STUDENT.but(data=data, epochs=20), np.isin(range(10), missing)
        logits, y = runs.scores("validation", recipe)
        shift = min(np.arange(0, 15, 0.1), key=lambda s: _wrong(logits + s * bias, y).sum())
        logits, y = runs.scores("test", recipe)
        before, after = _wrong(logits, y), _wrong(logits + shift * bias, y)
        found = 1 - after[np.isin(y, missing)].mean()
        yield [data, str(before.sum()), f"{shift:+.1f}", str(after.sum()), f"{found:.1%}"]


def little_data(runs: Runs) -> Table:
    """3% of the training data"""
    yield ["Trained on", "Test errors", "Mean"]
    for name, recipe in ("Labels", Recipe(rate=2e-3)), ("Soft targets", STUDENT):
        yield [name, *runs.over_seeds(recipe.but(data="3-percent", epochs=3))]


def defaults(runs: Runs) -> Table:
    """Default settings with labels, 800 units, three seeds"""
    yield ["Data", "Trainer", "Test errors", "Mean"]
    for data, epochs in ("all", 8), ("3-percent", 2):
        for name, trainer in ("keras.distillation", "peer"), ("Our default", "ours"):
            recipe = STUDENT.but(data=data, epochs=epochs, trainer=trainer)
            yield [data, name, *runs.over_seeds(recipe)]


def temperatures(runs: Runs) -> Table:
    """Test errors by temperature, one seed"""
    names = [f"{t:g}" if t < math.inf else "Logit matching" for t in TEMPERATURES]
    yield ["Units", "Labels", *names]
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for axes, width, epochs in zip(panels, (30, 800), (30, 10), strict=True):
        alone = runs.errors("test", Recipe(width, epochs))
        recipes = [STUDENT.but(width=width, epochs=epochs, temperature=t) for t in TEMPERATURES]
        errors = [runs.errors("test", recipe) for recipe in recipes]
        yield [str(width), str(alone), *map(str, errors)]
        axes.plot([name.replace(" ", "\n") for name in names], errors, "o-", label="distilled")
        axes.axhline(alone, color="grey", linestyle="--", label="labels alone")
        axes.set(title=f"{width} units a layer", xlabel="Temperature", ylabel="Test errors")
    panels[0].legend()
    figure.savefig(runs.folder / "temperatures.png")


def ensemble(runs: Runs) -> Table:
    """Five 200-200 networks into one, all with jitter"""
    yield ["Model", "Test errors"]
    members = [Recipe(200, epochs=20, decay=0.05, jitter=True, seed=seed) for seed in range(5)]
    yield ["Each member", ", ".join(str(runs.errors("test", member)) for member in members)]
    yield ["Their ensemble", str(runs.errors("test", *members))]
    student = members[0].but(teachers=tuple(members), temperature=4.0, seed=5)
    yield ["One more of their size, distilled from it", str(runs.errors("test", student))]


def _wrong(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    return logits.argmax(axis=1) != y


def main() -> None:
    studies = teacher, students, missing_classes, little_data, temperatures, ensemble, defaults
    parser = tables.training_parser(__doc__, "runs/hinton")
    tables.run(parser, studies, lambda args: Runs(args.out, args.data_dir))


if __name__ == "__main__":
    main()
