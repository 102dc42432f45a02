"""Runs one of transformers' causal language models."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from lightning_wse.evals._subject import Choose, Ended, as_list
from lightning_wse.models._attention import softcap

_LENGTH_KEYS = ("n_positions", "max_position_embeddings", "n_ctx")
_WINDOW_KEYS = ("sliding_window", "window_size", "attention_chunk_size")


class _Reached(Exception):
    """Ends a pass before the head, and carries the head's input."""


class Transformers:
    """Whether a model takes our masks, and whether its head can run apart, is found by trying it on a few tokens."""

    def __init__(self, model: Any, is_sharded: bool) -> None:
        self.model = model
        self._config = config = model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.max_length = next((getattr(config, key) for key in _LENGTH_KEYS if hasattr(config, key)), None)
        self.source: str | None = model.name_or_path or None
        self.ends = as_list(model.generation_config.eos_token_id)
        width = getattr(config, "hidden_size", 4096)
        self.token_bytes = 4 * (3 * (getattr(config, "intermediate_size", None) or 4 * width) + 6 * width)
        self.cache_bytes = 8 * getattr(config, "num_hidden_layers", 32) * width
        # The hooks that gather sharded weights need each pass to reach its end.
        self._head_is_apart = not is_sharded
        self._shares: bool | None = None

    def shares_up_to(self, device: Any) -> float:
        if self._shares is None:
            self._probe(device)
        windows = [getattr(self._config, key, None) for key in _WINDOW_KEYS]
        return min([math.inf, *filter(None, windows)]) if self._shares else 0

    def _probe(self, device: Any) -> None:
        """The tokens 1, 2 and then either 3, 4 or 5, 6."""
        ids = torch.tensor([[1, 2, 5, 6], [1, 2, 3, 4]], device=device) % self.vocab_size
        expected = self.model(input_ids=ids, use_cache=False).logits[0]

        def agrees(*inputs: Any, places: Any) -> bool:
            try:
                found = self.logits(self.states(*inputs)[0, places])
            except Exception:
                return False
            tolerance = 1e-4 if expected.dtype in (torch.float32, torch.float64) else 2e-2
            return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance * expected.std())

        self._head_is_apart &= agrees(ids, None, None, places=slice(None))
        self.token_bytes += 4 * self.vocab_size * (not self._head_is_apart)
        branch = torch.tensor([0, 0, 1, 1, 2, 2], device=device)
        visible = ((branch[:, None] == branch) | (branch == 0)).tril()[None]
        positions = torch.tensor([[0, 1, 2, 3, 2, 3]], device=device)
        self._shares = agrees(torch.cat([ids[1], ids[0, 2:]])[None], positions, visible, places=[0, 1, 4, 5])

    def states(self, ids: Tensor, positions: Tensor | None, visible: Tensor | None) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if visible is not None:
            hidden = torch.finfo(dtype := self.model.dtype).min
            inputs |= {"position_ids": positions, "attention_mask": (~visible[:, None]).to(dtype) * hidden}
        if not self._head_is_apart:
            logits: Tensor = self.model(**inputs).logits
            return logits
        taken: list[Tensor] = []

        def take(module: Any, args: tuple[Tensor, ...]) -> None:
            taken.append(args[0])
            raise _Reached

        with self.model.get_output_embeddings().register_forward_pre_hook(take), contextlib.suppress(_Reached):
            self.model(**inputs)
        return taken[0]

    def logits(self, states: Tensor) -> Tensor:
        if not self._head_is_apart:
            return states
        logits: Tensor = self.model.get_output_embeddings()(states)
        bound = getattr(self._config, "final_logit_softcapping", None)
        return softcap(logits, bound) if bound else logits

    def generate(self, ids: Tensor, real: Tensor, most: int, choose: Choose, ended: Ended) -> list[list[int]]:
        rows, made, over = list(range(len(ids))), [[] for _ in ids], [False] * len(ids)  # type: ignore[var-annotated]

        def force(_: Tensor, logits: Tensor) -> Tensor:
            """The choice is ours, so that a sample does not depend on the others in its batch."""
            return torch.full_like(logits, -torch.inf).scatter_(1, choose(logits, rows)[:, None], 0)

        def stop(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            for row, token in enumerate(tokens[:, -1].tolist()):
                if not over[row]:
                    made[row].append(token)
                    over[row] = ended(row, made[row])
            return torch.tensor(over, device=tokens.device)

        self.model.generate(
            input_ids=ids,
            attention_mask=real.long(),
            max_new_tokens=most,
            max_length=None,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=0,
            logits_processor=[force],
            stopping_criteria=[stop],
        )
        return made
