"""Compare students that are cut from their teacher with a random start, and with a cut by norms.

Prints Markdown tables. Every figure is kept under --out, so run it again to go on. All tables but
`cifar`, `families` and `scaling` need the `hub` extra.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import keras
import numpy as np
import tables
import tensorflow as tf
from cifar_runs import SETTINGS, Runs, accuracy, common, cosine, resnet
from tables import Table

import keras_kd as kd
from keras_kd.students import shrinking
from keras_kd.students.dials import is_closed
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.importance import by_norm
from keras_kd.students.matching import match_layers
from keras_kd.students.study import Study
from keras_kd.students.transfer import Transfer

STARTS = "Chosen and refitted", "Largest norms", "Random"
OWN_SHAPE = "Cut by `shrink` to the same cost"
FAMILIES = {
    **dict.fromkeys(["ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0"], 32),
    **dict.fromkeys(["MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile"], 32),
    **dict.fromkeys(["ResNet50", "ResNet50V2", "VGG16"], 32),
    **dict.fromkeys(["InceptionResNetV2", "InceptionV3", "Xception"], 75),
}
CIFAR_ARMS = [*((start, 0.1) for start in STARTS), (STARTS[0], 0.03), (OWN_SHAPE, 0.03)]
SST2_ARMS = [
    (STARTS[0], 0.25, 1400),
    *((start, cost, steps) for cost, steps in [(0.25, 400), (0.4, 0)] for start in STARTS),
]
RESNET_STEPS, GPT2_STEPS = 150, 40


def cifar(options: argparse.Namespace) -> Table:
    """CIFAR-100, test accuracy"""
    setting = dataclasses.replace(SETTINGS["short"], teacher_epochs=16)
    runs = Runs(setting, options.out / "cifar", options.data_dir)
    teacher, images, test = runs.teacher(), runs.splits["train"][0], runs.splits["test"]
    study = Study.of(teacher, images, verbose=False)

    def run(start: str, rate: float) -> list[float]:
        keras.utils.set_random_seed(0)
        graph = ChannelGraph(setting.student(), study.row)
        if start == OWN_SHAPE:
            student = kd.shrink(teacher, images, graph.cost / study.graph.cost, verbose=False)
        else:
            pairs = match_layers(study.graph, graph, study.importance)
            student = _started(start, study, graph, pairs)
        before = accuracy(student, test)
        runs.setting = dataclasses.replace(setting, rate=functools.partial(cosine, peak=rate))
        distiller = kd.Distiller(teacher, student, teacher_cache=runs.cache)
        runs.fit(f"{start}, {rate}", distiller, setting.epochs)
        return [before, accuracy(student, runs.splits["validation"]), accuracy(student, test)]

    yield "Start", "Peak rate", "Before training", "Validation", f"After {setting.epochs} epochs"
    yield "Teacher", "", f"{accuracy(teacher, test):.1f}", "", ""
    for start, rate in CIFAR_ARMS:
        figures = tables.kept(options, f"cifar, {start}, {rate}", run, start, rate)
        yield start, str(rate), *(f"{x:.1f}" for x in figures)


def sst2(options: argparse.Namespace) -> Table:
    """SST-2, DistilBERT, accuracy on the validation split"""
    import pretrained

    teacher = pretrained.distilbert()
    train, test = (
        common.load_columns("glue/sst2", x, options.data_dir) for x in ("train", "validation")
    )
    # Most of the training set is short phrases, while the task is on sentences.
    texts = train["sentence"][np.char.count(train["sentence"].astype(bytes), b" ") >= 10]
    study = functools.cache(lambda: Study.of(teacher, texts, False, is_closed))
    tokenize, tokens = teacher.preprocessor, teacher.preprocessor(test["sentence"])

    def score(model: keras.Model) -> float:
        parts = tf.data.Dataset.from_tensor_slices(tokens).batch(109)
        return 100 * np.mean(np.concatenate(list(map(model, parts))).argmax(1) == test["label"])

    def run(start: str, cost: float, steps: int) -> list:
        student = _shrunk(start, study(), cost)
        figures = [_shape(student), score(student)]
        if steps:
            student.backbone.embeddings.trainable = start == "Random"
            bare = dict.fromkeys(["teacher_preprocessing", "student_preprocessing"], lambda x: x)
            distiller = kd.Distiller(
                teacher,
                student,
                kd.losses.SoftTarget(2.0),
                teacher_cache=options.out / "cache",
                **bare,
            )
            seconds = _distil(distiller, _by_length(tokenize(texts), 32, steps), steps, 1e-4)
            figures += [score(student), seconds / 60]
        return figures

    header = "Start", "Cost", "Layers, hidden, MLP", "Steps", "Before training", "After"
    yield *header, "CPU minutes"
    yield (
        "Teacher",
        "1",
        _shape(teacher),
        "",
        f"{tables.kept(options, 'sst2', score, teacher):.1f}",
        *[""] * 2,
    )
    for start, cost, steps in SST2_ARMS:
        shape, *figures = tables.kept(
            options, f"sst2, {start}, {cost}, {steps}", run, start, cost, steps
        )
        yield start, str(cost), shape, str(steps), *[*(f"{x:.1f}" for x in figures), "", ""][:3]


def resnet18(options: argparse.Namespace) -> Table:
    """ResNet-18 at a quarter of its cost, on CIFAR-100's images at 64 x 64"""
    import pretrained

    teacher = pretrained.resnet(18)
    teacher.preprocessor.image_converter.image_size = 64, 64
    (images, _), (test, _) = common.load_images("cifar100", options.data_dir, 32 * RESNET_STEPS)
    study = functools.cache(lambda: Study.of(teacher, images, False, is_closed))

    def score(student: keras.Model) -> list[float]:
        models = {"teacher": teacher, "student": student}
        found = kd.compare(models, test[:1000], verbose=False).to_dict()["student"]
        return [100 * found["agreement"], found["kl"]]

    def run(start: str) -> list[float]:
        before = score(student := _shrunk(start, study(), 0.25))
        distiller = kd.Distiller(teacher, student, teacher_cache=options.out / "cache")
        _distil(distiller, tf.data.Dataset.from_tensor_slices(images).batch(32), RESNET_STEPS, 1e-3)
        return before + score(student)

    yield (
        "Start",
        "Agreement before, %",
        "KL before",
        f"Agreement after {RESNET_STEPS} steps, %",
        "KL after",
    )
    for start in STARTS:
        yield start, *(f"{x:.3g}" for x in tables.kept(options, f"resnet18, {start}", run, start))


