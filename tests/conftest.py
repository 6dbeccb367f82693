import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NO_GCE_CHECK"] = "true"
os.environ["MPLBACKEND"] = "agg"

import keras
import pytest
import tensorflow as tf
from helpers import skip_graph_optimisation

tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
skip_graph_optimisation()


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
