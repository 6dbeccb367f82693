"""The CIFAR ResNets of He et al. (2016), with named layers to tap."""

import keras
from keras import layers

# The two ends of each stage, for FSP.
FLOWS = [("stem", "stage1"), ("stage2_start", "stage2"), ("stage3_start", "stage3")]


def resnet(depth: int, width: int = 1, classes: int = 100) -> keras.Model:
    """ResNet-`depth` with `width` times the channels, for images of 32 x 32 in 0..255.

    The taps are `stem` and, for each of the three stages, `stage1_start` (after its first
    block's first convolution), `stage1_sum` (before its last ReLU) and `stage1` (after it); and
    then `pooled`.
    """
    if depth < 8 or (depth - 2) % 6:
        raise ValueError(f"`depth` must be one of 8, 14, 20, 26, ... Received: depth={depth}")
    blocks = (depth - 2) // 6
    images = keras.Input((32, 32, 3), name="images")
    x = layers.Rescaling(1 / 64, offset=-2)(images)
    x = layers.ReLU(name="stem")(_convolution(x, 16 * min(width, 2)))
    for stage in 1, 2, 3:
        channels = 8 * width * 2**stage
        for block in range(blocks):
            first, last, name = block == 0, block == blocks - 1, f"stage{stage}"
            stride = 2 if first and stage > 1 else 1
            y = _convolution(x, channels, stride=stride)
            y = _convolution(layers.ReLU(name=f"{name}_start" if first else None)(y), channels)
            if stride > 1 or x.shape[-1] != channels:
                x = _convolution(x, channels, size=1, stride=stride)
            x = layers.Add(name=f"{name}_sum" if last else None)([y, x])
            x = layers.ReLU(name=name if last else None)(x)
    logits = layers.Dense(classes, name="logits")(layers.GlobalAveragePooling2D(name="pooled")(x))
    return keras.Model(images, logits, name=f"resnet{depth}x{width}")


def _convolution(
    x: keras.KerasTensor, channels: int, size: int = 3, stride: int = 1
) -> keras.KerasTensor:
    convolution = layers.Conv2D(
        channels, size, stride, padding="same", use_bias=False, kernel_initializer="he_normal"
    )
    return layers.BatchNormalization(momentum=0.9)(convolution(x))
