"""Fill a student that the user built."""

import keras

from keras_kd.common.types import Tree
from keras_kd.students import hub
from keras_kd.students.graph import ChannelGraph
from keras_kd.students.matching import match_layers
from keras_kd.students.report import describe_cut
from keras_kd.students.study import Study, check_model


def inherit(
    teacher: keras.Model, student: keras.Model, x: Tree, *, verbose: bool = True
) -> keras.Model:
    """Starts a narrower or shallower `student` from its teacher's weights, in place.

    Each layer gets the channels that matter most on `x`, and is refitted by least squares to give
    the teacher's outputs. A shallower student gets the blocks that matter most.

    Args:
        teacher: Any Keras model, subclassed ones too. It is not changed.
        student: One with the teacher's inputs and outputs, and some or all of its layers in their
            order, with at most as many channels. The layers' names need not be the same.
        x: Real inputs, as arrays or any Keras data source. At most 2,048 rows are read.
        verbose: Whether to show progress, and to print what was cut.

    Returns:
        `student`.

    Example:

    ```python
    kd.inherit(teacher, student, x)
    distiller = kd.Distiller(teacher, student)
    distiller.compile("adam", loss)
    distiller.fit(x, y)
    ```
    """
    check_model("teacher", teacher)
    check_model("student", student)
    study = Study.of(teacher, x, verbose)
    graph = ChannelGraph(student, study.row)
    _check_student(study.graph, graph)
    pairs = match_layers(study.graph, graph, study.importance)
    before = student.get_weights()
    try:
        study.fill(graph, pairs)
    except BaseException:
        student.set_weights(before)
        raise
    if verbose:
        print(describe_cut(study.graph, graph, pairs))
    return student


def _check_student(teacher: ChannelGraph, student: ChannelGraph) -> None:
    theirs = {id(weight) for weight in teacher.model.weights}
    if shared := [weight.path for weight in student.model.weights if id(weight) in theirs]:
        raise ValueError(
            "`student` must share no weight with the teacher, which would change too. Give it its "
            f"own copy of the layer. Received: both have '{shared[0]}'"
        )
    shapes = [[tuple(x.shape[1:]) for x in graph.outputs] for graph in (teacher, student)]
    if shapes[0] != shapes[1] and not hub.is_backbone(teacher.model):
        raise ValueError(
            f"`student` must have outputs of the teacher's shapes, {shapes[0]}. "
            f"Received: {shapes[1]}"
        )
