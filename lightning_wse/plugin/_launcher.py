"""Lightning's own launcher, except that no rank outlives the failure of another."""

import re
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_wse.plugin._lightning import ScriptLauncher, TunerExit
from lightning_wse.streaming.swarmx._groups import Groups
from lightning_wse.streaming.swarmx._health import GRACE_SECONDS, Health

# Groups are slow to make and keep sockets open, so they last as long as the default group and their good order do.
_made: "weakref.WeakKeyDictionary[Any, dict[timedelta, Groups]]" = weakref.WeakKeyDictionary()
_LOST_CONNECTION = re.compile(r"gloo|NCCL")


def _is_clean_exit(error: BaseException) -> bool:
    return not error.code if isinstance(error, SystemExit) else isinstance(error, TunerExit)


class Launcher(ScriptLauncher):
    """It wraps a whole run, and so hears of an error before any callback that may wait for the other ranks."""

    groups: Groups | None = None
    _health: Health | None = None

    def connect(self, node_rank: int, timeout: timedelta) -> None:
        made = _made.setdefault(dist.group.WORLD, {})
        if timeout not in made:
            made[timeout] = Groups.create(node_rank, timeout)
        self.groups = made[timeout]
        self._health = Health(self.groups.health)

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = super().launch(function, *args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)
        return result

    def _end(self, error: BaseException | None) -> None:
        health, self._health, self.groups = self._health, None, None
        if health is None:
            return
        if error is None:
            health.finish()
        elif _is_clean_exit(error):
            health.finish(GRACE_SECONDS)
        else:
            _made.clear()
            health.fail(error)
        is_echo = isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error))
        if health.failure is not None and (error is None or is_echo):
            _made.clear()
            raise RuntimeError(health.failure) from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "procs": [], "groups": None, "_health": None}
