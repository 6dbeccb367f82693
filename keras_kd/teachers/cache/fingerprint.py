"""Fingerprint a traced teacher: its operations, and all the state that they read."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_kd.common.graphs import operation_types
from keras_kd.common.trace_cache import TraceCache
from keras_kd.common.types import Tensor, Trace
from keras_kd.teachers.base import UnsafeToCache

# Stateful operations that only read, or only hold other operations.
_HARMLESS = {
    "Assert",
    "Case",
    "CudnnRNNV3",  # For the seed of a dropout that Keras never asks it for.
    "If",
    "LookupTableFindV2",
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "StatefulPartitionedCall",
    "VariableShape",
    "While",
}
# These differ between processes or devices without changing what is computed.
_INCIDENTAL = {"config_proto", "executor_type", "shared_name", "token"}


class GraphFingerprint:
    """Gives a fingerprint that changes whenever the traced function's results could.

    Raises:
        UnsafeToCache: If the function is random, writes state, or reads state that is hidden.
    """

    def __init__(self, traced: Trace) -> None:
        for kind in operation_types(traced.graph):
            if kind not in _HARMLESS and traced.graph.op_def_for_type(kind).is_stateful:
                raise UnsafeToCache(f"the teacher is random or keeps state ({kind})")
        self._program = program_digest(traced.graph)
        self.nbytes = sum(x.shape.num_elements() * x.dtype.size for x in traced.variables)
        self._readers = _state_readers(traced)
        self._compiled_state = TraceCache(lambda _: self._state())

    def __call__(self, often: bool) -> str:
        """With `often`, pays for one trace to make each later call cheaper."""
        state = self._compiled_state(None) if often else self._state()
        return hashlib.sha256(self._program + state.numpy().tobytes()).hexdigest()[:32]

    def _state(self) -> Tensor:
        digests = [tf.fingerprint(tf.expand_dims(read(), 0)) for read in self._readers]
        return tf.concat([tf.zeros((1, 8), tf.uint8), *digests], axis=0)


def state_digest(weights: Sequence[Any]) -> bytes:
    return b"".join(tf.fingerprint(tf.expand_dims(x, 0)).numpy().tobytes() for x in weights)


def _state_readers(traced: Any) -> list[Callable[[], Tensor]]:
    variables = {}
    for variable in traced.variables:
        for copy in getattr(variable, "values", [variable]):  # One on each device, if mirrored.
            variables[id(copy.handle)] = copy
    readers = []
    for outside, inside in traced.graph.captures:
        if id(outside) in variables:
            readers.append(variables[id(outside)].read_value)
        elif outside.dtype == tf.resource:
            readers.append(_table_reader(outside, inside))
        else:
            readers.append(lambda constant=outside: constant)
    return readers


def _table_reader(handle: Tensor, inside: Tensor) -> Callable[[], Tensor]:
    """Reads a vocabulary, in a way that does not depend on the order of its entries."""
    lookups = [op for op in inside.consumers() if op.type == "LookupTableFindV2"]
    if not lookups:
        raise UnsafeToCache("the teacher reads state that cannot be inspected")
    types = {"Tkeys": lookups[0].get_attr("Tin"), "Tvalues": lookups[0].get_attr("Tout")}

    def read() -> Tensor:
        entries = tf.raw_ops.LookupTableExportV2(table_handle=handle, **types)
        digests = tf.fingerprint(tf.concat([tf.fingerprint(column) for column in entries], axis=1))
        return tf.reduce_sum(tf.bitcast(digests, tf.int64))

    return read


def program_digest(graph: tf.Graph) -> bytes:
    """Hashes the operations and their wiring, but not the names, which Keras numbers anew."""
    definition = graph.as_graph_def()
    library = {function.signature.name: function for function in definition.library.function}

    def of_function(name: str) -> bytes:
        function = library[name]
        arguments = [argument.name for argument in function.signature.input_arg]
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return of_nodes(function.node_def, arguments, results)

    def of_nodes(nodes: Sequence[Any], arguments: list[str], results: list[str]) -> bytes:
        numbers = {name: i for i, name in enumerate(arguments + [node.name for node in nodes])}

        def wires(names: Iterable[str]) -> bytes:
            ends = [name.partition(":") for name in names if not name.startswith("^")]
            return repr([(numbers[node], port) for node, _, port in ends]).encode()

        digest = hashlib.sha256(wires(results))
        for node in nodes:
            digest.update(node.op.encode() + wires(node.input))
            for key, value in sorted(node.attr.items()):
                if functions := [f.name for f in (value.func, *value.list.func) if f.name]:
                    digest.update(b"".join(map(of_function, functions)))
                elif not key.startswith("_") and key not in _INCIDENTAL:
                    digest.update(key.encode() + value.SerializeToString(deterministic=True))
        return digest.digest()

    return of_nodes(definition.node, [], [tensor.name for tensor in graph.outputs])
