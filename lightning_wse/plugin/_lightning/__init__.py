"""Every private name of Lightning that this package depends on."""

from lightning.fabric.utilities.distributed import _init_dist_connection as init_dist_connection
from lightning.fabric.utilities.distributed import _sync_ddp_if_available as reduce_across_ranks
from lightning.fabric.utilities.init import _EmptyInit as EmptyInit
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher as ScriptLauncher
from lightning.pytorch.utilities.exceptions import _TunerExitException as TunerExit

__all__ = ["EmptyInit", "ScriptLauncher", "TunerExit", "init_dist_connection", "reduce_across_ranks"]
