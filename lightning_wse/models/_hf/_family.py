"""What it takes to describe one of transformers' decoder families."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from lightning_wse.models._config import DecoderConfig
from lightning_wse.models._keys import Keys

# Our names for transformers' activations. On the way back, the first one wins.
ACTIVATIONS = {
    **{name: name for name in ("gelu", "gelu_new", "quick_gelu", "relu", "silu", "relu6", "leaky_relu")},
    **{name: name for name in ("mish", "tanh", "sigmoid", "linear")},
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh", "gelu_accurate"), "gelu_fast"),
    "gelu_python": "gelu",
    "swish": "silu",
    "relu2": "squared_relu",
}
_GATES = {"silu": "swiglu", "gelu": "geglu", "relu": "reglu", "linear": "liglu"}
_GATES |= dict.fromkeys(("gelu_new", "gelu_fast"), "geglu_tanh")
GATED_ACTIVATIONS = {"silu": "swiglu", "gelu_pytorch_tanh": "geglu_tanh"}
GATED_ACTIVATIONS |= {theirs: _GATES[ours] for theirs, ours in ACTIVATIONS.items() if ours in _GATES}

TABLE = "embedding_layer.word_embeddings"
POSITIONS = "embedding_layer.position_embeddings.embed"
QKV = tuple(f"self_attn.proj_{each}_dense_layer" for each in "qkv")
OUT = "self_attn.proj_output_dense_layer"
UP, GATE, DOWN = "ffn.ffn.0.linear_layer", "ffn.ffn.0.linear_layer_for_glu", "ffn.ffn.1.linear_layer"
BIASES = ("use_projection_bias_in_attention", "use_ffn_bias_in_attention", "use_ffn_bias")


class Layout(NamedTuple):
    """Their name for each of our layers. Layers that share a name are stored as one."""

    base: str
    blocks: str
    outer: Mapping[str, str]  # Under `base`, like `blocks`.
    inner: Mapping[str, str]
    head: str = "lm_head"
    # Whether each key and value head lies with its queries, and not after all queries.
    by_group: bool = False
    # Whether the weights in the blocks are `[in, out]`.
    transposed: bool = False
    # Whether rotary pairs are the two halves of a head, and not neighbours.
    half_split: bool = True
    # Whether a norm multiplies by 1 plus its weight.
    norm_offset: bool = False


class Family:
    """``write`` only proposes: reading its result back shows what the family cannot express."""

    model_type: ClassVar[str]
    architecture: ClassVar[str]
    # Their key for each of ours that means the same. If they have one for several, the last is written.
    same: ClassVar[Mapping[str, str]]
    # Our keys that they have no say in, and theirs that we have none in.
    ours_fixed: ClassVar[Mapping[str, Any]] = {}
    theirs_fixed: ClassVar[Mapping[str, Any]] = {}
    activation_key: ClassVar[str | None] = None
    activations: ClassVar[Mapping[str, str]] = ACTIVATIONS

    def layout(self, ours: DecoderConfig) -> Layout:
        raise NotImplementedError

    def _read(self, theirs: Any) -> Keys:
        return {}

    def _write(self, ours: DecoderConfig) -> Keys:
        return {}

    def read(self, theirs: Any) -> Keys:
        for key, expected in self.theirs_fixed.items():
            value = theirs
            for name in key.split("."):
                value = getattr(value, name, expected)
            if (value or False) != (expected or False):
                raise ValueError(f"the native decoder cannot express {key}={value!r}.")
        keys = {key: getattr(theirs, name) for key, name in self._shared.items()} | dict(self.ours_fixed)
        if self.activation_key is not None:
            if (activation := getattr(theirs, self.activation_key)) not in self.activations:
                raise ValueError(f"the native decoder cannot express {self.activation_key}={activation!r}.")
            keys["nonlinearity"] = self.activations[activation]
        return keys | self._read(theirs)

    def write(self, ours: DecoderConfig) -> Keys:
        keys = {name: getattr(ours, key) for key, name in self._shared.items()}
        # transformers checks types, and a recipe may say 0 for 0.0.
        keys = {name: float(value) if "drop" in name else value for name, value in keys.items()}
        wanted = "silu" if ours.nonlinearity == "swish" else ours.nonlinearity
        if self.activation_key is not None and (names := [k for k, v in self.activations.items() if v == wanted]):
            keys[self.activation_key] = names[0]
        return {"model_type": self.model_type, **keys, **self._write(ours)}

    @property
    def _shared(self) -> dict[str, str]:
        everywhere = {name: name for name in ("vocab_size", "initializer_range")}
        return {**everywhere, "share_embedding_weights": "tie_word_embeddings", **self.same}


def grouped(groups: int, heads: int) -> Keys:
    if groups == heads:
        return {}
    return {"attention_module": "multiquery_attention", "extra_attention_params": {"num_kv_groups": groups}}


def attention_scale(ours: DecoderConfig, layer: int = 0) -> float:
    """The whole factor on a block's scores."""
    scale = ours.attention_logits_alpha / (layer + 1 if ours.scale_qk_dot_by_layer_idx else 1)
    if ours.attention_type == "scaled_dot_product":
        scale *= ours.head_size ** (-1.0 if ours.scale_qk_dot_by_d else -0.5)
    return scale
