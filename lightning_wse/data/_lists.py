"""The small text files that go with Model Zoo's data: vocabularies, labels, `meta.dat`, and Python's lists."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = "$MODELZOO_ROOT"
# Parsing takes memory in proportion, and no sample is near this.
_LONGEST_LIST = 2**22
# So much text is read through in a second or two.
_LITTLE = 2**24
_STRING = re.compile(r"""'[^'\\\r\n]*'|"[^"\\\r\n]*\"""")
_STRINGS = re.compile(rf"\[(?:{_STRING.pattern})(?:, (?:{_STRING.pattern}))*\]")


def resolved(path: str | os.PathLike, key: str) -> Path:
    """``key`` is the setting that names it."""
    text = os.fspath(path).replace("${MODELZOO_ROOT}", ROOT)
    if not text.startswith(ROOT):
        return Path(text).expanduser().absolute()
    root = os.environ.get(ROOT[1:])
    if root and (found := Path(root + text.removeprefix(ROOT)).expanduser().absolute()).exists():
        return found
    state = f"is {root}, where there is no such file" if root else "is not set"
    raise FileNotFoundError(
        f"{key}: {text} is a file of Cerebras Model Zoo, and {ROOT[1:]} {state}. Clone "
        "https://github.com/Cerebras/modelzoo and set it to src/cerebras/modelzoo in the clone, or name your own file."
    )


def text_of(path: Path, key: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{key}: {path} cannot be read as UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise type(error)(f"{key}: {path} cannot be read: {error.strerror}. Correct the path.") from None


def is_little(paths: Iterable[Path]) -> bool:
    return sum(each.stat().st_size for each in paths) <= _LITTLE


def read_vocabulary(path: str | os.PathLike, key: str) -> list[str]:
    """One token a line, whose number from 0 is its id."""
    file = resolved(path, key)
    # Not `splitlines`, which also splits at characters that are tokens.
    tokens = text_of(file, key).rstrip("\n").split("\n")
    if tokens == [""]:
        raise ValueError(f"{key}: {file} is empty. Name a file with one token a line.")
    return tokens


def read_labels(label_vocab_file: str | os.PathLike, num_classes: int) -> dict[str, int]:
    """JSON that gives each label of a tagger its number."""
    path = resolved(label_vocab_file, "label_vocab_file")
    text, advice = text_of(path, "label_vocab_file"), 'It must give each label a number, as in {"O": 0, "B": 1}.'
    try:
        labels = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"label_vocab_file: {path} is not JSON: {error}. {advice}") from None
    if not isinstance(labels, dict):
        raise ValueError(f"label_vocab_file: {path} holds a {type(labels).__name__}. {advice}")
    for name, number in labels.items():
        if type(number) is not int or not 0 <= number < num_classes:
            raise ValueError(
                f"label_vocab_file: {path} gives {name!r:.80} the number {number!r:.80}, which must be from 0 to "
                f"{num_classes - 1}. Correct it, or raise num_classes."
            )
    return labels


def read_meta(folder: Path, key: str, files_a_line: int = 1) -> list[tuple[list[Path], int]]:
    """For each line of the folder's `meta.dat`, its files and their number of samples."""
    path, found = folder / "meta.dat", []
    for number, line in enumerate(text_of(path, key).split("\n"), 1):
        if not line.strip():
            continue
        *names, count = line.strip().rsplit(maxsplit=files_a_line)
        if len(names) != files_a_line or not count.isdecimal():
            raise ValueError(f"{path}, line {number}: expected {'<file> ' * files_a_line}<count>, got {line!r:.80}")
        for missing in (name for name in names if not (folder / name).is_file()):
            raise FileNotFoundError(
                f"{path}, line {number}: there is no {folder / missing}. Restore it, or drop the line."
            )
        found.append(([folder / name for name in names], int(count)))
    if not found:
        raise ValueError(f"{key}: {path} lists no file.")
    return found


def parse_list(text: str, kind: type, where: str) -> list[Any]:
    """A list of ``kind`` as Python prints it. It is parsed as data, where Model Zoo evaluates it."""
    if len(text) > _LONGEST_LIST:
        raise ValueError(f"{where}: a list may have {_LONGEST_LIST:,} characters, and this has {len(text):,}.")
    # Strings without escapes, and numbers, need no syntax tree, which would take most of a worker's time.
    if kind is str and _STRINGS.fullmatch(text):
        return [each[1:-1] for each in _STRING.findall(text)]
    if kind is not str:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(text), list) and {*map(type, found)} <= {int, kind}:
                return found
    try:
        items = ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        items = None
    kinds = (int, float) if kind is float else (kind,)
    if not isinstance(items, (list, tuple)) or not all(type(each) in kinds for each in items):
        raise ValueError(f"{where}: expected a list of {kind.__name__}, got {text!r:.80}")
    return list(items)
