"""Follows all the loaders of one of Lightning's loops, and puts them and its fetcher back in their place."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

from lightning.pytorch.utilities import CombinedLoader

from lightning_wse.plugin._patching import extended, swapped
from lightning_wse.plugin._position._fingerprint import fingerprint
from lightning_wse.plugin._position._loader import Mark, Position
from lightning_wse.plugin._position._memory import lost
from lightning_wse.plugin._position._random import Generators, States


class _Followed(CombinedLoader):
    _feed: "Feed"

    def __iter__(self) -> Any:
        # Only the iterator sees the stand-ins. `trainer.train_dataloader` stays the user's own.
        with swapped(self, _flattened=self._feed.stand_ins()):
            super().__iter__()
        self._feed.begin_pass()
        return self

    def __next__(self) -> Any:
        return self._feed.fetch(super().__next__)


class _Asleep:
    """Has a loader's length, which Lightning reads early on, and starts nothing."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def __len__(self) -> int:
        return len(self._position)

    def __iter__(self) -> Any:
        return iter(())


class Feed:
    """Validation starts at its beginning every time, so only its generators and persistent workers are followed."""

    def __init__(self, *, training: bool) -> None:
        self._training = training
        self.asleep = False
        self.combined: Any = None
        self.positions: list[Position] = []
        self._attached = contextlib.ExitStack()
        self._globals = Generators()
        self._marks: list[Mark] = []
        # The batch in hand, and the one that Lightning reads ahead from a loader with no length.
        self._fetches: collections.deque[dict[str, Any]] = collections.deque(maxlen=2)

    def attach(self, combined: CombinedLoader | None) -> None:
        if combined is self.combined and all(a is b.loader for a, b in zip(self._loaders, self.positions, strict=True)):
            return
        self._attached.close()
        self.combined = combined
        # A reload may return the same loader, with its persistent workers.
        old = {id(position.loader): position for position in self.positions}
        self.positions = [old.pop(id(each)) if id(each) in old else Position(each) for each in self._loaders]
        for position in old.values():
            position.close()
        if combined is not None:
            self._attached.enter_context(extended(combined, _Followed, _feed=self))

    @property
    def _loaders(self) -> list[Any]:
        return [] if self.combined is None else self.combined.flattened

    def _follows(self, position: Position) -> bool:
        return self._training or (position.persistent and not position.stateful)

    def stand_ins(self) -> list[Any]:
        if self.asleep:
            return [_Asleep(position) for position in self.positions]
        return [position if self._follows(position) else position.loader for position in self.positions]

    def begin_pass(self) -> None:
        self._fetches.clear()
        if self._training and not self.asleep:
            self._marks = [position.mark() for position in self.positions]

    def fetch(self, take: Any) -> Any:
        if self.asleep or not self._training:
            return take()
        mode = self.combined._iterator
        fetch = {
            "marks": self._marks,
            "index": mode._idx,
            "cycled": list(getattr(mode, "_consumed", ())),
            "random": self._globals.states(),
            "generators": self._generator_states(),
            "fingerprint": None,
        }
        try:
            item = take()
            fetch["fingerprint"] = fingerprint(item[0])
        except StopIteration:
            self._fetched(fetch)
            raise
        self._fetched(fetch)
        return item

    def _fetched(self, fetch: dict[str, Any]) -> None:
        self._fetches.append(fetch)
        self._marks = [position.mark() for position in self.positions]

    def _generator_states(self) -> list[States]:
        return [position.generators.states(only_found=True) for position in self.positions]

    def _restore_generators(self, states: list[States]) -> None:
        for position, each in zip(self.positions, states, strict=True):
            position.generators.restore(each)

    def shape(self) -> list[list[Any]]:
        """What must be the same for a saved place to mean anything."""
        return [[each.length, each.stateful, getattr(each.loader, "num_workers", 0)] for each in self.positions]

    def snapshot(self, fetcher: Any = None) -> dict[str, Any]:
        """Cheap enough to take for every batch."""
        state: dict[str, Any] = {"generators": self._generator_states()}
        if fetcher is None:
            return state | {"marks": [each.mark() if self._follows(each) else None for each in self.positions]}
        reads_ahead = fetcher.length is None and hasattr(fetcher, "batches")
        return state | {
            "marks": self._marks,
            "fetches": list(self._fetches)[-1 - reads_ahead :],
            "reads_ahead": reads_ahead,
            "fetched": fetcher.fetched,
        }

    def completed(self, snapshot: Mapping[str, Any], over: bool = True) -> dict[str, Any]:
        """Adds what is too slow for `snapshot`, and matters only once the pass is ``over``."""
        marks = snapshot["marks"]
        latest = [each.loader.state_dict() if each.stateful and self._training else None for each in self.positions]
        return {
            **snapshot,
            "shape": self.shape(),
            "memory": [position.memory.changes() if over else {} for position in self.positions],
            # A hook may have moved a stateful loader since its last batch.
            "edited": [a if b and repr(a) != repr(b["state"]) else None for a, b in zip(latest, marks, strict=False)],
        }

    def wake(self) -> None:
        self.asleep = False
        self.begin_pass()

    def follow(self, saved: Mapping[str, Any]) -> None:
        """Makes the next pass the one after the saved one."""
        for position, mark in zip(self.positions, saved["marks"], strict=True):
            if mark is not None:
                position.follow(mark)
        self.wake()
        self.settle(saved)

    def follow_others(self, saved: Mapping[str, Any]) -> bool:
        """Like `follow`, for loaders of another shape. False if they had more to carry over than epochs and seeds."""
        names = [name.rpartition(".")[2] for memory in saved["memory"] for name in memory]
        stateful = [each[1] for each in (*saved["shape"], *self.shape())]
        if len(saved["shape"]) != len(self.positions) or any(stateful) or any("epoch" not in name for name in names):
            return False
        self.wake()
        self.settle(saved)
        return True

    def settle(self, saved: Mapping[str, Any]) -> None:
        """Leaves the loaders as they were between two passes."""
        for position, memory, edited in zip(self.positions, saved["memory"], saved["edited"], strict=True):
            position.memory.restore(memory)
            if edited is not None:
                position.loader.load_state_dict(edited)
        self._restore_generators(saved["generators"])

    def seek(self, saved: Mapping[str, Any], fetcher: Any) -> tuple[Any, bool]:
        """Returns into the saved pass. Gives the last batch that was used, and whether it came out as it did before."""
        fetches = saved["fetches"]
        self._start_at(fetches[0]["marks"] if fetches else saved["marks"])
        iter(self.combined)
        if fetches:
            self.combined._iterator._idx = fetches[0]["index"]
            self.combined._iterator._consumed = list(fetches[0]["cycled"])
        items, same = [], True
        for fetch in fetches:
            self._globals.restore(fetch["random"])
            self._restore_generators(fetch["generators"])
            items.append(next(self.combined, None))
            same &= self._fetches[-1]["fingerprint"] == fetch["fingerprint"]
        self._restore_generators(saved["generators"])
        fetcher.fetched = saved["fetched"]
        if saved["reads_ahead"]:
            ahead = items.pop() if items else None
            fetcher.batches, fetcher.done = ([], True) if ahead is None else ([ahead], False)
        else:
            fetcher.done = fetcher.length is not None and fetcher.fetched >= fetcher.length
        return (items[-1][0] if items and items[-1] else None), same

    def seek_roughly(self, saved: Mapping[str, Any], fetcher: Any, done: int) -> None:
        """For loaders that differ from the saved ones: goes to where ``done`` batches of the epoch have been used."""
        marks = saved["fetches"][-1]["marks"] if saved["reads_ahead"] and saved["fetches"] else saved["marks"]
        rough: list[Mark | None] = []
        for index, position in enumerate(self.positions):
            known = index < len(marks) and saved["shape"][index][1] == position.stateful
            if not known and position.stateful:
                rough.append(None)
                continue
            count, length = done, position.length
            if length and known and (before := saved["shape"][index][0]) and length != fetcher.length:
                count = marks[index]["count"] * length // before
            state, tape = (marks[index]["state"], marks[index]["tape"]) if known else (None, None)
            rough.append({"count": count, "state": state, "tape": tape, "memory": None, "workers": None})
        self._start_at(rough)
        iter(fetcher)
        fetcher.fetched += done

    def _start_at(self, marks: list[Any]) -> None:
        self.asleep = False
        # Ends any workers that an earlier pass of this process has left.
        self.combined.reset()
        for position, mark in zip(self.positions, marks, strict=True):
            if mark is not None:
                position.seek(mark)


def forgotten(saved: Mapping[str, Any]) -> list[str]:
    """The attributes of samplers that had changed, and could not be saved."""
    marks = [mark for mark in saved["marks"] if mark]
    workers = [state for mark in marks if mark["workers"] for state in mark["workers"]["states"].values()]
    memories = [*saved["memory"], *(each["memory"] for each in (*marks, *workers))]
    return sorted({name for memory in memories for name in lost(memory)})
