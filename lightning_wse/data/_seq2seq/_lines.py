"""Files with one sequence of tokens a line, which are read by line number."""

import array
import functools
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lightning_wse.data._lists import parse_list
from lightning_wse.data._seq2seq._line_index import LineIndex

LONGEST_LINE = 2**22
# How a list opens. In tokenized text a blank follows the bracket.
_LIST = re.compile(r"""\[(['"]|\s*\]$|\s*['"].*['"],?\s*\]$|[\d\s,]+\]$)""")
_IDS = re.compile(r"\[\s*-?\d")


class Vocabulary:
    """``special`` has the token of each setting, such as `eos_token`."""

    def __init__(self, tokens: list[str], where: str, special: Mapping[str, str], do_lower: bool) -> None:
        self.tokens, self.where, self._do_lower = tokens, where, do_lower
        self._ids = {token: index for index, token in enumerate(tokens)}
        for key, token in special.items():
            if token not in self._ids:
                raise ValueError(f"{where} has no line {token!r}. Add it, or name another token as {key}.")
        keys = ("oov_token", "sos_token", "eos_token", "pad_token")
        self.unknown, self.start, self.end, self.padding = (self._ids[special[key]] for key in keys)

    def ids_of(self, tokens: list[str]) -> list[int]:
        return [self._ids.get(token.lower() if self._do_lower else token, self.unknown) for token in tokens]


class TokenLines:
    """The first line decides whether the file has lists, of tokens or of ids, or tokens with blanks between them.

    Without ``index`` it is read through, to make one. ``count`` is what `meta.dat` says.
    """

    def __init__(self, path: Path, count: int, vocabulary: Vocabulary, index: LineIndex | None = None) -> None:
        self.path, self.vocabulary = path, vocabulary
        self._has_lists = None if index is None else index.has_lists
        self._last = -1, np.empty(0, np.int32)
        self.index = index = index or self._scan()
        self.lengths = index.lengths
        if not index.filled <= count <= len(index.lengths):
            raise ValueError(
                f"{path} has {index.filled} lines of tokens, but meta.dat says {count}. Correct one of them."
            )

    def _scan(self) -> LineIndex:
        starts, lengths, position, filled, checksum = array.array("q"), array.array("i"), 0, 0, 0
        with self.path.open("rb") as file:
            for index, line in enumerate(iter(functools.partial(file.readline, LONGEST_LINE + 1), b"")):
                text = self._text(line, index)
                starts.append(position)
                lengths.append(self._count(text, index) if text else 0)
                position, filled = position + len(line), filled + bool(text)
                checksum = zlib.crc32(text.encode(), checksum)
        return LineIndex(np.asarray(starts), np.asarray(lengths), filled, checksum, bool(self._has_lists))

    def ids(self, index: int) -> np.ndarray:
        # The pieces of a long line often follow each other.
        if self._last[0] != index:
            with self.path.open("rb") as file:
                file.seek(self.index.starts[index])
                text = self._text(file.readline(LONGEST_LINE + 1), index)
            ids = self._parse(text, index) if text else []
            if len(ids) != self.lengths[index]:
                raise ValueError(
                    f"{self._where(index)}: found {len(ids)} tokens where {self.lengths[index]} were counted. Keep "
                    "the file as it is during a run, and put a blank after every comma of a list or after none."
                )
            self._last = index, np.array(ids, np.int32)
        return self._last[1]

    def _where(self, index: int) -> str:
        return f"{self.path}, line {index + 1}"

    def _text(self, line: bytes, index: int) -> str:
        if len(line) > LONGEST_LINE:
            raise ValueError(f"{self._where(index)}: a line may have {LONGEST_LINE:,} bytes. Split it.")
        try:
            text = line.decode().removeprefix("\ufeff").strip()
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise ValueError(f"{self._where(index)}: this is not UTF-8 text. Save the file as UTF-8.")
        if "\r" in text:
            raise ValueError(f"{self._where(index)}: a carriage return is inside it. End lines with LF or CRLF.")
        return text

    def _count(self, text: str, index: int) -> int:
        if self._has_lists is None:
            self._has_lists = bool(_LIST.match(text))
        if not self._has_lists:
            return len(text.split())
        # Parsing is far slower than the disk. In a list as Python prints it, each blank follows a token.
        blanks = text.count(" ")
        ends = text.count("', ") + text.count('", ')
        if blanks and blanks == ends and text.startswith(("['", '["')) and text.endswith(("']", '"]')):
            return blanks + 1
        return len(self._parse(text, index))

    def _parse(self, text: str, index: int) -> list[int]:
        if not (self._has_lists and _IDS.match(text)):
            tokens = parse_list(text, str, self._where(index)) if self._has_lists else text.split()
            return self.vocabulary.ids_of(tokens)
        ids, size = parse_list(text, int, self._where(index)), len(self.vocabulary.tokens)
        for wrong in (each for each in ids if not 0 <= each < size):
            raise ValueError(f"{self._where(index)}: found the id {wrong}, but the vocabulary has {size} tokens.")
        return ids
