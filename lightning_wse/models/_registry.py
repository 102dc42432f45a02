"""What the `model` section of a Model Zoo file may hold, beside the arguments of its class."""

from lightning_wse.models._zoo_models import Gpt2Model, GptjModel, MptModel

_SEQUENTIAL = (
    "bloom",
    "btlm",
    "gemma2",
    "gpt2",
    "gpt3",
    "jais",
    "llama",
    "mistral",
    "mixtral",
    "santacoder",
    "starcoder",
)

# As in Model Zoo, a name selects a class and brings no defaults of its own. Model Zoo has no `mpt`.
MODELS: dict[str, type] = {
    **dict.fromkeys(_SEQUENTIAL, Gpt2Model),
    **dict.fromkeys(("falcon", "gpt-neox", "gptj"), GptjModel),
    "mpt": MptModel,
}

ALIASES: dict[str, str] = {"embd_pdrop": "embedding_dropout_rate", "residual_dropout_rate": "dropout_rate"}

# These steer the wafer's compiler, and have no effect on the mathematics.
IGNORED: frozenset[str] = frozenset(
    {"attention_kernel", "boundary_casting", "fold_rope_consts", "fp16_type", "mixed_precision"}
)
