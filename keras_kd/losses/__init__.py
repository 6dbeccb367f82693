"""Distillation losses. Subclass `DistillationLoss` or `LogitLoss` to write your own."""

from keras_kd.losses.attention import AttentionTransfer
from keras_kd.losses.base import DistillationLoss
from keras_kd.losses.blend import Blend
from keras_kd.losses.channel_wise import ChannelWise
from keras_kd.losses.decoupled import Decoupled
from keras_kd.losses.dist import DIST
from keras_kd.losses.fsp import FSP
from keras_kd.losses.hint import Hint
from keras_kd.losses.logits import LogitLoss
from keras_kd.losses.mmd import MMD
from keras_kd.losses.relations import Relational, SimilarityPreserving
from keras_kd.losses.review import Review
from keras_kd.losses.soft_target import LogitMatching, SoftTarget
from keras_kd.losses.transformers import AttentionMaps, MiniLM

__all__ = [
    "DIST",
    "FSP",
    "MMD",
    "AttentionMaps",
    "AttentionTransfer",
    "Blend",
    "ChannelWise",
    "Decoupled",
    "DistillationLoss",
    "Hint",
    "LogitLoss",
    "LogitMatching",
    "MiniLM",
    "Relational",
    "Review",
    "SimilarityPreserving",
    "SoftTarget",
]
