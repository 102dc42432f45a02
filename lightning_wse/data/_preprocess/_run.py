"""One run of preprocessing, from its config to its folder."""

import contextlib
import functools
import hashlib
import inspect
import itertools
import json
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lightning_wse._lock import holding
from lightning_wse.data._files import PUBLISHING, UNFINISHED, read_params
from lightning_wse.data._preprocess import _output
from lightning_wse.data._preprocess._config import Config
from lightning_wse.data._preprocess._job import Block, Job
from lightning_wse.data._preprocess._sources import Raw, open_source, records
from lightning_wse.data._preprocess._spool import SKIPPED, VERSION, Spool, State, saved_state
from lightning_wse.data._preprocess._workers import working


def say(message: str) -> None:
    tqdm.write(f"lightning-wse: {message}", file=sys.stderr)


class Run:
    """Making one checks the source and the tokenizer, and writes nothing."""

    def __init__(self, config: Config, folder: Path) -> None:
        for path in filter(Path.is_file, (folder, *folder.parents)):
            raise NotADirectoryError(f"setup.output_dir: {path} is a file. Name a folder.")
        self._config = config
        self._source = open_source(config, folder)
        self._job = Job(config)

    def fingerprint(self, *, by_content: bool) -> str:
        """Of all that decides the rows. Reading the content costs a pass over it."""
        config, job = self._config, self._job
        describe = _content if by_content else lambda *file: file
        files = [describe(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in self._source.files]
        kinds = ["".join(path.suffixes[-2:]) for path in self._source.files]
        if not files:
            # A dataset that is streamed or in memory. Only its records tell whether it is the same.
            files = [_of_records(records(self._source, config)) if by_content else uuid.uuid4().hex]
        data = config.setup.data if self._source.dataset is not None else None
        own = (config.hook, type(job.tokenizer.inner), type(getattr(job.mode, "generator", None)))
        parts = [VERSION, config.shaping(), files, kinds, data, job.tokenizer.digest(job.settings), [*map(_code, own)]]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]

    def write(self, folder: Path, fingerprint: str, *, overwrite: bool = False) -> None:
        staging, resume = folder / UNFINISHED, self._config.processing.resume_from_checkpoint
        self._give_notices()
        with holding(folder), contextlib.ExitStack() as stack:
            for other in sorted({*folder.glob("*.h5")} - {*_output.existing(folder)}):
                raise FileExistsError(f"setup.output_dir: the loaders would read {other} too. Name another folder.")
            is_publishing = (staging / PUBLISHING).exists()
            if (found := _output.existing(folder)) and not overwrite and not is_publishing:
                if (
                    resume
                    and _output.is_complete(folder)
                    and read_params(folder).get("lightning_wse", {}).get("fingerprint") == fingerprint
                ):
                    return say(f"{folder} is complete already.")
                raise FileExistsError(
                    f"setup.output_dir: {folder} already holds {found[0].name}. Name another folder, or replace its "
                    "dataset with --overwrite."
                )
            state = saved_state(staging, fingerprint) if resume is not False else None
            if state is None:
                self._start_afresh(folder, is_publishing)
            else:
                say(f"Going on with the unfinished run in {folder}.")
            spool = Spool(staging, state or State(fingerprint), stack)
            if not spool.state.is_complete:
                self._tokenize(spool)
            self._check_not_empty(spool)
            if absent := self._job.absent_regions(spool.state.counts):
                say(f"No record has a region or role named {', '.join(absent)}, so its setting has no effect.")
            if state is None or not is_publishing:
                with _bar("Writing", spool.state.counts["n_examples"], "rows") as bar:
                    _output.write_files(spool, self._job, bar.update)
            _output.publish(staging, folder, self._job, spool.state)
        say(f"{_summary(folder)} {self._job.mode.advice(folder, spool.state.counts)}".strip())

    def _give_notices(self) -> None:
        if idle := self._job.without_effect():
            say(f"These settings have no effect here: {', '.join(idle)}.")
        if others := self._source.passed_over:
            more = f" and {len(others) - 3} more" * (len(others) > 3)
            say(f"These files are of no known kind, and are not read: {', '.join(map(str, others[:3]))}{more}.")

    def _start_afresh(self, folder: Path, was_publishing: bool) -> None:
        # Part of a dataset would pass for a whole one once the marker is gone.
        for path in _output.existing(folder) if was_publishing else ():
            path.unlink()
        for path in folder.glob(f"{UNFINISHED}*"):
            shutil.rmtree(path)
        (folder / UNFINISHED).mkdir()

    def _tokenize(self, spool: Spool) -> None:
        source, job = self._source, self._job
        blocks = itertools.islice(job.blocks(records(source, self._config), source), spool.state.blocks, None)
        first = next(blocks)
        processes = 1 if first.is_last else self._config.processes
        unit = "B" if source.dataset is None else "rows"
        with working(job, processes) as stage, _bar("Tokenizing", source.total, unit) as bar:
            encoded = _sound(stage("encode", itertools.chain([first], blocks)))
            for block in _sound(stage("seal", _joined(job, encoded, spool.state.rest))):
                spool.add(block)
                bar.update(block.done - bar.n)

    def _check_not_empty(self, spool: Spool) -> None:
        if not spool.state.counts.get("n_examples"):
            first = (spool.folder / SKIPPED).open(encoding="utf-8")
            with first:
                why = f"Skipped: {_reasons(spool.state.reasons)}. The first is {first.readline().strip()}"
            shutil.rmtree(spool.folder)
            source = self._config.setup.data.source
            raise ValueError(f"{source} gives no sample. {why if spool.state.reasons else 'It holds no record.'}")


def _sound(blocks: Iterable[Block]) -> Iterator[Block]:
    for block in blocks:
        if block.error:
            raise ValueError(block.error)
        yield block


def _joined(job: Job, blocks: Iterable[Block], rest: list[list[int]]) -> Iterator[Block]:
    for block in blocks:
        rest = job.join(block, rest).rest
        yield block


def _bar(what: str, total: int | None, unit: str) -> Any:
    """In a log it appears only if the work takes a while, and then seldom."""
    pace = {} if sys.stderr.isatty() else {"mininterval": 10, "maxinterval": 60, "delay": 2}
    return tqdm(desc=what, total=total, unit=unit, unit_scale=True, file=sys.stderr, **pace)


@functools.cache
def _content(path: Path, size: int, modified: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return digest.hexdigest()


def _of_records(found: Iterable[Raw]) -> str:
    digest = hashlib.sha256()
    for record in found:
        digest.update(ascii(record.value).encode())
    return digest.hexdigest()


def _code(thing: Any) -> str:
    """The text of a user's module, so that an edit to it makes other data."""
    module = inspect.getmodule(thing)
    is_users = module is not None and module.__name__.partition(".")[0] not in ("lightning_wse", "transformers")
    path = getattr(module, "__file__", None) if is_users else None
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if path and Path(path).is_file() else ""


def _reasons(reasons: dict[str, int]) -> str:
    return "; ".join(f"{reason} ({count:,})" for reason, count in reasons.items())


def _summary(folder: Path) -> str:
    counts = read_params(folder)["post-process"]
    made = f"Wrote {counts['n_examples']:,} samples from {counts['successful_files']:,} records to {folder}."
    if counts["num_tokens"]:
        made += f" They have {counts['num_tokens']:,} tokens, {counts['loss_valid_tokens']:,} of them with loss."
    return made + (
        f" Skipped, as {folder / SKIPPED} lists: {_reasons(counts['skipped'])}." if counts["skipped"] else ""
    )
