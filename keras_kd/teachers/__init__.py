"""Teachers that are not Keras models: a function, a file, or answers stored in the batch."""

from keras_kd.teachers.external.file import File
from keras_kd.teachers.external.function import Function
from keras_kd.teachers.external.stored import Stored

__all__ = ["File", "Function", "Stored"]
