"""The package works from a wheel and from a git URL, and its export works without it."""

import shutil
import subprocess

import numpy as np
import pytest
from helpers import ROOT, finish, start

pytestmark = pytest.mark.slow

DISTIL = """
import sys, keras, numpy as np, keras_kd as kd
assert kd.__file__.startswith(sys.argv[1]), kd.__file__
x = np.random.rand(8, 3).astype("float32")
teacher, student = (keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]) for _ in "ab")
distiller = kd.Distiller(teacher, student)
distiller.compile("sgd")
distiller.fit(x, callbacks=[kd.callbacks.StudentCheckpoint("student.keras")])
distiller.export("served")
np.savez("expected.npz", x=x, y=student(x))
"""
SERVE = """
import sys
sys.modules["keras_kd"] = None
import keras, numpy as np, tensorflow as tf
x, served = np.load("expected.npz")["x"], tf.saved_model.load("served")
np.save("answers.npy", [served.serve(x), keras.saving.load_model("student.keras")(x)])
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_distils_and_exports(tmp_path, source):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "keras_kd", project / "keras_kd")
    for name in "setup.py", "setup.cfg", "README.md", "LICENSE":
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        finish(start("-m", "build", "--wheel", "--no-isolation", cwd=project))
        (requirement,) = project.glob("dist/*.whl")
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]:
            subprocess.run(git + command, check=True)
        requirement = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--use-pep517"]
    finish(start("-m", "pip", "install", *offline, "--target", site, requirement))
    assert (site / "keras_kd" / "py.typed").exists()

    finish(start("-c", DISTIL, site, cwd=tmp_path, PYTHONPATH=str(site)))
    finish(start("-c", SERVE, cwd=tmp_path))
    expected = np.load(tmp_path / "expected.npz")["y"]
    np.testing.assert_allclose(np.load(tmp_path / "answers.npy"), [expected] * 2, atol=1e-6)
