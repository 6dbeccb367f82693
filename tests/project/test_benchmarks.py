"""The benchmarks' methods fit their networks, and a study resumes."""

import dataclasses
import importlib.util
import sys

import keras
import numpy as np
import pytest
from helpers import ROOT, integers

import keras_kd as kd

pytestmark = pytest.mark.slow


@pytest.fixture
def students(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    # By its path, because the tests have a folder of the same name.
    spec = importlib.util.spec_from_file_location("study", ROOT / "benchmarks/students.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("setting", ["short", "published"])
def test_every_method_taps_layers_that_both_networks_have(students, setting):
    networks = students.SETTINGS[setting]
    offered = kd.list_taps(networks.teacher()).keys() & kd.list_taps(networks.student()).keys()
    losses = [loss for method in students.ON_FEATURES.values() for loss in method.make(1.0)]
    wanted = [students.FLOWS, [(loss.teacher_layer, loss.student_layer) for loss in losses]]
    assert set(keras.tree.flatten(wanted)) <= offered


def test_a_study_prints_its_table_and_trains_nothing_twice(students, monkeypatch, tmp_path, capsys):
    data = integers(256, 20, 32, 32, 3).astype("uint8"), np.arange(20)
    short = students.SETTINGS["short"]
    brief = dataclasses.replace(short, teacher=short.student, teacher_epochs=1)
    monkeypatch.setitem(students.SETTINGS, "short", brief)
    monkeypatch.setattr("common.load_images", lambda *_: (data, data))
    monkeypatch.setattr("common.class_names", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["students", "--tables", "teacher", "--out", str(tmp_path)])
    students.main()
    first = capsys.readouterr()
    students.main()
    second = capsys.readouterr()
    assert "|---|---|---|---|\n| 165,780 |" in first.out
    assert first.out == second.out
    assert "loss: " in first.err and "loss: " not in second.err
