"""Translates a recipe with a `train:` section, which is a `SimpleTrainConfig`, into a native one."""

import copy
import inspect
import os
import pydoc
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_wse import data as our_data
from lightning_wse._schema import filled
from lightning_wse.data._preprocess._config import put
from lightning_wse.recipe import _yaml
from lightning_wse.recipe._errors import UsageError
from lightning_wse.recipe._parser import Layer
from lightning_wse.recipe._phase import notify
from lightning_wse.simple_train import SimpleTrainConfig
from lightning_wse.simple_train._environment import set_variables
from lightning_wse.simple_train._translation import Section, sections

_OWN = ("train", "tokenizer", "save_interval")
_REPLACED = ("optimizer", "lr_scheduler", "optimizer_config", "batches", "env_vars")
_SPELLINGS = {"batch_size": "train_batch_size", "sequence_length": "train_seq_len", "seed": "data_seed"}


class Translation(NamedTuple):
    layers: list[Layer]
    options: list[str]
    notices: list[str]


def recognizes(layers: Sequence[Layer], options: Sequence[str]) -> bool:
    return any("train" in each.settings for each in layers) or any(_section_of(each) == "train" for each in options)


def spell(message: str) -> str:
    """With the field that the user wrote, in place of the native key."""
    return re.sub(rf"^(batches: )?({'|'.join(_SPELLINGS)}):", lambda found: f"train.{_SPELLINGS[found[2]]}:", message)


def translate(layers: Sequence[Layer], options: Sequence[str], command: str | None) -> Translation:
    documents = [_inlined(each) for each in layers]
    typed = dict(map(_key_and_value, options))
    if any("phases" in each for each in documents):
        raise UsageError(
            "phases: a recipe with `train:` is one run. Start a second recipe from it with "
            "initialize_from_checkpoint_path."
        )
    for key in (
        key for key in _REPLACED if any(each.get(key) for each in documents) or key in map(_section_of, options)
    ):
        raise UsageError(f"{key}: it would be ignored, since `train:` decides that. Move its settings there.")
    if "trainer.callbacks" in typed:
        raise UsageError("--trainer.callbacks would drop those of `train:`. Add one with --trainer.callbacks+.")
    own = _own_settings(documents, options)
    config = _config_of(own.get("train"))
    given = _trainer_arguments(documents, typed)
    # Two runs that differ in any file must not resume each other.
    stem = "+".join(Path(each.path).stem for each in layers if each.path) or "train"
    folder = str(given.get("default_root_dir") or f"runs/{stem}")
    _check_start(config, [*(each.get("ckpt_path") for each in documents), typed.get("ckpt_path")], folder, command)
    tokenizer = own.get("tokenizer")
    if not isinstance(tokenizer, str | None):
        raise UsageError(f"tokenizer: expected a Hugging Face name or folder, got {tokenizer!r:.80}")
    native = sections(
        config, folder, tokenizer, 600 if own.get("save_interval") is None else own["save_interval"], given
    )
    if not any("seed_everything" in each for each in documents):
        native["seed_everything"] = 0
    notices = [f"train.{each}" for each in config._notices()]
    notices += ["tokenizer: no effect, since nothing is exported."] * bool(
        own.get("tokenizer") and not config._hf_interval
    )
    _fill_batch_sizes(documents, config._batches.sizes[0])
    rest = [each for each in options if _section_of(each) not in _OWN]
    return Translation(_joined(documents, layers, native), rest, notices)


def _config_of(fields: Any) -> SimpleTrainConfig:
    """The variables come first, since an optimizer's module may read them as it is imported."""
    if isinstance(fields, dict) and isinstance(fields.get("env_vars"), dict):
        try:
            set_variables(fields["env_vars"])
        except ValueError as error:
            raise UsageError(f"train.{error}") from None
    return filled(SimpleTrainConfig, fields, "train")


def _section_of(option: str) -> str:
    return re.split(r"[.=+]", option.removeprefix("--"))[0]


def _key_and_value(option: str) -> tuple[str, str]:
    key, _, value = option.removeprefix("--").partition("=")
    return key, value


def _inlined(layer: Layer) -> Section:
    """A section may be the name of a file beside the recipe, and a key may be a dotted path."""
    document = copy.deepcopy(layer.settings)
    for key in ("train", "trainer", "data"):
        if isinstance(name := document.get(key), str) and name.endswith((".yaml", ".yml", ".json")):
            document[key] = _yaml.read(os.path.join(os.path.dirname(layer.path), name))
    dotted = [key for key in document if str(key).startswith(("train.", "trainer."))]
    return put(
        {key: each for key, each in document.items() if key not in dotted}, {key: document[key] for key in dotted}
    )


def _own_settings(documents: Sequence[Section], options: Sequence[str]) -> Section:
    """It takes them out of ``documents``."""
    own: Section = {}
    for document in documents:
        own = _merged(own, {key: document.pop(key) for key in _OWN if key in document})
    typed: Section = {}
    for key, text in (_key_and_value(each) for each in options if _section_of(each) in _OWN):
        typed = put(typed, {key: text if key.startswith("train.env_vars.") else _yaml.load_value(text)})
    merged: Section = _merged(own, typed)
    return merged


