"""KerasHub's models, whose sizes only their config can set."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from keras_kd.common.interception import class_of
from keras_kd.students.configs import unfrozen

type Key = tuple[str, int | None]  # A config's entry, and the place in it if it is a list.


class Setting(NamedTuple):
    """Entries of a config that shrink in proportion."""

    keys: tuple[Key, ...]  # The first sets the steps: of one head, one block, or eight channels.
    layers: str  # Matches the paths of those that it sizes. For depth, its group is the block.
    is_depth: bool = False
    step: int = 1


_MLP = r".*(feedforward_(intermediate|gate)_dense|mlp/dense_1)$"
_BLOCK = r"(?:.*/)?(transformer_(?:layer|block)_\d+)/"
_TRANSFORMERS = {
    f"{name}Backbone"
    for name in ("Bert", "DistilBert", "Roberta", "GPT2", "Llama", "Mistral", "Qwen", "ViT")
}


def is_hub_model(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.Model) and hasattr(layer, "from_preset")


def is_task(layer: keras.Layer) -> bool:
    return is_hub_model(layer) and hasattr(layer, "preprocess_samples")


def is_backbone(layer: keras.Layer) -> bool:
    return is_hub_model(layer) and not is_task(layer)


def settings_of(layer: keras.Layer) -> list[Setting]:
    """For a backbone or a transformer block that is known. For any other layer, none."""
    names = {kind.__name__ for kind in class_of(layer).__mro__}
    if is_hub_model(layer) and "ResNetBackbone" in names:
        return list(_of_resnet(layer.get_config()))
    if is_hub_model(layer) and names & _TRANSFORMERS:
        return list(_of_transformer(layer.get_config()))
    name = keras.saving.get_registered_name(class_of(layer))
    if name in ("keras_hub>TransformerEncoder", "keras_hub>TransformerDecoder"):
        return [Setting((("intermediate_dim", None),), _MLP, step=8)]
    return []


def value_of(layer: keras.Layer, key: Key) -> int:
    name, index = key
    return getattr(layer, name) if index is None else getattr(layer, name)[index]


def block_name(setting: Setting, path: str) -> str | None:
    found = re.match(setting.layers, f"{path}/")
    return found and found[1]


def with_config(layer: keras.Layer, changes: Mapping[Key, int]) -> keras.Layer:
    """A new backbone or block like this one, with other sizes and new weights."""
    config = layer.get_config()
    for name in inspect.signature(class_of(layer).__init__).parameters.keys() - config.keys():
        if isinstance(getattr(layer, name, None), bool | str):  # Such as `tie_word_embeddings`.
            config[name] = getattr(layer, name)
    for (name, index), value in changes.items():
        config[name] = (
            value if index is None else [*config[name][:index], value, *config[name][index + 1 :]]
        )
    return class_of(layer).from_config(unfrozen(config))


def with_backbone(task: keras.Model, backbone: keras.Model) -> keras.Model:
    """A new task like this one, with the same preprocessor."""
    parts = {"backbone": backbone, "preprocessor": task.preprocessor}
    return class_of(task).from_config(task.get_config() | parts)


def _of_transformer(config: Mapping[str, Any]) -> Iterator[Setting]:
    def keys(*names: str) -> tuple[Key, ...]:
        return tuple((name, None) for name in names if name in config)

    yield Setting(keys("intermediate_dim", "mlp_dim"), _MLP, step=8)
    heads = keys("num_key_value_heads", "num_query_heads", "num_heads", "hidden_dim")
    yield Setting(heads, f"(?!{_MLP})")
    yield Setting(keys("num_layers"), _BLOCK, is_depth=True)


def _of_resnet(config: Mapping[str, Any]) -> Iterator[Setting]:
    for index in range(len(config["stackwise_num_filters"])):
        if index:  # KerasHub insists on 64 filters in the first stack.
            yield Setting((("stackwise_num_filters", index),), f"stack{index}_", step=8)
        yield Setting(
            (("stackwise_num_blocks", index),), rf"(stack{index}_block\d+)_", is_depth=True
        )
