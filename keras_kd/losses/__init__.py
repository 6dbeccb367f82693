"""Distillation losses. Subclass `DistillationLoss` or `LogitLoss` to write your own."""

from keras_kd.losses.base import DistillationLoss
from keras_kd.losses.fsp import FSP
from keras_kd.losses.hint import Hint
from keras_kd.losses.logits import LogitLoss, LogitMatching, SoftTarget
from keras_kd.losses.mmd import MMD

__all__ = ["FSP", "MMD", "DistillationLoss", "Hint", "LogitLoss", "LogitMatching", "SoftTarget"]