def _merged(base: Any, override: Any) -> Any:
    """Another kind of optimizer leaves the earlier one's settings behind."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    before, now = (each.get("class_path") or each.get("type") for each in (base, override))
    if now not in (None, before or "adam"):
        if dropped := [key for key in base if key not in (*override, "type", "class_path")]:
            notify(f"train.optimizer_config: it is now {now}, so the earlier {', '.join(dropped)} no longer apply.")
        return override
    return base | {key: _merged(base.get(key), value) for key, value in override.items()}


def _trainer_arguments(documents: Sequence[Section], typed: dict[str, str]) -> Section:
    given: Section = {}
    for section in (each.get("trainer") or {} for each in documents):
        if not isinstance(section, dict):
            raise UsageError(f"trainer: expected a mapping, got {section!r:.80}")
        given |= {str(key).partition(".")[0]: value for key, value in section.items()}
    for key, text in typed.items():
        if key == "trainer":
            raise UsageError("--trainer: beside `train:`, give each of its arguments as --trainer.NAME=VALUE.")
        if key.startswith("trainer."):
            given[key.split(".")[1]] = {"false": False, "null": None}.get(text.lower(), text)
    return given


def _check_start(config: SimpleTrainConfig, paths: list[Any], folder: str, command: str | None) -> None:
    """``paths`` is the `ckpt_path` of each file, and then the command line's."""
    source = config.initialize_from_hf or config.initialize_from_checkpoint_path
    named = [each for each in paths if each not in (None, "last")]
    if command in ("fit", None) and any(each not in (None, "last") for each in paths[:-1]):
        raise UsageError(
            "ckpt_path: every restart would begin there again, and not at the run's own checkpoint. "
            "Use train.initialize_from_checkpoint_path."
        )
    if command in ("fit", None) and source and named:
        raise UsageError(f"--ckpt_path and {source} are two sources of weights. Give one.")
    saved = Path(folder, "checkpoints").expanduser()
    if command in ("validate", "test", "predict") and not (source or named or any(saved.glob("*.ckpt"))):
        raise UsageError(
            f"there is no checkpoint in {saved}. Run `fit` first, or give --ckpt_path, which may be null for the "
            "model as it is built."
        )


def _arguments_of(section: Any) -> Section:
    """Of a class, whose `init_args` may be left out."""
    if not isinstance(section, dict):
        return {}
    if "class_path" in section and section.get("init_args") is None:
        section["init_args"] = {}
    arguments = section.get("init_args", section)
    return arguments if isinstance(arguments, dict) else {}


def _fill_batch_sizes(documents: Sequence[Section], first: int) -> None:
    """Where a constructor requires one. The run replaces it."""
    kind = None
    filled_in: set[str] = set()
    for document in documents:
        if isinstance(document.get("data"), str):
            document["data"] = {"class_path": document["data"]}
        data = document.get("data")
        if isinstance(data, dict) and data.get("class_path", kind) != kind:
            kind, filled_in = data["class_path"], set()
        for place, arguments in _needing_batch_size(str(kind), _arguments_of(data)) if data else ():
            if place not in filled_in or "[" in place:  # A list is replaced whole.
                arguments.setdefault("batch_size", first if place in ("", "train") else 1)
            filled_in.add(place)


def _needing_batch_size(class_path: str, arguments: Section) -> Iterator[tuple[str, Section]]:
    try:
        kind: Any = getattr(our_data, class_path, None) or pydoc.locate(class_path)
        parameters = inspect.signature(kind).parameters
    except (pydoc.ErrorDuringImport, TypeError, ValueError):
        return  # The parser says what is wrong with it.
    if "batch_size" in parameters and parameters["batch_size"].default is inspect.Parameter.empty:
        yield "", arguments
    for split in ("train", "val", "test", "predict") if issubclass(kind, our_data.ProcessorDataModule) else ():
        given = arguments.get(split)
        for number, each in enumerate(given) if isinstance(given, list) else ():
            yield f"{split}[{number}]", _arguments_of(each)
        if isinstance(given, dict):
            yield split, _arguments_of(given)


def _joined(documents: list[Section], layers: Sequence[Layer], native: Section) -> list[Layer]:
    """One file stays one layer, which `config convert` prints."""
    if any(each.get("ckpt_path") for each in documents):
        del native["ckpt_path"]
    if len(documents) != 1:
        native["trainer"]["callbacks+"] = native["trainer"].pop("callbacks")
        return [*(Layer(each, layer.path) for each, layer in zip(documents, layers, strict=True)), Layer(native)]
    trainer = documents[0].pop("trainer", None) or {}
    own = trainer.get("callbacks") or []
    native["trainer"]["callbacks"][:0] = own if isinstance(own, list) else [own]
    return [Layer(documents[0] | native | {"trainer": trainer | native["trainer"]}, layers[0].path)]
