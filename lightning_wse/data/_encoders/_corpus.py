"""The rows of many tables laid end to end, and an order that needs only a few of the tables at a time."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from lightning_wse.data._lists import read_meta, resolved
from lightning_wse.data._order import SampleOrder
from lightning_wse.data._settings import Folders
from lightning_wse.data._tables import Row, Table

# A file is read through to find its rows. With all files shuffled together, the first batch would read the corpus.
WINDOW = 32
# A file, and its rows according to `meta.dat`.
Listed = tuple[Path, int | None]


def listed(data_dir: Folders) -> list[Listed]:
    found: list[Listed] = []
    for name in data_dir if isinstance(data_dir, (list, tuple)) else [data_dir]:
        if (path := resolved(name, "data_dir")).is_file():
            found.append((path, None))
        elif (path / "meta.dat").is_file():
            found += [(file, count) for (file,), count in read_meta(path, "data_dir")]
        else:
            raise FileNotFoundError(
                f"data_dir {path} {'has no meta.dat' if path.exists() else 'does not exist'}. Name a CSV or TSV file, "
                "or a folder whose meta.dat has a line `<file> <rows>` for each."
            )
    return found


class Corpus:
    def __init__(self, files: Sequence[Listed], columns: Sequence[str], optional: Sequence[str] = ()) -> None:
        self._paths, self._columns, self._optional = [path for path, _ in files], columns, optional
        self._recent: OrderedDict[int, Table] = OrderedDict()
        self.counts: list[int] = []
        for number, (_, count) in enumerate(files):
            table = self._table(number)  # This checks its header.
            self.counts.append(len(table) if count is None else count)
        self._starts = [0, *itertools.accumulate(self.counts)]
        if not len(self):
            raise ValueError(f"data_dir: there are no rows in {', '.join(map(str, self._paths[:3])) or 'no files'}.")

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._counted(number)[index - self._starts[number]]

    def __iter__(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(map(self._counted, range(len(self._paths))))

    def _table(self, number: int) -> Table:
        if number not in self._recent:
            self._recent[number] = Table(self._paths[number], self._columns, "data_dir", self._optional)
            if len(self._recent) > 2 * WINDOW:
                self._recent.popitem(last=False)
        self._recent.move_to_end(number)
        return self._recent[number]

    def _counted(self, number: int) -> Table:
        if len(table := self._table(number)) != self.counts[number]:
            raise ValueError(
                f"{table.path} has {len(table):,} rows below its header, and {self.counts[number]:,} were expected. "
                "Restore the file, or correct its line in meta.dat."
            )
        return table


@dataclass(frozen=True, kw_only=True)
class WindowedOrder(SampleOrder):
    """Each epoch deals the files into groups, and shuffles the rows of one group after another."""

    counts: Sequence[int]

    def _shuffled(self, epoch: int) -> "_Windows":  # type: ignore[override]
        return _Windows(self.counts, self.seed + epoch)


class _Windows:
    """A permutation to be sliced, of which only one group is in memory."""

    def __init__(self, counts: Sequence[int], seed: int) -> None:
        generator, self._files = torch.Generator().manual_seed(seed), [0, *itertools.accumulate(counts)]
        files = torch.randperm(len(counts), generator=generator, device="cpu")
        self._groups = [each.tolist() for each in files.tensor_split(-(-len(counts) // WINDOW))]
        self._seeds = torch.randint(2**62, (len(self._groups),), generator=generator, device="cpu").tolist()
        self._starts = [0, *itertools.accumulate(sum(counts[file] for file in group) for group in self._groups)]
        self._held = -1, files

    def __getitem__(self, span: slice) -> torch.Tensor:
        pieces, start = [], span.start
        while start < span.stop:
            number = bisect.bisect_right(self._starts, start) - 1
            pieces.append(self._rows(number)[start - self._starts[number] : span.stop - self._starts[number]])
            start += len(pieces[-1])
        return torch.cat(pieces)

    def _rows(self, number: int) -> torch.Tensor:
        if self._held[0] != number:
            rows = torch.cat([torch.arange(*self._files[at : at + 2], device="cpu") for at in self._groups[number]])
            generator = torch.Generator().manual_seed(self._seeds[number])
            self._held = number, rows[torch.randperm(len(rows), generator=generator, device="cpu")]
        return self._held[1]