def distilgpt2(options: argparse.Namespace) -> Table:
    """DistilGPT-2 at half its blocks' cost, perplexity on Shakespeare"""
    import pretrained

    teacher = pretrained.distilgpt2()
    tokenizer, teacher.preprocessor = teacher.preprocessor.tokenizer, None

    def rows(split: str, count: int) -> dict[str, np.ndarray]:
        text = common.load_columns("tiny_shakespeare", split, options.data_dir)["text"][0].decode()
        ids = np.array(tokenizer(text[: 400 * count]), "int32")[: 64 * count].reshape(count, 64)
        return {"token_ids": ids, "padding_mask": np.ones_like(ids)}

    train, test = rows("train", 4 * GPT2_STEPS), rows("test", 32)
    study = functools.cache(lambda: Study.of(teacher, train, False, is_closed))

    def perplexity(model: keras.Model) -> float:
        logits = model.predict(test, batch_size=8, verbose=0)[:, :-1]
        loss = keras.losses.sparse_categorical_crossentropy(test["token_ids"][:, 1:], logits, True)
        return float(np.exp(np.mean(loss)))

    def run(start: str) -> list:
        student = _shrunk(start, study(), _cost_of_half_the_blocks(study()))
        before = perplexity(student)
        student.backbone.token_embedding.trainable = start == "Random"
        distiller = kd.Distiller(teacher, student, kd.losses.SoftTarget(1.0), teacher_cache=False)
        _distil(distiller, tf.data.Dataset.from_tensor_slices(train).batch(4), GPT2_STEPS, 2e-4)
        return [_shape(student), before, perplexity(student)]

    yield "Start", "Layers, hidden, MLP", "Before training", f"After {GPT2_STEPS} steps"
    yield (
        "Teacher",
        _shape(teacher),
        f"{tables.kept(options, 'distilgpt2', perplexity, teacher):,.0f}",
        "",
    )
    for start in STARTS:
        shape, *figures = tables.kept(options, f"distilgpt2, {start}", run, start)
        yield start, shape, *(f"{x:,.0f}" for x in figures)


def time_and_memory(options: argparse.Namespace) -> Table:
    """`shrink(cost=0.25)`, each in a process of its own"""
    yield "Teacher", "Seconds", "Peak GiB", "The student's speed-up, on 32 rows"
    for name in "ResNet-50", "DistilBERT":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = tables.kept(
                options,
                name,
                lambda x: process.submit(_cost_of, x, options.data_dir).result(),
                name,
            )
        yield name, f"{figures[0]:.0f}", f"{figures[1]:.1f}", f"{figures[2]:.1f}x"


