"""Specialists for the classes that a generalist confuses (Hinton, Vinyals and Dean 2015)."""

from keras_kd.specialists.clustering import cluster_classes
from keras_kd.specialists.combined import Combined
from keras_kd.specialists.specialist import Specialist, make_specialist

__all__ = ["Combined", "Specialist", "cluster_classes", "make_specialist"]
