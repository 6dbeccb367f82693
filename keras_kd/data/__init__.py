"""Sources of batches that are made for distillation."""

from keras_kd.data.generation import generated

__all__ = ["generated"]
