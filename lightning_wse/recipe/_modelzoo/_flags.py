"""`cszoo`'s flags, and overrides by a Model Zoo file's own keys."""

import argparse
import dataclasses
from typing import Any, NoReturn

from lightning_wse.recipe import _yaml
from lightning_wse.recipe._arguments import normalize
from lightning_wse.recipe._errors import UsageError

_OVERRIDES = ("--trainer.init.", "--trainer.fit.", "--trainer.validate.", "--trainer.validate_all.")
_CLUSTER = "For a Cerebras cluster. It has no effect."


@dataclasses.dataclass(frozen=True)
class Flags:
    # Only those that were typed, under the names that a `runconfig` block has for them.
    runconfig: dict[str, Any]
    # Values by their dotted path under `trainer`.
    overrides: dict[str, Any]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Model Zoo files",
        "These override every phase. So does any key of the file, as in --trainer.init.loop.eval_frequency=100.",
        argument_default=argparse.SUPPRESS,
    )
    add = group.add_argument
    add("-o", "--model_dir", metavar="FOLDER", help="For checkpoints, events and logs.")
    add("--checkpoint_path", metavar="FILE", help="What to validate, or what the first phase starts from.")
    add("--load_checkpoint_states", metavar="NAMES", help="The entries to load, such as model,optimizer.")
    add("--disable_strict_checkpoint_loading", action="store_true", help="Tolerate missing and extra weights.")
    add("--target_device", type=str.upper, choices=("CSX", "CPU", "GPU"), help="The backend. CSX streams the weights.")
    add("--num_csx", type=int, metavar="N", help="The most GPUs that train as replicas.")
    add("--max_steps", type=int, metavar="N", help="The global step to stop at.")
    add("--eval_steps", type=int, metavar="N", help="Batches from each validation loader.")
    add("--logging", metavar="LEVEL", help="The log level.")
    for name in ("compile_only", "validate_only"):
        add(f"--{name}", action="store_true", help="Check the file, print its plan, and stop.")
    for name in ("job_labels", "mount_dirs", "python_paths"):
        add(f"--{name}", nargs="+", metavar="ITEM", help=_CLUSTER)
    for name in ("debug_args", "ini"):
        add(f"--{name}", nargs="*", metavar="KEY=VALUE", help=_CLUSTER)
    for name in ("credentials_path", "mgmt_address", "mgmt_namespace"):
        add(f"--{name}", metavar="TEXT", help=_CLUSTER)
    add("--job_priority", choices=("p1", "p2", "p3"), help=_CLUSTER)
    add("--disable_version_check", action="store_true", help=_CLUSTER)


def split_flags(args: list[str]) -> tuple[Flags, list[str]]:
    """The flags, and the rest of the command line."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    add_flags(parser)
    typed, rest = parser.parse_known_args(args)
    rest = normalize(rest)
    pairs = (option.removeprefix("--trainer.").partition("=") for option in rest if option.startswith(_OVERRIDES))
    overrides = {key: _yaml.load_value(value) for key, _, value in pairs}
    return Flags(vars(typed), overrides), [option for option in rest if not option.startswith(_OVERRIDES)]
