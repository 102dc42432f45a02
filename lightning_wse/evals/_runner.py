"""Serves requests from the live model, in as few passes as the budget allows, split among the ranks."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch

from lightning_wse.evals import _generation, _ranks, _scoring
from lightning_wse.evals._generation import Prompt, Sampling
from lightning_wse.evals._subject import Subject
from lightning_wse.evals._tokens import Tokens

# Below this a pass would be spent on streaming the weights.
_LEAST_TOKENS = 1024


@dataclasses.dataclass
class Runner:
    subject: Subject
    tokens: Tokens
    max_length: int
    batch_size: int | None
    device: torch.device
    # In bytes: for one block's activations, for the logits, and for the cache.
    budget: int
    computing: Callable[[], AbstractContextManager]
    # Every rank must then take part in every pass.
    is_sharded: bool

    def score(self, pairs: Sequence[_scoring.Pair]) -> list[_scoring.Score]:
        def work(share: slice) -> dict[int, _scoring.Score]:
            with self.computing():
                shares_up_to = self.subject.shares_up_to(self.device)
            rows = _scoring.rows_of(pairs, self.max_length, shares_up_to)[share]
            found: dict[int, _scoring.Score] = {}
            tokens = max(self.budget // self.subject.token_bytes, _LEAST_TOKENS)
            # A row that is too long for our masks must not be in a batch that has one.
            for _, alike in itertools.groupby(rows, lambda row: len(row) > shares_up_to):
                for batch in _scoring.batches([*alike], len, tokens, self.batch_size):
                    with self.computing():
                        found |= _scoring.score(self.subject, batch, self.device, self.budget)
            return found

        return _ranks.shared(len(pairs), work, self.is_sharded)

    def generate(self, requests: Sequence[tuple[str, Sequence[str], Sampling]], seed: int) -> list[str]:
        groups: dict[Sampling, list[Prompt]] = collections.defaultdict(list)
        for number, (text, stops, sampling) in enumerate(requests):
            self.check_room(sampling)
            ids = self.tokens.encode(text)[sampling.max_tokens - self.max_length :] or [self.tokens.prefix]
            own_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
            groups[sampling].append(Prompt(number, ids, [*filter(None, stops)], own_seed))

        def work(share: slice) -> dict[int, str]:
            found: dict[int, str] = {}
            for sampling, prompts in groups.items():
                found |= self._generate(sorted(prompts, key=lambda each: -len(each.ids))[share], sampling)
            return found

        return _ranks.shared(len(requests), work, self.is_sharded)

    def check_room(self, sampling: Sampling) -> None:
        if sampling.max_tokens >= self.max_length:
            raise ValueError(
                f"max_tokens: {sampling.max_tokens} new tokens leave no room for a prompt among {self.max_length}. "
                "Lower it, or raise max_sequence_length."
            )

    def _generate(self, prompts: list[Prompt], sampling: Sampling) -> dict[int, str]:
        found: dict[int, str] = {}
        tokens = max(self.budget // max(self.subject.cache_bytes, self.subject.token_bytes), _LEAST_TOKENS)
        for batch in _scoring.batches(
            prompts, lambda each: len(each.ids) + sampling.max_tokens, tokens, self.batch_size
        ):
            with self.computing():
                found |= _generation.generate(
                    self.subject, batch, sampling, self.tokens.decode, self.tokens.eos, self.device
                )
        return found
