"""The three sections of Model Zoo's preprocessing file."""

import copy
import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_wse._checks import check_at_least, check_counts
from lightning_wse._schema import filled, imported, unknown
from lightning_wse.data import hooks

MAX_SEQ_LENGTH = 2**24
_MOST_OF_A_KIND = 1024
_ZOO_HOOKS = "cerebras.modelzoo.data_preparation.data_preprocessing.hooks"
# The first is the default. Other hooks are for fine-tuning.
_MODES_OF_HOOK = {
    "text_read_hook": ("pretraining", "bert", "t5"),
    "pretraining_image_captions_hook": ("pretraining",),
    "dpo_read_hook": ("dpo",),
    "nlg_read_hook": ("nlg",),
    "dpr_read_hook": ("dpr",),
    "translation_read_hook": ("transformer",),
}
# The first of these keys that is given tells the hook, where none is named.
_HOOK_OF_KEY = {
    "chosen_key": "dpo",
    "rejected_key": "dpo",
    "context_key": "nlg",
    "question_key": "dpr",
    "source_key": "translation",
    "target_key": "translation",
    "multi_turn_key": "chat",
    "prompt_key": "prompt_completion_text",
    "completion_key": "prompt_completion_text",
}
# Modes that have one hook.
_HOOK_OF_MODE = {"dpo": "dpo", "nlg": "nlg", "dpr": "dpr", "transformer": "translation"}
_OF_ENCODERS = ("bert", "dpr", "t5", "transformer")


@dataclass
class Data:
    source: str | list[str] = ""
    type: Literal["local", "huggingface"] = "local"
    # Files whose lines are the translations of the lines of `source`.
    target: str | list[str] = ""
    # Further arguments of `datasets.load_dataset`.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Setup:
    data: Data = field(default_factory=Data)
    mode: Literal["pretraining", "finetuning", "dpo", "nlg", "bert", "dpr", "t5", "transformer", "custom"] | None = None
    token_generator: str | None = None
    output_dir: str = "./output/"
    processes: int | None = None
    image_dir: str | None = None


@dataclass
class Processing:
    huggingface_tokenizer: str | None = None
    custom_tokenizer: str | None = None
    tokenizer_params: dict[str, Any] = field(default_factory=dict)
    eos_id: int | None = None
    pad_id: int | None = None
    read_hook: str | None = None
    read_hook_kwargs: dict[str, Any] = field(default_factory=dict)
    max_seq_length: int = 2048
    min_sequence_len: int = 10
    short_seq_prob: float = 0.0
    use_ftfy: bool = True
    ftfy_normalizer: Literal["NFC", "NFKC", "NFD", "NFKD"] | None = "NFC"
    wikitext_detokenize: bool = False
    seed: int = 0
    shuffle: bool = False
    shuffle_seed: int = 0
    resume_from_checkpoint: bool | None = None
    write_in_batch: bool = False
    read_chunk_size: int = 1024
    write_chunk_size: int = 65536
    inverted_mask: bool = False
    semantic_loss_weight: dict[str, int] = field(default_factory=dict)
    semantic_drop_mask: dict[str, bool] = field(default_factory=dict)
    semantic_attention_mask: dict[str, bool | int] = field(default_factory=dict)
    skip_bad_records: bool = False
    UNSAFE_skip_jsonl_decoding_errors: bool = False


@dataclass
class Truncation:
    max_turn_length: int = 0  # Which is refused: it must be given.
    prompt_truncation_mode: Literal["keep_start", "keep_end"] | None = None
    # Model Zoo's own example spells it so.
    truncation_mode: Literal["keep_start", "keep_end"] | None = None


@dataclass
class Dataset:
    pack_sequences: bool = True
    split_text_to_tokenize: bool = False
    use_vsl: bool = False
    fold_long_doc: bool = True
    training_objective: Literal["fim", "mlm"] | None = None
    fim_rate: float | None = None
    spm_rate: float = 0.5
    fim_prefix_tok: str = "<fim_prefix>"
    fim_middle_tok: str = "<fim_middle>"
    fim_suffix_tok: str = "<fim_suffix>"
    mlm_fraction: float = 0.15
    mlm_with_gather: bool = False
    ignore_index: int = -100
    # ESM-2's tokenizer does not count it as special.
    excluded_tokens: list[str] = field(default_factory=lambda: ["<null_1>"])
    sep_token: str | None = None
    chat_template: str | None = None
    strip_messages: bool = True
    truncate_to_msl: Truncation | None = None
    max_prompt_length: int = 512
    user_role: str = "user"
    assistant_role: str = "assistant"
    response_delimiter: str = "<response>"
    is_multimodal: bool = False
    image_token: str | None = None
    max_num_img: int = 1
    num_patches: int = 1
    image_start_idx: int | None = None
    num_hard_negatives: int = 1
    disable_nsp: bool = False
    dupe_factor: int = 1
    single_sentence_per_line: bool = False
    multiple_docs_in_single_file: bool = False
    static_masking: bool = False
    max_predictions_per_seq: int | None = None
    sos_token: str = "<s>"


