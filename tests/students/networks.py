"""Networks that are written once for any width, and an independent count of their cost."""

import math

import keras
import numpy as np
import tensorflow as tf
from helpers import CLASSES, integers, normal
from keras import layers, ops

IMAGES, SEQUENCES, ROWS = normal(256, 8, 8, 3), normal(256, 6, 3), normal(256, 6)
TOKENS = ((1 + integers(30, 256, 6)) * (np.arange(6) < 2 + integers(5, 256, 1))).astype("int32")


def functional(x, body):
    inputs = keras.Input(x.shape[1:], dtype=x.dtype.name, name="data")
    hidden = body(inputs)
    if len(hidden.shape) > 2:
        hidden = ops.mean(hidden, axis=list(range(1, len(hidden.shape) - 1)))
    return keras.Model(inputs, layers.Dense(CLASSES, name="head")(hidden), name="network")


def conv(width, size=3, *args, **options):
    return layers.Conv2D(width, size, *args, **{"padding": "same"} | options)


def stack(x, *parts):
    for part in parts:
        x = part(x)
    return x


def normalised(x, width, size=3, *args):
    return stack(x, conv(width, size, *args, use_bias=False), layers.BatchNormalization())


def residual(x, n):
    x = layers.ReLU()(normalised(x, n))
    x = layers.ReLU()(x + normalised(layers.ReLU()(normalised(x, n)), n))
    return layers.Add()(
        [normalised(x, n, 1, 2), normalised(layers.ReLU()(normalised(x, n, 3, 2)), n)]
    )


def gated(x, n):
    x = conv(n, activation="silu")(x)
    squeezed = layers.Reshape((1, 1, n))(layers.GlobalAveragePooling2D()(x))
    return layers.Multiply()(
        [x, stack(squeezed, conv(n, 1, activation="relu"), conv(n, 1, activation="sigmoid"))]
    )


def concatenated(x, n):
    for _ in range(2):
        x = layers.Concatenate()([x, conv(n, activation="relu")(x)])
    return conv(n, 1, activation="relu")(layers.BatchNormalization()(x))


