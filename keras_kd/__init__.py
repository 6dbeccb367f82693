"""Knowledge distillation for Keras 3 on TensorFlow."""

from keras_kd import callbacks, data, losses, specialists, teachers
from keras_kd.distiller import Distiller
from keras_kd.shipping.measure import compare
from keras_kd.shipping.plots import plot_history
from keras_kd.shipping.tap_list import list_taps
from keras_kd.students.inheriting import inherit
from keras_kd.students.shrinking import shrink
from keras_kd.teachers.cache.store import TeacherCache
from keras_kd.teachers.ensemble import Ensemble

__all__ = [
    "Distiller",
    "Ensemble",
    "TeacherCache",
    "callbacks",
    "compare",
    "data",
    "inherit",
    "list_taps",
    "losses",
    "plot_history",
    "shrink",
    "specialists",
    "teachers",
]
