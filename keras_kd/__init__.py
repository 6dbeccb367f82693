"""Knowledge distillation for Keras 3 on TensorFlow."""

from keras_kd import callbacks, losses
from keras_kd.distiller import Distiller
from keras_kd.taps import list_taps
from keras_kd.teacher.cache import TeacherCache

__all__ = ["Distiller", "TeacherCache", "callbacks", "list_taps", "losses"]
