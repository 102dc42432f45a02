"""The work on one block of records, which any process can do."""

import collections
import dataclasses
import json
import traceback
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from lightning_wse.data._preprocess._cleaning import cleaned
from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._custom import Custom
from lightning_wse.data._preprocess._errors import BadRecord, Undecodable, Unusable
from lightning_wse.data._preprocess._finetuning import Finetuning, Generation, Preferences
from lightning_wse.data._preprocess._masked import Masked
from lightning_wse.data._preprocess._mode import EMPTY, Example, Mode
from lightning_wse.data._preprocess._multimodal import IllustratedDocuments, IllustratedFinetuning
from lightning_wse.data._preprocess._pretraining import Documents, Infilling, Packed
from lightning_wse.data._preprocess._retrieval import Retrieval
from lightning_wse.data._preprocess._sentences import Sentences
from lightning_wse.data._preprocess._seq2seq import Spans, Translation
from lightning_wse.data._preprocess._sources import Raw
from lightning_wse.data._preprocess._tokenizer import Tokenizer
from lightning_wse.data._preprocess._turns import names_in, turns_of

_MODES = {
    "finetuning": Finetuning,
    "dpo": Preferences,
    "nlg": Generation,
    "bert": Sentences,
    "dpr": Retrieval,
    "t5": Spans,
    "transformer": Translation,
    "custom": Custom,
}
# The settings that only some modes read.
_OF_SOME_MODES = ("short_seq_prob", "min_sequence_len", "semantic_loss_weight", "write_in_batch", "image_dir")
_SWITCH_OF = {"shuffle_seed": "shuffle", "ftfy_normalizer": "use_ftfy"}
_ONE_A_LINE = "The file must have one whole record on each line."
_HOW_TO_SKIP = "To leave such records out, use --skip_bad_records, or `skip_bad_records: true` under `processing`."


@dataclasses.dataclass
class Block:
    """It holds raw records, then a mode's items, and then compressed rows."""

    number: int
    content: list[Any]
    # How much of the source has been read with it.
    done: int
    is_last: bool = False
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # The place, the kind of reason, and the details.
    skipped: list[tuple[str, str, str]] = dataclasses.field(default_factory=list)
    rest: list[list[int]] = dataclasses.field(default_factory=list)
    shapes: dict[str, list[int]] | None = None
    error: str | None = None


