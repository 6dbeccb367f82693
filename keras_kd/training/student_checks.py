"""Check that a student can be evaluated by the plan that was made for its training."""

from keras_kd.common.specs import spec_of
from keras_kd.common.types import Tree
from keras_kd.probing.edits import has_custom_code
from keras_kd.probing.heads import Head
from keras_kd.probing.probe import ModelProbe
from keras_kd.probing.records import TapInfo


def check_inference(student: ModelProbe, x: Tree) -> None:
    """Raises if the student has other outputs with `training=False`."""
    if not has_custom_code(student.pipeline.model):
        return
    trained = student.table.outputs
    probe = ModelProbe.trace("student", student.pipeline, student.wanted, spec_of(x))
    known = {output.key for output in trained if output.head is not Head.UNKNOWN}
    inferred = probe.with_heads_from_values(x, known, trained=False).table.outputs
    alike = map(_reads_alike, trained, inferred, probe.table.outputs)
    if len(trained) != len(inferred) or not all(alike):
        described = (
            [f"{x.name} {x.shape}, {x.head.value}" for x in side] for side in (trained, inferred)
        )
        raise ValueError(
            "The student must give the same outputs in training and in inference, or it cannot be "
            "validated. Return the same in both modes: a loss can tap an auxiliary head by its "
            "layer's name. Received: {} in training and {} in inference".format(*described)
        )


def _reads_alike(trained: TapInfo, inferred: TapInfo, in_graph: TapInfo) -> bool:
    # A softmax or sigmoid that only inference applies is undone, where the graph shows it.
    undone = trained.head is Head.LINEAR and in_graph.head in (Head.SOFTMAX, Head.SIGMOID)
    same_head = undone or trained.head in (Head.UNKNOWN, inferred.head)
    return same_head and (trained.name, trained.shape) == (inferred.name, inferred.shape)
