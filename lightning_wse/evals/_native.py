"""Runs the native decoder at any positions, with a cache of keys and values."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_wse.evals._subject import Choose, Ended, as_list
from lightning_wse.models._decoder import Decoder
from lightning_wse.models._dtypes import compute_type
from lightning_wse.models._rotary import RotaryPositionEmbeddingHelper, Rotation
from lightning_wse.models._routing import Routing
from lightning_wse.plugin._patching import swapped


class Native:
    def __init__(self, decoder: Decoder) -> None:
        self.model, config = decoder, decoder.config
        self.vocab_size = config.vocab_size
        self.max_length: int | None = config.max_position_embeddings
        self.source = decoder._origin.source if decoder._origin and decoder._origin.has_tokenizer else None
        generating = decoder._origin and decoder._origin.generation_config
        self.ends = as_list(generating.get("eos_token_id") if generating else None)
        self.token_bytes = 4 * (3 * config.filter_size + 6 * config.hidden_size)
        self.cache_bytes = 8 * config.num_hidden_layers * config.hidden_size

    def shares_up_to(self, device: Any) -> float:
        # Sinkhorn's routing looks at the whole row.
        moe = self.model.config.moe
        return 0 if moe and moe.router_selection_nonlinearity == "sinkhorn" else math.inf

    def states(self, ids: Tensor, positions: Tensor | None, visible: Tensor | None) -> Tensor:
        if positions is None or visible is None:
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            visible = positions[:, :, None] >= positions[:, None]
        return self._run(ids, positions, positions, visible)

    def logits(self, states: Tensor) -> Tensor:
        return self.model._head(states)

    def _run(self, ids: Tensor, positions: Tensor, key_positions: Tensor, visible: Tensor) -> Tensor:
        decoder, config = self.model, self.model.config
        x = decoder._embedded(ids, positions)
        helper, rotation, bias = decoder.embedding_layer.position_embed_helper, None, x.new_zeros(())
        if isinstance(helper, RotaryPositionEmbeddingHelper):
            # From a table, since some scalings depend on the length of the sequence.
            table = helper(torch.arange(int(positions.max()) + 1, device=x.device))
            rotation = Rotation(*(part[positions] for part in table))
        elif helper is not None:
            bias = torch.stack([helper(*row) for row in zip(positions, key_positions, strict=True)])

        def mask(shown: Tensor) -> Tensor:
            return torch.where(shown[:, None], bias.to(compute_type(x)), -torch.inf)

        whole = windowed = mask(visible)
        if layers := set(config.windowed_layers):
            near = positions[:, :, None] - key_positions[:, None] < (config.attention_sliding_window_length or 0)
            windowed = mask(visible & (near | (key_positions[:, None] < (config.attention_sink_tokens or 0))))
        masks = [windowed if index in layers else whole for index in range(config.num_hidden_layers)]
        routing = Routing(ids) if config.moe else None
        # Nearly every pass has a shape of its own, which would be compiled anew.
        with torch.compiler.set_stance("force_eager") if config.compile_blocks else contextlib.nullcontext():
            states: Tensor = decoder.transformer_decoder(x, tgt_mask=masks, rotation=rotation, routing=routing)
        return states

    def generate(self, ids: Tensor, real: Tensor, most: int, choose: Choose, ended: Ended) -> list[list[int]]:
        made: list[list[int]] = [[] for _ in ids]
        rows, caches = list(range(len(ids))), []
        positions = keys = (real.cumsum(1) - 1).clamp(min=0)
        order = torch.arange(ids.shape[1], device=ids.device)
        # Padding sees itself, so that no query is without a key.
        visible = (real[:, None] & (order[:, None] >= order)) | (order[:, None] == order)
        with contextlib.ExitStack() as stack:
            for layer in self.model.transformer_decoder.layers:
                attention: Any = layer.self_attn
                caches.append(_Cache(attention._attend, ids.shape[1] + most))
                stack.enter_context(swapped(attention, _attend=caches[-1]))
            for _ in range(most):
                ids = choose(self.logits(self._run(ids, positions, keys, visible)[:, -1]), rows)[:, None]
                for row, token in zip(rows, ids.flatten().tolist(), strict=True):
                    made[row].append(token)
                going = [at for at, row in enumerate(rows) if not ended(row, made[row])]
                if not going:
                    break
                if len(going) < len(rows):
                    rows, ids, keys, real = [rows[at] for at in going], ids[going], keys[going], real[going]
                    for cache in caches:
                        cache.keep(going)
                positions = keys[:, -1:] + 1
                keys, real = torch.cat([keys, positions], 1), torch.cat([real, real[:, -1:]], 1)
                visible = real[:, None]
        return made


class _Cache:
    def __init__(self, attend: Callable[..., Tensor], capacity: int) -> None:
        self._attend, self._capacity = attend, capacity
        self._held: list[Tensor] = []
        self._used = 0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, is_causal: bool) -> Tensor:
        self._held = self._held or [each.new_empty(*each.shape[:2], self._capacity, each.shape[3]) for each in (k, v)]
        start, self._used = self._used, self._used + k.shape[2]
        for held, new in zip(self._held, (k, v), strict=True):
            held[:, :, start : self._used] = new
        return self._attend(q, *(held[:, :, : self._used] for held in self._held), mask, is_causal)

    def keep(self, rows: list[int]) -> None:
        self._held = [held[rows] for held in self._held]
