"""Reads raw records, each with the place that it came from."""

import dataclasses
import io
import itertools
import json
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow
import pyarrow.parquet

from lightning_wse._attempt import attempt
from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._errors import BadRecord

MAX_RECORD = 2**24  # Characters. A tokenizer needs about a hundred times that in memory.
_PART = 2**18
_ROWS_AT_ONCE = 64
_KINDS = {
    "tar": r"\.jsonl\.zst\.tar",
    "jsonl": r"\.(jsonl|ndjson)(\.gz|\.zst)?|\.json\.(gz|zst)",
    "text": r"\.txt(\.gz|\.zst)?",
    "parquet": r"\.parquet",
    "fasta": r"\.(fasta|fa|faa|fna)(\.gz|\.zst)?",
}
_KNOWN = ".jsonl, .json.gz, .txt and .fasta (each also as .gz or .zst), .jsonl.zst.tar and .parquet"
_TOO_LARGE = f"the record has more than {MAX_RECORD:,} characters. Split it up, and keep one record to a line."
_DECODER = json.JSONDecoder()
_BETWEEN_ITEMS = re.compile(r"\s*\[\s*"), re.compile(r"\s*(?:,\s*|(?=\]))")
# Tokenizers attach a space to the next word, so a cut before one seldom changes a token.
_CUTS = (
    re.compile(r".*\S(?= \S)", re.DOTALL),
    re.compile(r".*\S(?=\s+\S)", re.DOTALL),
    re.compile(r".*\S(?=\S)", re.DOTALL),
)


class Raw(NamedTuple):
    """``value`` is a line of JSON, a record, or what is wrong with one."""

    place: str
    value: str | dict[str, Any] | BadRecord
    size: int
    # A text file is one document, which comes in parts.
    first: bool = True
    last: bool = True


@dataclasses.dataclass
class Source:
    """``done`` of ``total`` counts stored bytes or, of a Hugging Face dataset, rows."""

    files: list[Path]
    passed_over: list[Path]
    total: int | None
    dataset: Any = None
    done: int = 0
    # Whether the first half of the files is translated, line by line, in the second.
    is_parallel: bool = False


def open_source(config: Config, output: Path) -> Source:
    data = config.setup.data
    if data.type == "huggingface":
        return _open_dataset(str(data.source), data.options, keeps_images=config.has_images)
    if data.target:
        return _open_parallel(data.source, data.target)
    # Images often lie beside the records that name them.
    apart = {output.resolve(), *[Path(str(config.setup.image_dir)).expanduser().resolve()] * config.has_images}
    files: list[Path] = []
    others: list[Path] = []
    for name in [data.source] if isinstance(data.source, str) else data.source:
        path = Path(name).expanduser()
        if not path.exists():
            raise FileNotFoundError(f"setup.data.source: {path} does not exist.")
        found = list(_walk(path, {*apart})) if path.is_dir() else [path]
        readable = [each for each in found if _kind(each) or (each == path and path.suffix.lower() == ".json")]
        if not readable:
            held = ", ".join(each.name for each in found[:5]) or "nothing"
            raise ValueError(f"setup.data.source: {path} has no data; found {held}. The kinds of file are {_KNOWN}.")
        files += readable
        others += sorted({*found} - {*readable})
    return Source(files, others, sum(each.stat().st_size for each in files))


def _open_parallel(source: str | list[str], target: str | list[str]) -> Source:
    sources, targets = (
        [Path(name).expanduser() for name in ([names] if isinstance(names, str) else names)]
        for names in (source, target)
    )
    if len(sources) != len(targets):
        raise ValueError(f"setup.data.target: it names {len(targets)} files, and source {len(sources)}. Pair them.")
    for key, paths in (("source", sources), ("target", targets)):
        for path in itertools.filterfalse(Path.is_file, paths):
            raise FileNotFoundError(f"setup.data.{key}: {path} is not a file. Name one with a sentence on each line.")
    return Source(sources + targets, [], sum(each.stat().st_size for each in sources), is_parallel=True)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Each once, whatever links lead to it."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.resolve() not in seen:
            seen.add(path.resolve())
            yield from _walk(path, seen) if path.is_dir() else [path]


def _kind(path: Path) -> str | None:
    return next((kind for kind, ending in _KINDS.items() if re.search(f"({ending})$", path.name.lower())), None)


