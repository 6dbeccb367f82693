"""Knowledge distillation for Keras 3 on TensorFlow."""

from keras_kd import callbacks, losses, specialists
from keras_kd.distiller import Distiller
from keras_kd.ensemble import Ensemble
from keras_kd.report.measure import compare
from keras_kd.report.plots import plot_history
from keras_kd.taps import list_taps
from keras_kd.teacher.cache import TeacherCache

__all__ = [
    "Distiller",
    "Ensemble",
    "TeacherCache",
    "callbacks",
    "compare",
    "list_taps",
    "losses",
    "plot_history",
    "specialists",
]
