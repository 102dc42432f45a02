"""Puts the settings of a legacy `runconfig` block, which `cszoo`'s flags share, in their places in a trainer."""

from typing import Any

from lightning_wse.callbacks._flags import KNOWN_FLAGS
from lightning_wse.recipe._modelzoo._components import named
from lightning_wse.recipe._modelzoo._phase import COMMANDS
from lightning_wse.recipe._modelzoo._sections import Section, inner, listed, put, required, section
from lightning_wse.trainer import _defaults


def _under(parent: str, names: str) -> dict[str, str]:
    return {name: f"{parent}.{name}" for name in names.split()}


PLACES = {
    **_under("loop", "num_steps max_steps num_epochs steps_per_epoch eval_frequency eval_steps"),
    **_under("checkpoint", "autoload_last_checkpoint disable_strict_checkpoint_loading save_initial_checkpoint"),
    **_under("logging", "log_steps wsc_log_level enable_act_frequency"),
    **_under("backend", "compile_dir compile_only validate_only enable_distributed main_process_id dist_backend"),
    **_under("backend", "init_method sync_batchnorm memoryx memoryx_dir device_budget"),
    **_under("backend.cluster_config", "num_csx num_workers_per_csx mgmt_address mgmt_namespace credentials_path"),
    **_under("backend.cluster_config", "mount_dirs python_paths job_labels job_priority job_time_sec"),
    "disable_version_check": "backend.cluster_config.disable_version_check",
    "num_wgt_servers": "backend.cluster_config.max_wgt_servers",
    "num_act_servers": "backend.cluster_config.max_act_per_csx",
    "target_device": "backend.backend_type",
    "checkpoint_steps": "checkpoint.steps",
    "logging": "logging.log_level",
    "model_dir": "model_dir",
    "seed": "seed",
}
_ARGUMENTS = {
    "load_checkpoint_states": ("callbacks", "LoadCheckpointStates", "load_checkpoint_states"),
    "max_checkpoints": ("callbacks", "KeepNCheckpoints", "n"),
    "hf_cache_dir": ("callbacks", "HFCacheDir", "cache_dir"),
    "debug_args_path": ("callbacks", "DebugArgsPath", "debug_args_path"),
    "summary_dir": ("loggers", "TensorBoardLogger", "summary_dir"),
    "legacy_event_dirs": ("loggers", "TensorBoardLogger", "legacy_event_dirs"),
    **{
        flag.rpartition(".")[2]: ("callbacks", "GlobalFlags", flag)
        for flag in KNOWN_FLAGS
        if flag.startswith(("csx.debug.", "csx.performance.transfer"))
    },
}
_SWITCHES = {
    "check_loss_values": "CheckLoss",
    "log_input_summaries": "LogInputSummaries",
    "dump_activations": "DumpActivations",
}
# Of releases before 2.4, which has no place for them either.
_OBSOLETE = (
    *("dist_addr", "execution_strategy", "experimental_api", "multireplica", "num_replicas", "save_losses"),
    *("use_appliance_data", "use_cs_grad_accum"),
)
_OTHERS = ("mode", "checkpoint_path", "precision_opt_level", "op_profiler_config", "experimental")


def apply_runconfig(trainer: Section, given: Any) -> list[str]:
    """Returns the settings that have no effect."""
    keys = section(given, "runconfig", (*PLACES, *_ARGUMENTS, *_SWITCHES, *_OBSOLETE, *_OTHERS))
    keys = {key: value for key, value in keys.items() if value is not None or key == "eval_frequency"}
    init = inner(trainer, "init", "trainer")
    for key, value in keys.items():
        if key in PLACES:
            put(init, PLACES[key], value, "trainer.init")
        elif key in _ARGUMENTS:
            where, name, argument = _ARGUMENTS[key]
            configure(init, where, name, {argument: value})
        elif key in _SWITCHES:
            switch(init, _SWITCHES[key], value)
    if "checkpoint_path" in keys:
        for command in COMMANDS.keys() & trainer.keys():
            put(trainer, f"{command}.{COMMANDS[command][1]}", keys["checkpoint_path"])
    # Without that section nothing is computed in 16 bits, and it must stay so.
    if "precision_opt_level" in keys:
        init["precision"] = init.get("precision") or {"enabled": False}
        put(init, "precision.precision_opt_level", keys["precision_opt_level"], "trainer.init")
    if "op_profiler_config" in keys:
        configure(init, "callbacks", "OpProfiler", section(keys["op_profiler_config"], "runconfig.op_profiler_config"))
    experimental = section(keys.get("experimental"), "runconfig.experimental", ("listeners",))
    for listener in listed(experimental.get("listeners")):
        arguments = section(listener, path := "runconfig.experimental.listeners")
        name = str(required(arguments, "listener_type", path))
        del arguments["listener_type"]
        init["callbacks"] = [*listed(init.get("callbacks")), {name: arguments}]
    return [f"runconfig.{key}" for key in keys if key in _OBSOLETE]


def configure(init: Section, where: str, name: str, arguments: Section | None) -> None:
    """Adds to the arguments of the callback or logger of that name, which is listed first if need be. None removes."""
    items = init[where] = list(listed(init.get(where)))
    for index, item in enumerate(items):
        spelled, earlier = named(item, f"trainer.init.{where}")
        if spelled.lower() == name.lower():
            path = f"trainer.init.{where}.{spelled}"
            items[index] = {spelled: None if arguments is None else section(earlier, path) | arguments}
            return
    items.append({name: arguments})


def switch(init: Section, name: str, on: Any) -> None:
    configure(init, "callbacks", name, {} if on else None)
    if not on and name not in _defaults.NAMES:
        init["callbacks"] = [item for item in init["callbacks"] if [name.lower()] != [key.lower() for key in item]]