def attention(x, n, kind):
    x = layers.Embedding(31, n, mask_zero=True)(x)
    return layers.LayerNormalization()(x + kind(n // 4)(x, x))


def nested(x, n):
    inner = keras.Input((8, 8, n))
    block = keras.Model(inner, inner + conv(n)(conv(n, activation="relu")(inner)), name="block")
    return stack(x, keras.Sequential([conv(n, activation="relu")], name="stem"), block)


# name: (the input, the body for a width of n)
NETWORKS = {
    "dense": (
        ROWS,
        lambda x, n: stack(
            x, layers.Dense(n, "relu"), layers.Dropout(0.1), layers.Dense(n), layers.PReLU()
        ),
    ),
    "einsum": (
        SEQUENCES,
        lambda x, n: stack(
            x,
            layers.EinsumDense("abc,cd->abd", (None, n), "relu", "d"),
            layers.TimeDistributed(layers.Dense(n, "tanh")),
        ),
    ),
    "residual": (IMAGES, residual),
    "gated": (IMAGES, gated),
    "concatenated": (IMAGES, concatenated),
    "flattened": (
        IMAGES,
        lambda x, n: stack(
            x,
            conv(n, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(n, "relu"),
        ),
    ),
    "depthwise": (
        IMAGES,
        lambda x, n: stack(
            x,
            conv(n, 1, activation="relu"),
            layers.DepthwiseConv2D(3, depth_multiplier=2, activation="relu"),
            layers.SeparableConv2D(n, 3, activation="relu"),
            conv(n, groups=n),
        ),
    ),
    "transposed": (
        IMAGES,
        lambda x, n: stack(
            x,
            conv(n, 3, 2, activation="relu"),
            layers.Conv2DTranspose(n, 3, 2, "same", activation="relu"),
            layers.UpSampling2D(),
            conv(n, dilation_rate=2),
        ),
    ),
    "1d and 3d": (
        SEQUENCES,
        lambda x, n: stack(
            x,
            layers.Conv1D(n, 2, activation="relu"),
            layers.Conv1D(n, 3, padding="causal", activation="relu"),
            layers.Reshape((1, 5, 1, n)),
            layers.Conv3D(n, (1, 2, 1)),
        ),
    ),
    "recurrent": (
        TOKENS,
        lambda x, n: stack(
            x,
            layers.Embedding(31, n, mask_zero=True),
            layers.Bidirectional(layers.LSTM(n, return_sequences=True)),
            layers.GRU(n, return_sequences=True),
            layers.SimpleRNN(n),
        ),
    ),
    "attention": (
        TOKENS,
        lambda x, n: attention(x, n, lambda heads: layers.MultiHeadAttention(heads, 4)),
    ),
    "grouped-query attention": (
        TOKENS,
        lambda x, n: attention(x, n, lambda heads: layers.GroupQueryAttention(4, 2 * heads, heads)),
    ),
    "nested": (IMAGES, nested),
}


def network(name, width):
    x, body = NETWORKS[name]
    model = functional(x, lambda inputs: body(inputs, width))
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.ndim == 1 or "embeddings" in weight.name or "bias" in weight.name:
            weight.assign_add(rng.uniform(-0.3, 0.3, weight.shape).astype("float32"))
    return model


def doubled(name, width):
    """A network with twins of all its channels, and the narrow one that it was made from."""
    small, large = network(name, width), network(name, 2 * width)
    for source, target in zip(small.weights, large.weights, strict=True):
        values, layer = source.numpy(), source.path.split("/")[-2]
        for axis, (old, new) in enumerate(zip(source.shape, target.shape, strict=True)):
            if new != old:
                values = values.take(_twins(old, new, width, source.path, axis), axis)
                if _is_summed_over(source, layer, axis):
                    values = values * _shares(old, new, values.ndim, axis)
        target.assign(values)
    return large, small


def _twins(old, new, width, path, axis):
    """Channel i becomes channels 2i and 2i + 1. The image's own three stay single."""
    single = 2 * old - new
    unit = (
        2
        if old == 2 * width
        and ("separable" in path or "depthwise" in path or ("query/" in path and axis == 1))
        else 1
    )
    if path.split("/")[-3:-2] and "grouped_query" in path and old == width // 2:
        unit = 2
    rest = np.arange(single, old).reshape(-1, unit).repeat(2, axis=0)
    return np.r_[:single, rest.ravel()]


def _is_summed_over(weight, layer, axis):
    if "kernel" not in weight.name or "depthwise" in weight.path.split("/")[-1] + layer:
        return False
    if layer in ("query", "key", "value", "attention_output"):
        return axis == 0
    return axis == weight.ndim - (1 if "transpose" in layer else 2)


def _shares(old, new, rank, axis):
    single = 2 * old - new
    shares = np.r_[np.ones(single), np.full(new - single, 0.5)]
    return shares.reshape([-1 if i == axis else 1 for i in range(rank)])


def multiply_adds(model, x):
    """Counted from the products in the TensorFlow graph for one row."""
    row = keras.tree.map_structure(lambda a: a[:1], x)
    graph = (
        tf.function(lambda x: model(x))
        .get_concrete_function(keras.tree.map_structure(tf.constant, row))
        .graph
    )
    total = 0
    for op in graph.get_operations():
        shapes = [x.shape for x in op.inputs]
        if op.type in ("Conv2D", "Conv3D"):
            total += math.prod(op.outputs[0].shape) * math.prod(shapes[1][:-1])
        elif op.type == "DepthwiseConv2dNative":
            total += math.prod(op.outputs[0].shape) * math.prod(shapes[1][:2])
        elif op.type == "Conv2DBackpropInput":
            total += math.prod(shapes[2][:-1]) * math.prod(shapes[1])
        elif op.type in ("MatMul", "BatchMatMulV2"):
            transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
            total += math.prod(op.outputs[0].shape) * shapes[0][-1 - transposed]
        elif op.type == "Einsum":
            operands = op.get_attr("equation").decode().split("->")[0].split(",")
            total += math.prod(
                {
                    c: n
                    for x, s in zip(operands, shapes, strict=True)
                    for c, n in zip(x, s, strict=True)
                }.values()
            )
    return total
