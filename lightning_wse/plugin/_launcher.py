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

# Groups are slow to make and keep sockets open, so the next run takes them over: for each default group, the last
# ones made and their timeout. That is None after a failure, which may have left a collective unfinished.
_made: "weakref.WeakKeyDictionary[Any, tuple[Groups, timedelta | None]]" = weakref.WeakKeyDictionary()
_LOST_CONNECTION = re.compile(r"gloo|NCCL")


def _is_clean_exit(error: BaseException) -> bool:
    return not error.code if isinstance(error, SystemExit) else isinstance(error, TunerExit)


class Launcher(ScriptLauncher):
    """It wraps a whole run, and so hears of an error before any callback that may wait for the other ranks."""

    groups: Groups | None = None
    health: Health | None = None

    def connect(self, node_rank: int, timeout: timedelta) -> None:
        earlier, earlier_timeout = _made.get(dist.group.WORLD, (None, None))
        self.groups = earlier if earlier and earlier_timeout == timeout else Groups.create(node_rank, timeout)
        if earlier and earlier is not self.groups:
            earlier.destroy()
        _made[dist.group.WORLD] = self.groups, None
        self.health, self._timeout = Health(self.groups.health), timeout

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.groups = self.health = None
        try:
            result = super().launch(function, *args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)
        return result

    def _end(self, error: BaseException | None) -> None:
        if self.health is None or self.groups is None:
            return
        # An exit on one rank alone is a failure to the others.
        if error is None or (_is_clean_exit(error) and self.health.finish(GRACE_SECONDS)):
            self.health.finish()
            if self.health.failure is None and dist.group.WORLD is not None:
                _made[dist.group.WORLD] = self.groups, self._timeout
        else:
            self.health.fail(error)
        is_echo = isinstance(error, RuntimeError) and _LOST_CONNECTION.search(str(error))
        if self.health.failure is not None and (error is None or is_echo):
            raise RuntimeError(self.health.failure) from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "procs": [], "groups": None, "health": None}
