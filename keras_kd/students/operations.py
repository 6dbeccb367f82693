"""How channels pass through the TensorFlow operations between a model's layers."""

import math
import string
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_kd.common.types import Tensor
from keras_kd.students.channels import PINNED, Axes, Axis, Broadcast, Ties

# From an operation and the axes of its inputs to those of its outputs.
type OperationRule = Callable[[Ties, tf.Operation, Sequence[Axes]], list[Axes]]

_ELEMENTWISE = """
    Abs Add AddN AddV2 BiasAdd BroadcastTo Cast ClipByValue Cos DivNoNan Elu EnsureShape Equal Erf
    Erfc Exp Expm1 Floor Greater GreaterEqual Identity IsFinite IsInf IsNan LeakyRelu Less LessEqual
    Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow
    ReadVariableOp RealDiv Reciprocal Relu Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Sin Softplus
    Softsign Sqrt Square SquaredDifference StopGradient Sub Tanh ZerosLike
""".split()  # noqa: SIM905
_RESIZING = """
    AvgPool AvgPool3D MaxPool MaxPool3D MirrorPad Pad PadV2 ResizeArea ResizeBicubic ResizeBilinear
    ResizeNearestNeighbor Slice Split SplitV
""".split()  # noqa: SIM905
_PRODUCTS = ("BatchMatMulV2", "BatchMatMulV3", "Einsum", "MatMul")
_CONVOLUTIONS = ("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
SHAPE_ONLY = ("Assert", "Rank", "Shape", "ShapeN", "Size")
# These are told a size, which in a Functional model is a number that the user wrote.
SOURCES = ("BroadcastTo", "Const", "Fill", "Tile")  # They can make an axis of any size.
TOLD_SIZES = ("BroadcastTo", "Const", "EnsureShape", "Reshape", "Slice")


class DependsOnData(Exception):
    """An argument that says where the channels go is no constant."""


def blank(tensor: Tensor) -> Axes:
    return (None,) * (tensor.shape.rank or 0)


def contract(
    ties: Ties, equation: str, shapes: Sequence[Sequence[int]], operands: Sequence[Axes]
) -> tuple[dict[str, Axis], dict[str, int], str]:
    """Ties an einsum's operands. Returns each letter's axis and size, and the result's letters."""
    *inputs, result = _spelt_out(equation, [len(shape) for shape in shapes])
    sizes: dict[str, int] = {}
    found: dict[str, list[Axis]] = {}
    for letters, shape, axes in zip(inputs, shapes, operands, strict=True):
        for letter, size, axis in zip(letters, shape, axes, strict=True):
            sizes[letter] = max(sizes.get(letter, 1), size or 1)
            found.setdefault(letter, []).extend([] if size == 1 else [axis])
    return {key: ties.tie(*own) if own else None for key, own in found.items()}, sizes, result


def multiply_adds(
    ties: Ties, op: tf.Operation, inputs: Sequence[Axes]
) -> tuple[int, Sequence[Axis]]:
    """An operation's count, and the axes to whose sizes that is proportional."""
    if op.type in _PRODUCTS:
        axes, sizes, _ = contract(ties, _equation(op), [x.shape for x in op.inputs], inputs)
        return math.prod(sizes.values()), list(axes.values())
    if op.type in _CONVOLUTIONS:
        positions = (op.outputs[0].shape.num_elements() or 0) // _output_channels(op)
        return positions * op.inputs[1].shape.num_elements(), []
    return 0, []


def _output_channels(op: tf.Operation) -> int:
    kernel = op.inputs[1].shape
    return kernel[-1] * (kernel[-2] if op.type.startswith("Depthwise") else 1)


def _elementwise(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    data = list(zip(op.inputs, inputs, strict=True))[: 1 if op.type == "BroadcastTo" else None]
    axes = []
    for place, size in zip(range(-op.outputs[0].shape.rank, 0), op.outputs[0].shape, strict=True):
        met = [own[place] for x, own in data if -place <= len(own) and x.shape[place] != 1]
        axes.append(None if size == 1 else ties.tie(*met))
    return [tuple(axes)]


def _reshape(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    old, new = op.inputs[0].shape, op.outputs[0].shape
    axes: list[Axis] = [None] * len(new)
    sources, targets = ([i for i, size in enumerate(x) if size != 1] for x in (old, new))
    while sources:
        # The shortest runs of old and new axes that hold the same values.
        before, after = [sources.pop(0)], [targets.pop(0)]
        while gap := math.prod(old[i] for i in before) - math.prod(new[i] for i in after):
            after.append(targets.pop(0)) if gap > 0 else before.append(sources.pop(0))
        run = [inputs[0][i] for i in before]
        regrouped = _regrouped(ties, run, [old[i] for i in before], [new[i] for i in after])
        for place, axis in zip(after, regrouped, strict=True):
            axes[place] = axis
    return [tuple(axes)]


def _regrouped(ties: Ties, axes: list[Axis], old: list[int], new: list[int]) -> list[Axis]:
    """Follows the last axis of channels in a run, if it ends up along one axis."""
    result: list[Axis] = [None] * len(new)
    if all(axis is Broadcast.AXIS for axis in axes):
        return [Broadcast.AXIS] * len(new)
    found = [(i, axis) for i, axis in enumerate(axes) if isinstance(axis, np.ndarray)]
    if not found:
        return result
    *others, (place, axis) = found
    ties.pin(*(other for _, other in others))
    spread = np.broadcast_to(axis.reshape(-1, *[1] * (len(old) - place - 1)), old).reshape(new)
    for target, size in enumerate(new):
        lines = np.moveaxis(spread, target, 0).reshape(size, -1)
        if (lines == lines[:, :1]).all():
            result[target] = lines[:, 0].copy()
            return result
    ties.pin(axis)
    return result


def _filled(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    """TensorFlow makes a constant of `zeros_like` and its kin, where it knows the shape."""
    (output,) = op.outputs
    values = np.ravel(tf.get_static_value(output) if op.type == "Const" else 0)
    return [
        (Broadcast.AXIS,) * output.shape.rank if (values == values[:1]).all() else blank(output)
    ]


def _transpose(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    return [tuple(inputs[0][place] for place in _constant(op, 1))]


def _concatenate(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    (along,), parts = _constant(op, -1) % len(inputs[0]), inputs[:-1]
    axes = [
        ties.tie(*column) if i != along else None
        for i, column in enumerate(zip(*parts, strict=True))
    ]
    if any(isinstance(part[along], np.ndarray) for part in parts):
        pieces = [
            own if isinstance(own := part[along], np.ndarray) else np.full(x.shape[along], PINNED)
            for x, part in zip(op.inputs, parts, strict=False)
        ]
        axes[along] = np.concatenate(pieces)
    return [tuple(axes)]


def _stack(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    axes = [ties.tie(*column) for column in zip(*inputs, strict=True)]
    axes.insert(op.get_attr("axis") % (len(axes) + 1), None)
    return [tuple(axes)]


def _unstack(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    axes = list(inputs[0])
    ties.pin(axes.pop(op.get_attr("axis")))
    return [tuple(axes)] * len(op.outputs)


def _reduce(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    gone = set(_constant(op, 1) % max(len(inputs[0]), 1))
    kept = [i for i in range(len(inputs[0])) if i not in gone or op.get_attr("keep_dims")]
    return [tuple(None if i in gone else inputs[0][i] for i in kept)]


def _reverse(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    ties.pin(*(inputs[0][place] for place in _constant(op, 1)))
    return [inputs[0]]


def _softmax(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    ties.pin(inputs[0][-1])
    return [inputs[0]]


def _resize(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    """Pooling, padding and the like, which leave an axis alone if they leave its size."""
    index = 1 if op.type == "Split" else 0
    window = op.get_attr("ksize") if "Pool" in op.type else [1] * len(inputs[index])

    def passed(axis: Axis, old: int, new: int, pooled: int) -> Axis:
        return axis if old == new and pooled == 1 else ties.tie(axis, None)

    old = op.inputs[index].shape
    return [tuple(map(passed, inputs[index], old, x.shape, window)) for x in op.outputs]


def _strided_slice(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    def marked(mask: str, index: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> index & 1)

    strides, old = _constant(op, 3), list(zip(inputs[0], op.inputs[0].shape, strict=True))
    axes: list[Axis] = []
    for index, stride in enumerate(strides):
        if marked("ellipsis", index):
            later = sum(not marked("new_axis", i) for i in range(index + 1, len(strides)))
            axes += [old.pop(0)[0] for _ in range(len(old) - later)]
        elif marked("new_axis", index):
            axes.append(None)
        elif marked("shrink_axis", index):
            ties.pin(old.pop(0)[0])
        else:
            axis, size = old.pop(0)
            whole = stride == 1 and size == op.outputs[0].shape[len(axes)]
            axes.append(axis if whole else ties.tie(axis, None))
    return [(*axes, *(axis for axis, _ in old))]


def _gather(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    (along,), shared = _constant(op, 2) % len(inputs[0]), op.get_attr("batch_dims")
    values, indices = inputs[:2]
    ties.pin(values[along], *indices[shared:])
    batch = map(ties.tie, values[:shared], indices[:shared])
    return [(*batch, *values[shared:along], *[None] * len(indices[shared:]), *values[along + 1 :])]


def _tile(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    def tiled(axis: Axis, old: int, new: int) -> Axis:
        if isinstance(axis, np.ndarray):
            return np.tile(axis, new // old)
        return Broadcast.AXIS if old == 1 < new else axis

    return [tuple(map(tiled, inputs[0], op.inputs[0].shape, op.outputs[0].shape))]


def _product(ties: Ties, op: tf.Operation, inputs: Sequence[Axes]) -> list[Axes]:
    axes, _, result = contract(ties, _equation(op), [x.shape for x in op.inputs], inputs)
    return [tuple(axes[letter] for letter in result)]


def _equation(op: tf.Operation) -> str:
    if op.type == "Einsum":
        return op.get_attr("equation").decode()
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    first, second = map(op.get_attr, flags)
    return f"...{'ji' if first else 'ij'},...{'kj' if second else 'jk'}->...ik"


def _spelt_out(equation: str, ranks: Sequence[int]) -> list[str]:
    """The letters of each operand and of the result, with letters in place of an ellipsis."""
    parts = equation.replace(" ", "").replace("->", ",").split(",")
    hidden = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=False)]
    spare = "".join(x for x in string.ascii_letters if x not in equation)
    return [
        x.replace("...", spare[len(spare) - n :])
        for x, n in zip(parts, [*hidden, max(hidden)], strict=True)
    ]


def _constant(op: tf.Operation, index: int) -> np.ndarray:
    if (value := tf.get_static_value(op.inputs[index])) is None:
        raise DependsOnData
    return np.ravel(value)


OPERATION_RULES: dict[str, OperationRule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_RESIZING, _resize),
    **dict.fromkeys(_PRODUCTS, _product),
    **dict.fromkeys(["All", "Any", "Max", "Mean", "Min", "Prod", "Sum"], _reduce),
    **dict.fromkeys(["ExpandDims", "Reshape", "Squeeze"], _reshape),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _softmax),
    "ConcatV2": _concatenate,
    "Const": _filled,
    "Fill": _filled,
    "GatherV2": _gather,
    "IdentityN": lambda ties, op, inputs: list(inputs),
    "Pack": _stack,
    "ReverseV2": _reverse,
    "StridedSlice": _strided_slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unpack": _unstack,
}