def _open_dataset(name: str, options: dict[str, Any], *, keeps_images: bool) -> Source:
    import datasets

    what, options = f"setup.data.source: cannot load {name}", dict(options)
    if any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json")):
        split, _ = options.pop("split", None), options.pop("cache_dir", None)  # It is read where it lies.
        dataset = attempt(what, datasets.load_from_disk, name, **options)
        if split is not None:
            dataset = attempt(f"setup.data.split: {name} has no split {split!r}", lambda: dict(dataset.items())[split])
    else:
        dataset = attempt(what, datasets.load_dataset, name, **options)
    if isinstance(dataset, dict):
        if len(dataset) != 1:
            raise ValueError(f"setup.data.split: {name} has the splits {', '.join(dataset)}. Name one.")
        [dataset] = dataset.values()
    # As the bytes of their files, which are then stored unchanged.
    for column, kind in (dataset.features or {}).items() if keeps_images else ():
        if isinstance(getattr(kind, "feature", kind), datasets.Image):
            stored = datasets.Image(decode=False)
            dataset = dataset.cast_column(column, datasets.Sequence(stored) if hasattr(kind, "feature") else stored)
    files = [Path(each["filename"]) for each in getattr(dataset, "cache_files", ())]
    return Source(files, [], getattr(dataset, "num_rows", None), dataset)


def records(source: Source, config: Config) -> Iterator[Raw]:
    source.done, name, problem = 0, str(config.setup.data.source), None
    try:
        if source.dataset is not None:
            for record in _rows(name, source.dataset.with_format(None)):
                source.done += 1
                yield record
            return
        count = len(source.files) // (1 + source.is_parallel)
        for path, target in itertools.zip_longest(source.files[:count], source.files[count:]):
            name, before = f"{path} or {target}" if target else str(path), source.done
            with path.open("rb") as file:
                found = _pairs(path, file, target, config) if target else _of_file(path, file, config)
                for number, record in enumerate(found):
                    if (number % 64 == 0 or record.size > 4096) and not file.closed:
                        source.done = before + file.tell()
                    yield record
            source.done = before + path.stat().st_size
    except BadRecord as error:
        problem = str(error)
    except Exception as error:
        problem = f"Cannot read {name}: {str(error).strip().rstrip('.')}. If it is damaged or cut short, copy it again."
    # Unchained, as in `attempt`.
    if problem:
        raise OSError(problem)


def _of_file(path: Path, file: IO[bytes], config: Config) -> Iterator[Raw]:
    kind, key = _kind(path), config.processing.read_hook_kwargs.get("text_key", "text")
    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        yield from _rows(str(path), (row for batch in batches for row in _converted(batch)))
    elif kind == "tar":
        with tarfile.open(fileobj=file) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                yield from _json_lines(f"{path}/{member.name}", _text(archive.extractfile(member), member.name))
            # tarfile takes a header that is cut short for the end.
            if os.pread(file.fileno(), tarfile.BLOCKSIZE, archive.offset) != bytes(tarfile.BLOCKSIZE):
                raise EOFError("the archive has no end")
    elif kind == "text":
        yield from _parts(str(path), _text(file, path.name), key)
    elif kind == "fasta":
        yield from _sequences(str(path), _text(file, path.name), key)
    elif ".json" in path.name.lower() and ".jsonl" not in path.name.lower() and _is_array(path):
        yield from _array(str(path), _text(file, path.name))
    else:
        yield from _json_lines(str(path), _text(file, path.name))


def _text(file: Any, name: str, newline: str | None = None) -> IO[str]:
    """A byte that is not UTF-8 is kept, so that its line can be reported."""
    if codec := {".gz": "gzip", ".zst": "zstd"}.get(os.path.splitext(name)[1].lower()):
        file = pyarrow.CompressedInputStream(file, codec)
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline=newline)


