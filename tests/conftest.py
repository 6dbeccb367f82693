import contextlib
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NO_GCE_CHECK"] = "true"
os.environ["MPLBACKEND"] = "agg"

import as_a_gpu
import helpers
import keras
import pytest
import tensorflow as tf


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run on a GPU, or where there is none, as one would"
    )


def pytest_configure(config):
    if not config.getoption("gpu"):
        tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
    )
    helpers.skip_graph_optimisation()
    gc.freeze()  # Or the collector would keep walking through all of TensorFlow.


@pytest.fixture(autouse=True)
def seeded_on_a_device(request, monkeypatch):
    keras.utils.set_random_seed(0)
    as_gpu = request.config.getoption("gpu") or request.node.get_closest_marker("gpu")
    if as_gpu and (reason := request.node.get_closest_marker("not_on_gpu")):
        pytest.skip(*reason.args)
    if as_gpu:
        monkeypatch.setattr(helpers, "LEAST_TOLERANCE", 1e-2)
    imitate = as_gpu and not tf.config.get_visible_devices("GPU")
    with as_a_gpu.imitated() if imitate else contextlib.nullcontext():
        yield
