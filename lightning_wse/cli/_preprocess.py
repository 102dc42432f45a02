"""`lightning-wse preprocess`: its flags, and how they go over a Model Zoo preprocessing file."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_type_hints

from lightning_wse._checks import nearest
from lightning_wse.data._preprocess import _config
from lightning_wse.data._preprocess._errors import needing_extra
from lightning_wse.recipe import _yaml
from lightning_wse.recipe._errors import UsageError, placed

SUMMARY = "Turn raw text into token files. `preprocess inspect` shows them."
_HOOK_ARGUMENTS = "processing.read_hook_kwargs."
_HOOK_KEYS = ("text", "prompt", "completion", "multi_turn", "chosen", "rejected", "context")
# Each flag's key in the file, the name of its value (None for a switch), and its help.
_FLAGS: dict[str, tuple[str, str | None, str]] = {
    "--source": ("setup.data.source", "PATH", "A file or a folder of jsonl, text, parquet or FASTA. Or several."),
    "--tokenizer": ("processing.huggingface_tokenizer", "NAME", "A Hugging Face name or folder."),
    "-o --output_dir": ("setup.output_dir", "FOLDER", "By default ./output."),
    "--max_seq_length": ("processing.max_seq_length", "N", "Tokens in a sample. By default 2048."),
    "--read_hook": (
        "processing.read_hook",
        "NAME",
        "text, chat, prompt_completion_text, prompt_completion_chat, dpo, nlg, dpr, translation, finetuning_llava, "
        "finetuning_image_captions, pretraining_image_captions, or module:function.",
    ),
    "--mode": (
        "setup.mode",
        "MODE",
        "pretraining, finetuning, dpo, nlg, bert, dpr, t5, transformer or custom. By default the hook's.",
    ),
    **{f"--{key}_key": (f"{_HOOK_ARGUMENTS}{key}_key", "FIELD", "The records' field.") for key in _HOOK_KEYS},
    "--use_vsl": ("dataset.use_vsl", None, "Pack whole documents or examples, and keep them apart in attention."),
    "--shuffle": ("processing.shuffle", None, "Shuffle all samples."),
    "--processes": ("setup.processes", "N", "By default one for each core."),
    "--skip_bad_records": ("processing.skip_bad_records", None, "Count and list malformed records, and go on."),
}


def run(args: Sequence[str]) -> None:
    if args[:1] == ["inspect"]:
        return _inspect(args[1:])
    overrides, others = _overrides(args)
    options, unknown = _parser().parse_known_args(others)
    if unknown:
        raise UsageError(f"{unknown[0]}: unknown option.{nearest(unknown[0], ' '.join(_FLAGS).split())} See --help.")
    if options.file and options.config:
        raise UsageError(f"{options.file} and {options.config} are two files of settings. Give one.")
    path = options.file or options.config
    if path and Path(path).suffix not in (".yaml", ".yml", ".json") and not options.config:
        raise UsageError(f"{path}: expected a YAML file of settings. Raw data goes after --source.")
    with placed(path or ""):
        document = _yaml.read(path) if path else {}
        config = _config.Config(_config.put(document, _flags(options, document) | overrides))
        with needing_extra():
            from lightning_wse.data._preprocess._run import Run

            folder = Path(config.setup.output_dir).expanduser()
            job = Run(config, folder)
    job.write(folder, job.fingerprint(by_content=False), overwrite=options.overwrite)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-wse preprocess",
        description=SUMMARY,
        epilog="Any key of the file is a flag too, as in --dataset.pack_sequences=false.",
        allow_abbrev=False,
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help="A Model Zoo preprocessing file. Flags go over it.")
    parser.add_argument("--config", metavar="FILE", help="The same.")
    for names, (key, metavar, text) in _FLAGS.items():
        kind: dict[str, Any] = {"metavar": metavar, "type": int if metavar == "N" else str}
        kind |= {"nargs": "+", "action": "extend"} if metavar == "PATH" else {}
        switch = {"action": "store_const", "const": True}
        parser.add_argument(*names.split(), dest=key, help=text, **kind if metavar else switch)
    parser.add_argument("--overwrite", action="store_true", help="Replace a dataset in the output folder.")
    return parser


def _flags(options: argparse.Namespace, document: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, *_ in _FLAGS.values() if (value := getattr(options, key)) is not None}
    processing = document.get("processing")
    if (
        "processing.huggingface_tokenizer" in given
        and isinstance(processing, dict)
        and processing.get("custom_tokenizer")
    ):
        given |= {"processing.custom_tokenizer": None, "processing.tokenizer_params": None}
    return {key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in given.items()}


def _overrides(args: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The keys of the file among ``args``, and the other arguments. argparse would take one with a space for a file."""
    sections = {"setup": _config.Setup, "processing": _config.Processing, "dataset": _config.Dataset}
    hints = {f"{name}.{key}": hint for name, kind in sections.items() for key, hint in get_type_hints(kind).items()}
    paths = {path.partition(".")[2]: path for path in hints}
    paths |= {key: f"setup.data.{key}" for key in ("type", "split", "cache_dir", "target")}
    found, others, remaining = {}, [], iter(args)
    for arg in remaining:
        flag, has_value, value = arg.partition("=")
        head, dot, tail = flag[2:].partition(".")
        key = paths.get(head, f"{_HOOK_ARGUMENTS}{head}" if head.endswith("_key") else head) + dot + tail
        is_own = any(flag in names.split() for names in _FLAGS) and not head.endswith("_key")
        if (
            (is_own and not (has_value and hints.get(key) is bool))
            or not flag.startswith("--")
            or key.partition(".")[0] not in sections
        ):
            others.append(arg)
            continue
        if not has_value and (value := next(remaining, "--")).startswith("--"):
            raise UsageError(f"{flag} needs a value, as in {flag}=VALUE.")
        # To YAML, a token such as [SEP] would be a list.
        is_text = hints.get(key) in (str, str | None) or key.endswith("_key")
        found[key] = value if is_text and value != "null" else _yaml.load_value(value)
    return found, others


def _inspect(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lightning-wse preprocess inspect",
        description="Show samples with their tokens, labels, loss mask and document boundaries.",
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="What `preprocess` wrote.")
    parser.add_argument("--samples", metavar="LIST", help="Such as 0-4,100. By default the first 2, or 20 for a page.")
    parser.add_argument("--html", type=Path, metavar="FILE", help="Write one self-contained page instead.")
    parser.add_argument("--tokenizer", metavar="NAME", help="By default the one that made the data.")
    options = parser.parse_args(args)
    with needing_extra():
        from lightning_wse.data._preprocess import _page, _samples, _terminal

        view = _samples.read(options.folder, options.samples, 20 if options.html else 2, options.tokenizer)
    if options.html:
        _page.write(view, options.html)
        print(f"Wrote {options.html}")
    else:
        sys.stdout.buffer.write(f"{_terminal.render(view)}\n".encode(sys.stdout.encoding, "backslashreplace"))