def _undecoded(text: str) -> int | None:
    """Where the first byte is that was not UTF-8."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _checked(name: str, line: int, text: str, value: Any) -> Raw:
    if (at := _undecoded(text)) is not None:
        value = BadRecord(f"the byte {ord(text[at]) & 0xFF:#x} is not UTF-8. Save the file as UTF-8.")
    return Raw(f"{name}, line {line}", value, len(text))


def _json_lines(name: str, stream: IO[str]) -> Iterator[Raw]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            # It ends its block, so that the refusal does not wait for the rest of the line.
            yield Raw(f"{name}, line {number}", BadRecord(_TOO_LARGE), MAX_RECORD)
            while line and not line.endswith("\n"):
                line = stream.readline(MAX_RECORD)
        # Files that were joined with `cat` have a BOM in the middle.
        elif line := line.removeprefix("\ufeff").strip():
            yield _checked(name, number, line, line)


def _is_array(path: Path) -> bool:
    with path.open("rb") as file:
        return _text(file, path.name).read(_PART).lstrip().startswith("[")


def _array(name: str, stream: IO[str]) -> Iterator[Raw]:
    """One JSON list, as LLaVA's and DPR's data come, read an item at a time. No item can follow a broken one."""
    text, at, line, number = "", 0, 1, 0
    while True:
        start = _BETWEEN_ITEMS[bool(number)].match(text, at)
        try:
            if start and text.startswith("]", start.end()):
                break
            if not start:
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            value, end = _DECODER.raw_decode(text, start.end())
        except (ValueError, RecursionError) as error:
            if len(text) - at <= MAX_RECORD and (more := stream.read(max(_PART, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            line += text.count("\n", at, getattr(error, "pos", at))
            raise BadRecord(
                f"{name}, line {line}: item {number + 1} is not JSON, is cut short, or has more than {MAX_RECORD:,} "
                f"characters: {getattr(error, 'msg', error)!s:.100}. Mend the file."
            ) from None
        line, number = line + text.count("\n", at, start.end()), number + 1
        if not isinstance(value, dict):
            raise BadRecord(f"{name}, line {line}: item {number} must be an object, and is {value!r:.40}.")
        record = _checked(name, line, text[start.end() : end], value)
        yield record._replace(place=f"{record.place}, item {number}")
        line, at = line + text.count("\n", start.end(), end), end
    if (text[start.end() + 1 :] + stream.read(_PART)).strip():
        raise BadRecord(f"{name}: there is more after the end of its list. Keep one list, or one record to a line.")


def _pairs(path: Path, file: IO[bytes], target: Path, config: Config) -> Iterator[Raw]:
    keys = [config.processing.read_hook_kwargs.get(f"{side}_key", side) for side in ("source", "target")]
    with target.open("rb") as other:
        sides = _sentences(path, file), _sentences(target, other)
        for number, pair in enumerate(itertools.zip_longest(*sides), 1):
            if None not in pair:
                wrong = [each for each in pair if isinstance(each.value, BadRecord)]
                record = dict(zip(keys, (each.value for each in pair), strict=True))
                yield wrong[0] if wrong else Raw(pair[0].place, record, pair[0].size + pair[1].size)
            elif (pair[0] or pair[1]).value:
                short, long = (path, target) if pair[0] is None else (target, path)
                raise BadRecord(
                    f"{long}, line {number}: {short} has no such line. Each line must have its translation."
                )


def _sentences(path: Path, file: IO[bytes]) -> Iterator[Raw]:
    """A lone carriage return ends no line here, or every later pair would be wrong."""
    stream = _text(file, path.name, newline="\n")
    for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise BadRecord(f"{path}, line {number}: {_TOO_LARGE}")
        if number == 1 and not line.endswith("\n") and "\r" in line.strip():
            raise BadRecord(f"{path}: its lines end with a lone carriage return. End them with LF or CRLF.")
        yield _checked(str(path), number, line, line.strip())


def _parts(name: str, stream: IO[str], key: str) -> Iterator[Raw]:
    line, text, first = 1, "", True
    while more := stream.read(_PART):
        text += more
        if len(text) > MAX_RECORD:
            raise BadRecord(f"{name}, line {line}: more than {MAX_RECORD:,} blanks follow. Remove them.")
        if len(text) > _PART and (cut := next(filter(None, (each.match(text) for each in _CUTS)), None)):
            yield from _part(name, line, cut[0], key, first=first, last=False)
            line, text, first = line + cut[0].count("\n"), text[cut.end() :], False
    yield from _part(name, line, text, key, first=first, last=True)


def _part(name: str, start: int, text: str, key: str, *, first: bool, last: bool) -> Iterator[Raw]:
    """A line that is not UTF-8 is a bad record of its own, so that skipping it loses nothing else."""
    if _undecoded(text) is not None:
        lines = [_checked(name, number, each, {key: each}) for number, each in enumerate(text.split("\n"), start)]
        yield from (each._replace(first=False) for each in lines if isinstance(each.value, BadRecord))
        text = "\n".join(each.value[key] for each in lines if isinstance(each.value, dict))
    yield Raw(f"{name}, line {start}", {key: text}, len(text), first, last)


def _sequences(name: str, stream: IO[str], key: str) -> Iterator[Raw]:
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    headers: list[int] = []

    def lines() -> Iterator[str]:
        size = 0
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
            size = len(line) + (0 if line.startswith(">") else size)
            if line.startswith(">"):
                headers.append(number)
            elif not headers and line.strip() and not line.startswith((";", "#")):
                raise BadRecord(f"{name}, line {number}: a FASTA file starts with a header, such as `>name`.")
            if size > MAX_RECORD:
                raise BadRecord(f"{name}, line {headers[-1] if headers else number}: {_TOO_LARGE}")
            yield line

    for title, sequence in SimpleFastaParser(lines()):
        yield _checked(name, headers.pop(0), sequence, {"header": title, key: sequence})


def _converted(batch: Any) -> list[Any]:
    try:
        return list(batch.to_pylist())
    except (ValueError, OverflowError) as error:
        if len(batch) == 1:
            return [BadRecord(f"a value cannot be read: {error!s:.100}.")]
        return [row for at in range(len(batch)) for row in _converted(batch.slice(at, 1))]


def _rows(name: str, rows: Iterable[Any]) -> Iterator[Raw]:
    for number, row in enumerate(rows, 1):
        size = _size(row)
        yield Raw(f"{name}, row {number}", row if size <= MAX_RECORD else BadRecord(_TOO_LARGE), size)


def _size(value: Any) -> int:
    if isinstance(value, (dict, list)):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, (str, bytes)) else 4
