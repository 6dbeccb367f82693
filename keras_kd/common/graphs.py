"""Look into a traced graph."""

import tensorflow as tf


def operation_types(graph: tf.Graph) -> list[str]:
    """Each type of operation in the graph, or in a function that it calls, once."""
    definition = graph.as_graph_def()
    inner = [node for function in definition.library.function for node in function.node_def]
    return list(dict.fromkeys(node.op for node in (*definition.node, *inner)))
