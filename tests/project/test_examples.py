"""Each example, at a small size and with no network."""

import importlib
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from helpers import ROOT, integers

pytestmark = pytest.mark.slow

BRIEF = ["--epochs", "1", "--teacher-epochs", "1"]


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example, *arguments])
        importlib.import_module(example).main()
        output = capsys.readouterr().out
        assert (tmp_path / "runs" / example / "student" / "saved_model.pb").exists()
        return output

    return run


@pytest.fixture
def loads(monkeypatch):
    """Replaces TFDS's loader with random images, and lists its calls."""
    calls = []

    def load(name, split, **kwargs):
        calls.append({"name": name, **kwargs})
        shape = (28, 28, 1) if name == "mnist" else (32, 32, 3)
        images, labels = integers(256, 20, *shape).astype("uint8"), np.arange(20) % 10
        data = {"image": images, "label": labels, "coarse_label": labels // 5}
        info = SimpleNamespace(
            features={"label": tfds.features.ClassLabel(names=list("abcdefghij"))}
        )
        return [tf.data.Dataset.from_tensor_slices(data) for _ in split], info

    monkeypatch.setattr(tfds, "load", load)
    return calls


def errors(output):
    rows = re.findall(r"^([a-z ]+?) +[\d,]+ .* ms +[\d,]+ +([\d.]+)%", output, re.MULTILINE)
    assert [name for name, _ in rows] == ["teacher", "student alone", "distilled student"]
    return [100 - float(accuracy) for _, accuracy in rows]


def test_distillation_helps_in_the_quickstart(run):
    _, alone, distilled = errors(run("quickstart"))
    assert distilled < alone / 2


def test_an_application_as_the_teacher(run):
    assert errors(run("applications", *BRIEF))


def test_mnist_reloads_its_teacher(run, loads, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", "from-the-environment")
    first, second = run("mnist", *BRIEF), run("mnist", *BRIEF, "--data-dir", "given")
    assert "Reloading" in second and "Reloading" not in first
    assert errors(first) == errors(second)
    assert [call["data_dir"] for call in loads] == ["from-the-environment", "given"]


def test_cifar_combines_the_methods_and_resumes(run, loads):
    arguments = ["--dataset", "cifar10", "--teacher-depth", "8", "--views", "1", *BRIEF]
    first, second = (run("cifar", *arguments, "--method", "soft", "fsp", "mmd") for _ in "ab")
    assert all(f"{key}: " in first for key in ("soft_target", "fsp_2", "mmd"))
    assert "Epoch" not in second
    assert errors(first) == errors(second)
    assert loads[0]["name"] == "cifar10"
    assert list(Path("runs/cifar/teacher_cache").glob("v1/*/*.npz"))


def test_specialists_are_named_combined_and_distilled(run, loads):
    output = run("specialists", "--clusters", "2", "--epochs", "1", "--specialist-epochs", "1")
    clusters = re.findall(r"^ *\d+: ([a-j, ]+)$", output, re.MULTILINE)
    assert sorted(", ".join(clusters).split(", ")) == list("abcdefghij")
    assert re.search(r"^with specialists .*%", output, re.MULTILINE)


def test_missing_data_gives_one_short_message(run, monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError("Name or service not known\nand many more lines")

    monkeypatch.setattr(tfds, "load", unreachable)
    with pytest.raises(
        SystemExit, match=r"mnist: Name or service not known\n.*--data-dir.*quickstart"
    ):
        run("mnist")


@pytest.mark.parametrize(("name", "classes"), [("mnist", 10), ("cifar100", 100)])
def test_the_real_data_loads(run, name, classes):
    if not Path(os.environ.get("TFDS_DATA_DIR", "none"), name).exists():
        pytest.skip(f"TFDS_DATA_DIR does not hold {name}")
    (x, y), (x_test, _) = importlib.import_module("common").load_images(name, None, 2000)
    assert (len(x), len(x_test), x.dtype, len(np.unique(y))) == (2000, 2000, "uint8", classes)
