"""How each weight of the encoder-decoder starts and how fast it learns, with and without muP."""

from typing import NamedTuple

from lightning_wse.models._initializers import Initializer, InitializerSpec, parse_initializer
from lightning_wse.models._seq2seq._config import Side, T5Config


class Fills(NamedTuple):
    tables: Initializer
    # Queries start smaller by the root of `d_kv`.
    attention: Initializer
    attention_output: Initializer
    ffn_input: Initializer
    ffn_output: Initializer
    # The position biases and an untied head.
    others: Initializer


def fills_of(config: T5Config, side: Side) -> Fills:
    def fill(spec: InitializerSpec, factor: float = 1.0) -> Initializer:
        return parse_initializer("", spec, config.initializer_factor * factor)

    tables: InitializerSpec
    attention: InitializerSpec
    narrow: InitializerSpec
    wide: InitializerSpec
    if config.use_transformer_initialization:
        tables = {"name": "truncated_normal", "std": 1.0}
        attention = {"name": "variance_scaling", "scale": 1 / 9, "mode": "fan_avg", "distribution": "uniform"}
        narrow = wide = "xavier_uniform"
    else:
        tables = {"name": "normal", "std": 1.0}
        attention = narrow = {"name": "normal", "std": config.d_model**-0.5}
        wide = {"name": "normal", "std": config.d_ff**-0.5}
    # Model Zoo multiplies by the depth where other models divide by its root, and its muP file was tuned that way.
    depth = 2 * side.layers if config.mup else 1
    return Fills(
        tables=fill(tables, config.d_model**-0.5 if config.mup else 1.0),
        attention=fill(attention),
        attention_output=fill(attention, depth),
        ffn_input=fill(narrow),
        ffn_output=fill(wide, depth),
        others=fill(narrow),
    )


def lr_adjustment_groups(config: T5Config) -> dict[str, tuple[list[str], float]]:
    if config.mup_base_d_ff is None:
        return {}
    root = config.growth**-0.5
    groups = {"embedding": (["*embedding*weight", "*lm_head*weight"], root)}
    for stack in ("encoder", "decoder"):
        groups[f"{stack}_qkv_projection"] = [f"*{stack}.layers.*.proj_[qkv]_dense_layer*weight"], root
        groups[f"{stack}_output_projection"] = [f"*{stack}.layers.*.proj_output_dense_layer*weight"], root
        groups[f"{stack}_input_ffn"] = [f"*{stack}.layers.*.ffn.ffn.0.*weight"], 1 / config.growth
        groups[f"{stack}_output_ffn"] = [f"*{stack}.layers.*.ffn.ffn.1.*weight"], config.mup_base_d_ff / config.d_ff
    return groups
