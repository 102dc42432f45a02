"""The tokenizer, the image processor and the generation config that go with an export."""

import itertools
import json
from pathlib import Path
from typing import Any

from lightning_wse.models import _exchange
from lightning_wse.models._hf import _hub
from lightning_wse.models._origin import Origin

_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def check_eos_ids(name: str, ids: Any) -> None:
    is_list = isinstance(ids, (list, tuple)) and ids and all(type(each) is int and each >= 0 for each in ids)
    if ids is not None and not is_list:
        raise ValueError(f"{name}: expected a list of one or more token ids, got {ids!r:.80}")


class Companions:
    """Loaded at once, so that a tokenizer that is missing shows before the weights are written."""

    def __init__(self, config: dict[str, Any], origin: Origin | None, tokenizer: str | None) -> None:
        self.config = config
        self.tokenizer: Any = None
        self._generation = origin.generation_config if origin else None
        self._is_pretrained = origin is not None
        self.reads_text = config["model_type"] != "vit"
        sees_images = origin is not None and config["model_type"] in ("vit", "llava")
        self._processor = {
            name: _hub.read_json(origin.source, name) for name in PROCESSOR_FILES if origin and sees_images
        }
        if tokenizer is not None and not self.reads_text:
            raise ValueError("a ViT reads no text. Leave the tokenizer out.")
        if tokenizer is not None:
            self._replace(_hub.locate(tokenizer))
        elif origin is not None and origin.has_tokenizer and self.reads_text:
            advice = "The model came from there. If it has moved, name its tokenizer with the option `tokenizer`."
            self.tokenizer = _load(origin.source, advice)
            self._generation = self._generation or _hub.read_json(origin.source, _hub.GENERATION)
        # A limit that was the model's follows a context that has been extended.
        limits = [each.get("max_position_embeddings") for each in (origin.config if origin else {}, config)]
        if self.tokenizer is not None and all(limits) and self.tokenizer.model_max_length == limits[0]:
            self.tokenizer.model_max_length = limits[1]

    def _replace(self, source: str) -> None:
        self.tokenizer = _load(source, "Name a tokenizer's folder, or its name on the hub.")
        size = (self.config.get("text_config") or self.config).get("vocab_size")
        if size is not None and len(self.tokenizer) > size:
            raise ValueError(
                f"the tokenizer {source} has {len(self.tokenizer)} tokens, and the model only {size}. "
                "Name the one that the model was trained with."
            )
        ids = {name: getattr(self.tokenizer, name) for name in _IDS}
        if _exchange.exchange_for(model_type=self.config["model_type"]):
            # Here the ids are part of the model: RoBERTa counts positions from that of its padding.
            self.config = self.config | {name: each for name, each in ids.items() if self.config.get(name, 0) is None}
            return
        self.config = self.config | ids
        own = {name: value for name, value in ids.items() if value is not None}
        rest = {key: value for key, value in (self._generation or {}).items() if key not in _IDS}
        self._generation = _hub.read_json(source, _hub.GENERATION) or rest | own

    def pad_tokenizer(self) -> None:
        if self.tokenizer is None:
            raise ValueError("there is no tokenizer to pad, since the model came with none. Name one as `tokenizer`.")
        known, size = self.tokenizer.get_vocab(), self._vocab_size
        names = (name for number in itertools.count() if (name := f"<|padding_{number}|>") not in known)
        self.tokenizer.add_tokens(list(itertools.islice(names, max(size - len(self.tokenizer), 0))))

    def stop_at(self, ids: list[int] | None) -> None:
        """Without ``ids``, only a pretrained model has a generation config."""
        if ids is None:
            self._generation = self._generation if self._is_pretrained else None
            return
        size = self._vocab_size if self.tokenizer is None else len(self.tokenizer)
        if max(ids) >= size:
            raise ValueError(f"the end-of-text id {max(ids)} is outside the vocabulary of {size} tokens.")
        own, start = (getattr(self.tokenizer, name, None) for name in ("eos_token_id", "bos_token_id"))
        rest = (self._generation or {}) if self._is_pretrained else {}
        self._generation = rest | {"eos_token_id": sorted({*ids} if own is None else {*ids, own})}
        self._generation |= {} if start is None else {"bos_token_id": start}

    @property
    def _vocab_size(self) -> int:
        return int(_hub.config_from(self.config).get_text_config().vocab_size)

    def save(self, folder: Path) -> None:
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
            _respell(folder / "tokenizer_config.json")
        for name, settings in self._processor.items():
            if settings:
                (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
        if self._generation:
            (folder / _hub.GENERATION).write_text(json.dumps(self._generation, indent=2) + "\n")


def _respell(path: Path) -> None:
    """transformers 4 fails on these two newer spellings, and 5 reads the older ones alike."""
    config = json.loads(path.read_bytes())
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _load(source: str, advice: str) -> Any:
    # Given only a model's config, transformers would make up an empty tokenizer.
    if not _hub.has_tokenizer(source):
        raise ValueError(f"there is no tokenizer at {source}. {advice}")
    auto = _hub.library().AutoTokenizer
    problem = f"the tokenizer {source} cannot be loaded"
    return _hub.attempt(problem, lambda: auto.from_pretrained(source, trust_remote_code=False), advice)
