"""How each weight of the decoder starts and how fast it learns, with and without muP."""

import dataclasses
from typing import NamedTuple

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._initializers import Initializer, InitializerSpec, parse_initializer


class DecoderInitializers(NamedTuple):
    tables: Initializer
    qkv: Initializer
    attention_output: Initializer
    ffn_input: Initializer
    ffn_output: Initializer
    head: Initializer
    router: InitializerSpec


def decoder_initializers(config: DecoderConfig) -> DecoderInitializers:
    default = {"name": "truncated_normal", "std": config.initializer_range}
    gate = config.moe and config.moe.gate_initializer
    # Also those that another takes precedence over.
    for each in dataclasses.fields(config):
        if each.name.endswith("initializer") and (spec := getattr(config, each.name)) is not None:
            parse_initializer(each.name, spec)
    parse_initializer("moe.gate_initializer", gate or default)

    def first(*specs: InitializerSpec | None, default_times: float = 1.0, given_times: float = 1.0) -> Initializer:
        spec = next(filter(None, specs), None)
        return parse_initializer("", spec or default, given_times if spec else default_times)

    def scaled(factor: float, *specs: InitializerSpec | None) -> Initializer:
        # Model Zoo's parallel decoder takes a given initializer as it is, and its muP file relies on that.
        return first(*specs, default_times=factor, given_times=1.0 if config.parallel else factor)

    general, output = config.initializer, config.output_layer_initializer
    ffn, ffn_out = config.ffn_initializer, config.ffn_output_layer_initializer
    depth = (2 * config.num_hidden_layers) ** -0.5 if config.mup or not config.parallel else 1.0
    by_hidden, by_filter = config.hidden_growth**-0.5, config.filter_growth**-0.5
    if config.mup or config.parallel:
        attention_output = scaled(depth * by_hidden, output)
        ffn_output = scaled(depth * by_filter, ffn_out, output if config.parallel else None)
    else:
        attention_output = first(output, general, default_times=depth)
        ffn_output = first(ffn_out, output, ffn if general else None, general, default_times=depth)
    return DecoderInitializers(
        tables=first(config.embedding_initializer),
        qkv=scaled(by_hidden, general),
        attention_output=attention_output,
        ffn_input=scaled(by_hidden, ffn, output if config.parallel else general),
        ffn_output=ffn_output,
        head=first({"name": "normal", "std": config.initializer_range}),
        router=general or gate or default,
    )


def lr_adjustment_groups(config: DecoderConfig) -> dict[str, tuple[list[str], float]]:
    groups: dict[str, tuple[list[str], float]] = {}
    if config.mup or config.parallel:
        # As in Model Zoo 2.4, no expert matches a feed-forward group.
        groups["decoder_attention"] = ["*decoder*attn*dense*weight"], 1 / config.hidden_growth
        groups["decoder_input_ffn"] = ["*decoder*ffn.ffn.[!1]*weight"], 1 / config.hidden_growth
        groups["decoder_output_ffn"] = ["*decoder*ffn.ffn.[1]*weight"], 1 / config.filter_growth
    groups["embedding"] = ["*embedding*weight"], 1.0
    if not config.parallel:
        experts = ["*decoder*linear*expert_weights"] if config.mup else []
        groups["decoder_kernel"] = ["*decoder*dense*weight", "*decoder*linear*weight", *experts], 1.0
    return groups
