"""Reports where a model's parameters are."""

import re
from collections.abc import Sequence
from typing import Any

from torch.nn import Module
from torch.nn.parameter import is_lazy

from lightning_wse.callbacks._base import Callback
from lightning_wse.callbacks._view import TrainerView


class CountParams(Callback):
    """Prints the table `parameter_counts` when a fit starts, and logs it. A tied weight counts once.

    Args:
        search_and_replace: Pairs of a regular expression and its replacement. Parameters whose names are the same
            afterwards share a row.
    """

    def __init__(self, search_and_replace: Sequence[tuple[str, str]] | None = None) -> None:
        self._pairs = []
        for pair in search_and_replace or ():
            if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(each, str) for each in pair):
                raise ValueError(f"search_and_replace takes pairs of a pattern and its replacement, not {pair!r}.")
            try:
                re.sub(*pair, "")
            except (re.error, IndexError) as error:
                raise ValueError(f"search_and_replace: {list(pair)} is not a valid substitution: {error}.") from None
            self._pairs.append(pair)

    def _table(self, model: Module) -> str:
        rows: dict[str, tuple[int, int]] = {}
        for name, parameter in model.named_parameters():
            for pattern, replacement in self._pairs:
                name = re.sub(pattern, replacement, name)
            count = 0 if is_lazy(parameter) else parameter.numel()
            total, trainable = rows.get(name, (0, 0))
            rows[name] = total + count, trainable + count * parameter.requires_grad
        whole = sum(total for total, _ in rows.values()), sum(trainable for _, trainable in rows.values())
        # As code, so that Markdown leaves underscores and stars alone.
        named = [("`" + name.replace("|", "\\|").replace("`", "'") + "`", counts) for name, counts in rows.items()]
        lines = ["| Name | Parameters | Trainable | Share |", "| --- | ---: | ---: | ---: |"]
        for name, (total, trainable) in (*named, ("Total", whole)):
            lines.append(f"| {name} | {total:,} | {trainable:,} | {total / max(whole[0], 1):.1%} |")
        return "\n".join(lines)

    def on_fit_start(self, trainer: TrainerView, train_dataloader: Any, val_dataloader: Any, loop: Any) -> None:
        if trainer._is_global_zero:
            table = self._table(trainer.model)
            trainer.logger.info("Parameter counts:\n%s", table)
            # Whether or not this step logs, since it is said only once.
            for logger in trainer.loggers:
                trainer._send(logger, {"parameter_counts": table})
