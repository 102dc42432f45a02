"""Log-likelihoods, with each context computed once and logits only where they are scored."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from lightning_wse.evals._subject import Subject

_T = TypeVar("_T")
Pair = tuple[list[int], list[int]]
Score = tuple[float, bool]
# Fewer would make the head's product slow.
_LEAST_LOGITS = 256


@dataclasses.dataclass
class Row:
    """A context, then each continuation but for its last token. A continuation sees only the context and itself."""

    context: tuple[int, ...]
    # By the number of their request.
    continuations: dict[int, list[int]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.context) + sum(len(each) - 1 for each in self.continuations.values())


def rows_of(pairs: Sequence[Pair], max_length: int, shares_up_to: float) -> list[Row]:
    """The longest first. As in lm-eval, a context loses its start if it does not fit with the continuation."""
    rows: list[Row] = []
    open_rows: dict[tuple[int, ...], Row] = {}
    for number, (whole, continuation) in enumerate(pairs):
        if len(continuation) > max_length:
            raise ValueError(f"An answer has {len(continuation)} tokens, and max_sequence_length is {max_length}.")
        context = tuple(whole[-(max_length + 1 - len(continuation)) :])
        row = open_rows.get(context)
        # Answers of one token need no mask.
        if row is None or not (
            len(row) + len(continuation) - 1 <= min(shares_up_to, max_length)
            or len(continuation) == 1 <= len(row) == len(context)
        ):
            rows.append(row := Row(context))
            open_rows[context] = row
        row.continuations[number] = continuation
    return sorted(rows, key=lambda row: -len(row))


def batches(items: Sequence[_T], length: Callable[[_T], int], tokens: int, count: int | None) -> Iterator[Sequence[_T]]:
    """Of ``items``, which come longest first. None is padded by more than a quarter, unless the batch is small."""
    start = 0
    while start < len(items):
        longest = length(items[start])
        end = min(len(items), start + (count or max(tokens // longest, 1)))
        while not count and (end - start) * longest > tokens // 4 and length(items[end - 1]) < 0.75 * longest:
            end -= 1
        yield items[start:end]
        start = end


def score(subject: Subject, rows: Sequence[Row], device: torch.device, budget: int) -> dict[int, Score]:
    width = len(rows[0])
    ids, positions, branches = (torch.zeros(len(rows), width, dtype=torch.long) for _ in range(3))
    places, targets, sizes = [], [], {}
    for index, row in enumerate(rows):
        start = len(row.context)
        tokens, own_positions, own_branches = [*row.context], [*range(start)], [0] * start
        for branch, (number, continuation) in enumerate(row.continuations.items(), 1):
            inputs = len(continuation) - 1
            places += [index * width + at for at in (start - 1, *range(len(tokens), len(tokens) + inputs))]
            targets += continuation
            sizes[number] = len(continuation)
            tokens += continuation[:-1]
            own_positions += range(start, start + inputs)
            own_branches += [branch] * inputs
        for table, values in ((ids, tokens), (positions, own_positions), (branches, own_branches)):
            table[index, : len(values)] = torch.tensor(values)
    branches = branches.to(device)
    if all(len(row.continuations) == 1 or len(row) == len(row.context) for row in rows):
        states = subject.states(ids.to(device), None, None)
    else:
        visible = ((branches[:, :, None] == branches[:, None]) | (branches[:, None] == 0)).tril()
        states = subject.states(ids.to(device), positions.to(device), visible)
    scored, back = torch.tensor(places, device=device).unique(return_inverse=True)
    states, wanted = states.flatten(0, 1)[scored], torch.tensor(targets, device=device)
    logprobs, greedy = torch.empty_like(wanted, dtype=torch.float32), torch.empty_like(wanted, dtype=torch.bool)
    step = max(budget // (8 * subject.vocab_size), _LEAST_LOGITS)
    for start in range(0, len(states), step):
        logits = subject.logits(states[start : start + step]).float()
        own = ((back >= start) & (back < start + step)).nonzero().flatten()
        at, chosen = back[own] - start, logits[back[own] - start, wanted[own]]
        best, token = logits.max(-1)
        # In place, since a second table of logits costs as much as the sum.
        total = logits.sub_(best[:, None]).exp_().sum(-1).log_()
        logprobs[own], greedy[own] = chosen - best[at] - total[at], token[at] == wanted[own]
    parts = zip(logprobs.cpu().split([*sizes.values()]), greedy.cpu().split([*sizes.values()]), strict=True)
    return {number: (float(each.sum()), bool(hits.all())) for number, (each, hits) in zip(sizes, parts, strict=True)}