def scaling(options: argparse.Namespace) -> Table:
    """Ten times the layers, on 256 images"""
    images = np.random.default_rng(0).uniform(0, 255, (256, 32, 32, 3)).astype("float32")

    def seconds(depth: int) -> float:
        teacher, start = resnet(depth), time.perf_counter()
        kd.shrink(teacher, images, 0.25, verbose=False)
        return time.perf_counter() - start

    _, few, many = map(seconds, (8, 14, 140))  # The first run warms up.
    yield "ResNet-14, seconds", "ResNet-140, seconds", "Ratio"
    yield f"{few:.1f}", f"{many:.1f}", f"{many / few:.1f}x"


def families(options: argparse.Namespace) -> Table:
    """`keras.applications`, with random weights, at `cost=0.25`"""
    yield "Teacher", "Share of the multiply-adds", "Layers left whole"
    for name, size in FAMILIES.items():
        images = np.random.default_rng(0).uniform(0, 255, (8, size, size, 3)).astype("float32")
        teacher = getattr(keras.applications, name)(weights=None, input_shape=images.shape[1:])
        models = teacher, kd.shrink(teacher, images, 0.25, verbose=False)
        old, new = (ChannelGraph(model, tf.constant(images[:1]), is_closed) for model in models)
        yield name, f"{new.cost / old.cost:.3f}", str(len(old.left_whole))


def _shrunk(start: str, study: Study, cost: float) -> keras.Model:
    """Every start has the shape that `shrink` chooses, and the cut by norms has its blocks."""
    keras.utils.set_random_seed(0)
    return _started(
        start, study, *shrinking.build(study, shrinking.choose_cut(study, cost, None, None))
    )


def _started(start: str, study: Study, student: ChannelGraph, pairs: Any) -> keras.Model:
    if start == "Largest norms":
        Transfer(study.graph, student, pairs, by_norm(study.graph)).copy()
    elif start != "Random":
        study.fill(student, pairs)
    return student.model


def _cost_of_half_the_blocks(study: Study) -> float:
    """The largest `cost`, in steps of 1%, at which a language model's blocks keep at most half."""
    backbone, whole = study.graph.model.backbone, study.graph.cost
    head = study.row["token_ids"].shape[1] * backbone.vocabulary_size  # For each hidden channel.

    def blocks(cost: float) -> float:
        cut = shrinking.choose_cut(study, cost, None, None)
        hidden = cut.config_of(backbone).get(("hidden_dim", None), backbone.hidden_dim)
        return (cut.cost - head * hidden) / (whole - head * backbone.hidden_dim)

    return next(cost for cost in np.arange(100, 0, -1) / 100 if blocks(cost) <= 0.5)


def _distil(distiller: kd.Distiller, batches: tf.data.Dataset, steps: int, rate: float) -> float:
    """Returns the CPU seconds."""
    distiller.compile(common.adam(rate, steps))
    start = time.process_time()
    distiller.fit(batches, shuffle=False, verbose=0)
    return time.process_time() - start


def _by_length(tokens: dict[str, tf.Tensor], size: int, count: int) -> tf.data.Dataset:
    """Batches of texts of one length each, so that no time goes to padding."""
    rng, lengths = np.random.default_rng(0), np.sum(tokens["padding_mask"], axis=1)
    rows = rng.permutation(np.resize(rng.permutation(len(lengths)), size * count))
    batches = rng.permutation(rows[np.argsort(lengths[rows], kind="stable")].reshape(count, size))

    def take(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        length = tf.reduce_max(tf.gather(lengths, rows))
        return {key: tf.gather(x, rows)[:, :length] for key, x in tokens.items()}

    return tf.data.Dataset.from_tensor_slices(batches).map(take)


def _shape(task: keras.Model) -> str:
    return (
        f"{task.backbone.num_layers}, {task.backbone.hidden_dim}, {task.backbone.intermediate_dim}"
    )


def _cost_of(name: str, data_dir: str | None) -> tuple[float, float, float]:
    import pretrained

    if name == "DistilBERT":
        teacher, x = (
            pretrained.distilbert(),
            common.load_columns("glue/sst2", "train", data_dir)["sentence"],
        )
    else:
        teacher, x = pretrained.resnet(50), common.load_images("cifar100", data_dir, 2048)[0][0]
    start = time.perf_counter()
    student = kd.shrink(teacher, x, 0.25, verbose=False)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    timed = kd.compare(
        {"old": teacher, "new": student}, tf.constant(x[:32]), verbose=False
    ).to_dict()
    return seconds, peak / 2**20, timed["new"]["throughput"] / timed["old"]["throughput"]


def main() -> None:
    studies = cifar, sst2, resnet18, distilgpt2, time_and_memory, scaling, families
    tables.run(tables.training_parser(__doc__, "runs/shrinking"), studies, lambda options: options)


if __name__ == "__main__":
    main()