@dataclass
class _Sections:
    setup: Setup = field(default_factory=Setup)
    processing: Processing = field(default_factory=Processing)
    dataset: Dataset = field(default_factory=Dataset)


class Config:
    """Checks everything that needs neither the data nor the tokenizer."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.given: dict[str, Any] = {name: {} for name in ("setup", "processing", "dataset")}
        self.given |= {name: copy.deepcopy(each) for name, each in document.items() if each is not None}
        sections = filled(_Sections, _arranged(self.given), "")
        self.setup, self.processing, self.dataset = sections.setup, sections.processing, sections.dataset
        self.hook = self._hook()
        is_ours = getattr(self.hook, "__module__", None) == hooks.__name__
        if self.setup.mode is None and not is_ours and not self.setup.token_generator:
            raise ValueError("setup.mode: with a read hook of your own, say which of the modes it is for.")
        name = self.hook.__name__ if is_ours else ""
        own = _MODES_OF_HOOK.get(name, ("finetuning",))
        self.mode = self.setup.mode or ("custom" if self.setup.token_generator else own[0])
        if is_ours and self.mode not in (*own, "custom"):
            raise ValueError(f"processing.read_hook: {name} is for {' or '.join(own)}, and the mode is {self.mode}.")
        reads_images = "image" in name or "llava" in name
        self.has_images = self.mode != "custom" and (self.dataset.is_multimodal or reads_images)
        self._check_values()
        self._check_other_families()

    @property
    def is_for_decoders(self) -> bool:
        """Whether the rows are a text's inputs, loss mask and labels."""
        others = self.has_images or self.dataset.training_objective == "mlm" or self.processing.inverted_mask
        return not others and self.mode not in ("dpo", *_OF_ENCODERS)

    @property
    def processes(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.setup.processes or cores or 1

    def shaping(self) -> dict[str, Any]:
        """The settings that decide the rows."""
        idle = ("resume_from_checkpoint", "write_in_batch", "huggingface_tokenizer", "tokenizer_params")
        processing = {key: value for key, value in dataclasses.asdict(self.processing).items() if key not in idle}
        dataset = self.given["dataset"] if self.mode == "custom" else dataclasses.asdict(self.dataset)
        return {
            "mode": self.mode,
            "default_separator": "sep_token" not in self.given["dataset"],
            "image_dir": self.has_images and os.path.abspath(str(self.setup.image_dir)),
            **processing,
            **dataset,
        }

    def changed(self) -> list[str]:
        """The keys that differ from their defaults."""
        sections: dict[str, Any] = {"setup": self.setup, "processing": self.processing, "dataset": self.dataset}
        return [
            f"{name}.{key}"
            for name, section in sections.items()
            for key, default in vars(type(section)()).items()
            if getattr(section, key) != default
        ]

    def _hook(self) -> Callable[..., Any]:
        name, arguments = self.processing.read_hook, self.processing.read_hook_kwargs
        if name is None:
            by_keys = (hook for key, hook in _HOOK_OF_KEY.items() if key in arguments)
            mode = "transformer" if self.setup.data.target else str(self.setup.mode)
            name = _HOOK_OF_MODE.get(mode) or next(by_keys, "prompt_completion_text" if mode == "finetuning" else None)
        name = (name or "text").removeprefix(f"{_ZOO_HOOKS}:").removeprefix(f"{_ZOO_HOOKS}.")
        if ":" in name or "." in name:
            hook: Callable[..., Any] = imported(name, "processing.read_hook")
        elif known := {name, f"{name}_hook", f"{name}_read_hook"} & {*hooks.__all__}:
            hook = getattr(hooks, known.pop())
        else:
            raise unknown("processing.read_hook", name, hooks.__all__, f"hook {name!r}")
        try:
            inspect.signature(hook).bind({}, **arguments)
        except TypeError as error:
            raise ValueError(f"processing.read_hook_kwargs: {name} cannot be called with them: {error}.") from None
        return hook

    def _check_values(self) -> None:
        setup, processing, dataset = self.setup, self.processing, self.dataset
        if not setup.data.source:
            raise ValueError("setup.data.source: name the raw data, here or with --source.")
        if setup.data.options and setup.data.type == "local":
            raise ValueError(f"setup.data.{next(iter(setup.data.options))}: only `type: huggingface` takes this key.")
        if (self.mode == "custom") != bool(setup.token_generator):
            raise ValueError("setup.token_generator: it goes with `mode: custom`. Give both or neither.")
        least = {
            0: ("seed", "shuffle_seed", "min_sequence_len", "eos_id", "pad_id"),
            1: ("read_chunk_size", "write_chunk_size"),
            2: ("max_seq_length",),
        }
        for bound, keys in least.items():
            check_counts(bound, **{f"processing.{key}": getattr(processing, key) for key in keys})
        weights = {
            f"processing.semantic_loss_weight.{key}": each for key, each in processing.semantic_loss_weight.items()
        }
        check_at_least(0, **weights, **{"setup.processes": setup.processes or 0})
        check_at_least(1, **{"dataset.max_prompt_length": dataset.max_prompt_length})
        if dataset.truncate_to_msl:
            check_at_least(1, **{"dataset.truncate_to_msl.max_turn_length": dataset.truncate_to_msl.max_turn_length})
        if processing.max_seq_length > MAX_SEQ_LENGTH:
            raise ValueError(f"processing.max_seq_length: the limit is {MAX_SEQ_LENGTH:,}.")
        shares = {f"dataset.{key}": getattr(dataset, key) for key in ("fim_rate", "spm_rate", "mlm_fraction")}
        for key, share in (shares | {"processing.short_seq_prob": processing.short_seq_prob}).items():
            if not 0 <= (share or 0) <= 1:
                raise ValueError(f"{key}: expected a number from 0 to 1, got {share}")
        if not all(processing.semantic_attention_mask.values()) and not self.has_images:
            raise ValueError(
                "processing.semantic_attention_mask: text rows have only a loss mask, so none can be hidden."
            )

    def _check_other_families(self) -> None:
        setup, dataset = self.setup, self.dataset
        least = {
            0: ("image_start_idx", "num_hard_negatives"),
            1: ("max_num_img", "num_patches", "dupe_factor", "max_predictions_per_seq"),
        }
        for bound, keys in least.items():
            check_counts(bound, **{f"dataset.{key}": getattr(dataset, key) for key in keys})
        for key in ("max_num_img", "num_hard_negatives", "dupe_factor"):
            if getattr(dataset, key) > _MOST_OF_A_KIND:
                raise ValueError(f"dataset.{key}: the limit is {_MOST_OF_A_KIND:,}.")
        if setup.data.target and (self.mode != "transformer" or setup.data.type != "local"):
            raise ValueError("setup.data.target: it goes with local files and `mode: transformer`.")
        if self.processing.inverted_mask and (self.has_images or self.mode in _OF_ENCODERS):
            raise ValueError("processing.inverted_mask: the processors of this data read no inverted mask. Remove it.")
        if not self.has_images:
            return
        if self.mode not in ("pretraining", "finetuning") or dataset.training_objective or dataset.fim_rate:
            raise ValueError("dataset.is_multimodal: images go only with plain pretraining and with fine-tuning.")
        if not setup.image_dir:
            raise ValueError("setup.image_dir: name the folder that holds the images, or that is to receive them.")
        if dataset.image_start_idx is not None and dataset.max_num_img > 1:
            raise ValueError("dataset.image_start_idx: it is the place of one image, so max_num_img must be 1.")
        if self.processing.semantic_loss_weight.get("image"):
            raise ValueError("processing.semantic_loss_weight.image: patches are not predicted, so it must be 0.")


def put(document: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with values at dotted keys."""
    result = copy.deepcopy(dict(document))
    for key, value in values.items():
        section, (*parents, last) = result, key.split(".")
        for name in parents:
            if section.get(name) is None:
                section[name] = {}
            if not isinstance(section := section[name], dict):
                raise ValueError(f"{key}: {name} is {section!r:.60}, and has no keys.")
        section[last] = value
    return result


def _arranged(given: dict[str, Any]) -> dict[str, Any]:
    """Sets apart the keys that are passed on to other code."""
    document = copy.deepcopy(given)
    setup = document["setup"] if isinstance(document["setup"], dict) else {}
    if isinstance(data := setup.get("data"), dict):
        own = {key: data.pop(key) for key in ("source", "type", "target") if key in data}
        setup["data"] = own | {"options": {key: value for key, value in data.items() if value is not None}}
    if setup.get("token_generator") and isinstance(document["dataset"], dict):
        document["dataset"] = {}
    return document