class Job:
    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, config.processing
        self.tokenizer = Tokenizer(config.processing)
        self.mode: Mode = _mode_of(config)(config, self.tokenizer)
        self._named_regions = {*self.settings.semantic_loss_weight, *self.settings.semantic_drop_mask}

    def absent_regions(self, counts: dict[str, int]) -> list[str]:
        absent = sorted(name for name in self._named_regions if f"region {name}" not in counts)
        return [] if isinstance(self.mode, Custom) else absent

    def without_effect(self) -> list[str]:
        def is_idle(section: str, key: str) -> bool:
            if key in _SWITCH_OF:
                return not getattr(self.settings, _SWITCH_OF[key])
            if isinstance(self.mode, Custom) and key not in ("write_in_batch", "image_dir"):
                return False
            return (section == "dataset" or key in _OF_SOME_MODES) and key not in self.mode.keys

        return [key for key in self.config.changed() if is_idle(*key.split("."))]

    def blocks(self, records: Iterable[Raw], progress: Any) -> Iterator[Block]:
        """Their bounds depend on the records alone, and so do the rows."""
        number, content, size = 0, [], 0
        for record in records:
            content.append(record)
            size += record.size + 1
            if size >= self.settings.read_chunk_size * 1024:
                yield Block(number, content, progress.done)
                number, content, size = number + 1, [], 0
        yield Block(number, content, progress.done, is_last=True)

    def _rng(self, block: Block, stage: int) -> np.random.Generator:
        return np.random.default_rng([self.settings.seed, block.number, stage])

    def encode(self, block: Block) -> Block:
        records, block.content, rng = block.content, [], self._rng(block, 0)
        for raw in records:
            dropped: list[str] = []
            outcome = "successful_files"
            try:
                block.content += self._items(raw, rng, dropped, block.counts)
            except Unusable as reason:
                dropped, outcome = [str(reason)], "raw_docs_skipped" if str(reason) == EMPTY else "discarded_files"
            except BadRecord as error:
                tolerated = isinstance(error, Undecodable) and self.settings.UNSAFE_skip_jsonl_decoding_errors
                if not (tolerated or self.settings.skip_bad_records):
                    return Block(block.number, [], block.done, error=f"{raw.place}: {error} {_HOW_TO_SKIP}")
                block.skipped.append((raw.place, "malformed", str(error)))
                outcome = "raw_docs_skipped"
            except Exception as error:
                return Block(block.number, [], block.done, error=f"{raw.place}: {_described(error)}")
            block.skipped += [(raw.place, reason, "") for reason in dropped]
            block.counts[outcome] += raw.first
        return block

    def _items(
        self, raw: Raw, rng: np.random.Generator, dropped: list[str], counts: collections.Counter[str]
    ) -> list[Any]:
        if isinstance(raw.value, BadRecord):
            raise raw.value
        record = _parsed(raw.value) if isinstance(raw.value, str) else raw.value
        try:
            returned = self.config.hook(record, **self.settings.read_hook_kwargs)
        except BadRecord:
            raise
        except Exception as error:
            raise BadRecord(f"the read hook failed with {_described(error)}") from None
        if not returned:
            raise Unusable("the read hook gave nothing")
        turns, mode = [], self.mode
        if not isinstance(mode, Custom):
            for turn in turns_of(returned, self.settings, takes_ids=mode.takes_ids, takes_images=mode.takes_images):
                regions = [
                    each if each.is_image else each._replace(text=self._clean(each.text, counts))
                    for each in turn.regions
                ]
                turns.append(turn._replace(regions=regions))
            if self._named_regions:
                counts.update(f"region {name}" for name in names_in(returned) & self._named_regions)
        return self.mode.encode(Example(turns, returned, raw.first, raw.last, rng, dropped))

    def _clean(self, text: Any, counts: collections.Counter[str]) -> Any:
        if not isinstance(text, str):
            return text
        repaired = cleaned(text, self.settings)
        try:
            counts["normalized_bytes_count"] += len(repaired.encode())
        except UnicodeEncodeError as error:
            raise BadRecord(f"its text has half of a surrogate pair, {repaired[error.start]!a}.") from None
        counts["raw_bytes_count"] += len(text.encode(errors="surrogatepass"))
        counts["raw_chars_count"] += len(text)
        counts["normalized_chars_count"] += len(repaired)
        return repaired

    def join(self, block: Block, rest: list[list[int]]) -> Block:
        block.content, block.rest, dropped = self.mode.join(
            block.content, rest, self._rng(block, 1), last=block.is_last
        )
        block.skipped += [("the end of the data", dropped, "")] if dropped else []
        return block

    def seal(self, block: Block) -> Block:
        items, block.content = block.content, []
        for row in self.mode.rows(items, self._rng(block, 2)):
            shapes = {name: list(array.shape) for name, array in row.items()}
            if block.shapes not in (None, shapes):
                return Block(block.number, [], block.done, error=unlike(block.shapes, shapes))
            block.shapes = shapes
            block.counts["n_examples"] += 1
            self.mode.count(row, block.counts)
            for _, mask in self.mode.masks(row) if self.settings.inverted_mask else ():
                mask[:] = mask == 0
            for name, array in row.items():
                is_text = self.mode.is_text(name)
                block.content.append(json.dumps(array.tolist()).encode() if is_text else _compressed(array))
                block.counts["stored_bytes"] += len(block.content[-1]) if is_text else 4 * array.size
        return block


def unlike(first: Any, other: Any) -> str:
    return f"setup.token_generator: all samples must have one shape, and there are {first} and {other}."


def _mode_of(config: Config) -> type[Mode]:
    dataset = config.dataset
    if config.has_images:
        return IllustratedDocuments if config.mode == "pretraining" else IllustratedFinetuning
    if config.mode != "pretraining":
        return _MODES[str(config.mode)]
    if dataset.training_objective == "mlm":
        return Masked
    # Model Zoo's own example gives the rate and forgets the objective.
    if dataset.training_objective == "fim" or dataset.fim_rate is not None:
        return Infilling
    return Packed if dataset.pack_sequences and not dataset.use_vsl else Documents


def _parsed(line: str) -> Any:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        is_pretty = line in ("[", "{") or (line.startswith("[") and error.pos == len(line))
        hint = f" {_ONE_A_LINE}" * is_pretty
        raise Undecodable(f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise Undecodable(f"this JSON cannot be read: {error!s:.100}.") from None
    if not isinstance(record, dict):
        raise BadRecord(f"expected an object, and found {line:.40}. {_ONE_A_LINE}")
    return record


def _described(error: Exception) -> str:
    """With the line that raised it, since a worker's traceback is not shown."""
    if type(error) is ValueError and str(error).startswith("dataset."):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error!s:.200} (in {frame.filename}, line {frame.lineno})."


def _compressed(array: np.ndarray) -> bytes:
    """As HDF5's shuffle and gzip filters store a chunk."""
    planes = np.ascontiguousarray(array, "<i4").view(np.uint8).reshape(-1, 4).T
    return zlib.compress(planes.tobytes(), 1)
