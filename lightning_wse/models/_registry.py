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
DECODERS: dict[str, type] = {
    **dict.fromkeys(_SEQUENTIAL, Gpt2Model),
    **dict.fromkeys(("falcon", "gpt-neox", "gptj"), GptjModel),
    "mpt": MptModel,
}

# By path, since the families that hold a decoder import this module.
OTHERS: dict[str, str] = {
    "bert": "lightning_wse.models._encoders._bert:BertForPretraining",
    "bert/classifier": "lightning_wse.models._encoders._heads:BertForSequenceClassification",
    "bert/token_classifier": "lightning_wse.models._encoders._heads:BertForTokenClassification",
    "bert/question_answering": "lightning_wse.models._encoders._heads:BertForQuestionAnswering",
    "bert/extractive_summarization": "lightning_wse.models._encoders._heads:BertForSummarization",
    "esm2": "lightning_wse.models._encoders._esm2:Esm2ForPretraining",
    "esm2/classification": "lightning_wse.models._encoders._esm2:Esm2ForSequenceClassification",
    "dpr": "lightning_wse.models._encoders._dpr:DPRModel",
    "t5": "lightning_wse.models._seq2seq._t5:T5ForConditionalGeneration",
    "transformer": "lightning_wse.models._seq2seq._t5:T5ForConditionalGeneration",
    "dpo": "lightning_wse.models._dpo:DPOModel",
    "vision_transformer": "lightning_wse.models._vision._vit:ViTForClassification",
    "dit": "lightning_wse.models._diffusion._dit:DiT",
    "unet": "lightning_wse.models._segmentation._unet:UNet",
    "llava": "lightning_wse.models._multimodal._llava:LlavaModel",
    "multimodal_simple": "lightning_wse.models._multimodal._simple:MultimodalSimpleModel",
}

ALIASES: dict[str, str] = {"embd_pdrop": "embedding_dropout_rate", "residual_dropout_rate": "dropout_rate"}

# These steer the wafer's compiler, and have no effect on the mathematics.
IGNORED: frozenset[str] = frozenset(
    {"attention_kernel", "boundary_casting", "fold_rope_consts", "fp16_type", "mixed_precision"}
)
