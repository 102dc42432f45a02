"""Turns a command line, and the files that it names, into parsed phases."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from lightning_wse._checks import nearest
from lightning_wse.recipe import _modelzoo, _train_form, _yaml
from lightning_wse.recipe._arguments import recipes_and_options, take
from lightning_wse.recipe._builder import TRAINER_COMMANDS, Builder
from lightning_wse.recipe._errors import UsageError, placed
from lightning_wse.recipe._limits import MAX_PHASES
from lightning_wse.recipe._overrides import merging_mappings, replacing_classes, without_replaced
from lightning_wse.recipe._parser import Layer
from lightning_wse.recipe._phase import OWN_KEYS, Phase, check_own_keys, label_of, notify
from lightning_wse.simple_train import SimpleTrainConfig

_PRINT_FLAGS = ("skip_default", "skip_unset")


class Recipe:
    """One without `phases` has a single phase. ``command`` is None where nothing will run."""

    def __init__(self, command: str | None, args: Sequence[str]) -> None:
        self.command = command
        self.check_only = False
        # Of a Model Zoo file: the settings without effect, those of other commands, and each phase in that form.
        self.notices: list[str] = []
        self.left_out: list[str] = []
        self.params: list[dict[str, Any]] = []
        self._spell: Callable[[str], str] = str
        flags, rest = _modelzoo.split_flags(list(args))
        self.files, self.options = recipes_and_options(rest)
        self.layers = [self._read(source, flags) for source in self.files]
        if self._spell is str:
            self.options = recipes_and_options(args)[1]
        self.place = ", ".join(layer.path for layer in self.layers if layer.path)
        self.has_train_section = self._spell is str and _train_form.recognizes(self.layers, self.options)
        if self.has_train_section and not self._asks_for_help:
            self._translate_train_section()
        self._method = command if command in TRAINER_COMMANDS else "validate" if command else "fit"
        self._holder = max((at for at, each in enumerate(self.layers) if "phases" in each.settings), default=None)
        self.has_phases = self._holder is not None
        self.print_flags, self.options = take(self.options, "--print_config")
        self._given_ckpt_paths, self.options = take(self.options, "--ckpt_path")

    def _read(self, source: str, flags: _modelzoo.Flags) -> Layer:
        path = "" if _yaml.is_inline(source) and not os.path.exists(source) else source
        with placed(path or "--config"):
            repeated: list[str] = []
            document = _yaml.read(path, repeated) if path else _yaml.load(source.encode(), repeated)
            if _modelzoo.recognizes(document):
                translation = _modelzoo.translate(document, self.command, flags)
                document, self.check_only = translation.config, translation.check_only
                self.left_out = translation.left_out
                self._spell, self.notices, self.params = translation.spell, translation.notices, translation.params
                # Model Zoo ships such a file, and it has to mean here what it means there.
                for complaint in repeated[:10]:
                    notify(f"{path or '--config'}: {complaint}. As in Model Zoo, the later one replaces the earlier.")
            elif repeated:
                raise UsageError(repeated[0])
        return Layer(document, path)

    def _translate_train_section(self) -> None:
        with placed(self.place):
            self.layers, self.options, notices = _train_form.translate(self.layers, self.options, self.command)
        self._spell = _train_form.spell
        for notice in notices:
            notify(": ".join(filter(None, [self.place, notice])))

    @property
    def _asks_for_help(self) -> bool:
        return any(option in ("-h", "--help") for option in self.options)

    @property
    def is_as_written(self) -> bool:
        """Whether its one file says everything."""
        return len(self.layers) == 1 and not self.options and not self._given_ckpt_paths

    @property
    def ckpt_path(self) -> str | None:
        """Where the recipe as a whole starts from."""
        in_files = [layer.settings["ckpt_path"] for layer in self.layers if "ckpt_path" in layer.settings]
        path = [None, *in_files, *self._given_ckpt_paths][-1]
        if not isinstance(path, str | None):
            raise UsageError(f"{self.place}: ckpt_path: expected str or null, got {path!r:.80}")
        return None if path == "null" else path or None

    @functools.cached_property
    def phases(self) -> list[Phase]:
        if self._asks_for_help:
            self._print_help()
        return [self.parse(index) for index in range(len(self._entries))]

    @functools.cached_property
    def _entries(self) -> list[dict[str, Any]]:
        entries = [{}] if self._holder is None else self.layers[self._holder].settings["phases"]
        with placed(self.place):
            if not isinstance(entries, list) or not entries:
                raise UsageError("phases: expected a list with one mapping of overrides for each phase.")
            if len(entries) > MAX_PHASES:
                raise UsageError(f"phases: a recipe may have {MAX_PHASES} phases, and this has {len(entries)}.")
            for index, entry in enumerate(entries):
                if not isinstance(entry, dict):
                    raise UsageError(f"phase {index + 1}: expected a mapping, or {{}} for none, got {entry!r:.80}")
                if "name" in entry and any(entry["name"] == each.get("name") for each in entries[:index]):
                    raise UsageError(f"phase {index + 1}: name: an earlier phase is also named {entry['name']!r}.")
            prefixes = [prefix for index, entry in enumerate(entries) for prefix in _prefixes(index, entry)]
            for option in self.options:
                if option.startswith("--phases.") and not option.startswith(tuple(prefixes)):
                    given, names = option.split(".")[1], [prefix[len("--phases.") : -1] for prefix in prefixes]
                    raise UsageError(
                        f"{option.partition('=')[0]}: write --phases.PHASE.KEY=VALUE, where PHASE is one of "
                        f"{', '.join(names[:20])}.{nearest(given, names)}"
                    )
        return entries

    def parse(self, index: int, method: str | None = None) -> Phase:
        """The phase anew, for its own Trainer method or for ``method``."""
        entry = self._entries[index]
        own = {key: entry[key] for key in OWN_KEYS if entry.get(key) is not None}
        options = [option for option in self.options if not option.startswith("--phases.")]
        place = ": ".join(filter(None, [self.place, label_of(index, own) if self.has_phases else ""]))
        with placed(place, self._spell):
            for option in self.options:
                for prefix in filter(option.startswith, _prefixes(index, entry)):
                    key, _, value = option.removeprefix(prefix).partition("=")
                    if key in OWN_KEYS:
                        own[key] = _yaml.load_value(value)
                    else:
                        options.append(f"--{key}={value}")
            own = {key: value for key, value in own.items() if value is not None}
            check_own_keys(own)
            for key in map(str, _without(entry, *OWN_KEYS)):
                if "." not in key and (hint := nearest(key, OWN_KEYS)):
                    raise UsageError(f"{key}: unknown key.{hint}")
            method = method or (own.get("command", "fit") if self.has_phases else self._method)
            builder = Builder(method, self._layers_of(entry, own.pop("inherit", True), method), options)
        return Phase(index, own, builder, place, self._spell)

    def _layers_of(self, entry: dict[str, Any], inherit: bool, method: str) -> list[Layer]:
        layers = [Layer(_without(each.settings, "phases", "ckpt_path"), each.path) for each in self.layers]
        if self._holder is None:
            return layers
        # These belong to the evaluating methods alone, so they may be there for the phase's own command only.
        foreign = () if method == entry.get("command", "fit") else ("verbose", "return_predictions")
        override, path = _without(entry, *OWN_KEYS, *foreign), self.layers[self._holder].path
        if not inherit:
            return [Layer(override, path), *layers[self._holder + 1 :]]
        for layer in layers:
            override = replacing_classes(override, layer.settings)
        layers = [Layer(without_replaced(each.settings, override), each.path) for each in layers]
        return [*layers, Layer(merging_mappings(override, [each.settings for each in layers]), path)]

    def dump(self) -> str:
        """The recipe with every setting filled in. It runs again, and each of its phases is complete."""
        flags = set(",".join(self.print_flags).split(",")) - {""}
        start = {"ckpt_path": self.ckpt_path}
        if not self.has_phases:
            builder = self.phases[0].builder
            builder.config.ckpt_path = self.ckpt_path
            return builder.dump(**dict.fromkeys(flags, True))
        dumps = [_yaml.load_own(phase.builder.dump(**dict.fromkeys(flags, True))) for phase in self.phases]
        entries = [
            {**phase.own, "inherit": False, **_without(settings, "ckpt_path")}
            for phase, settings in zip(self.phases, dumps, strict=True)
        ]
        return _yaml.dump({**_without(dumps[0], "verbose", "return_predictions"), **start, "phases": entries})

    def print_if_asked(self) -> None:
        if not self.print_flags:
            return
        unknown = set(",".join(self.print_flags).split(",")) - {"", *_PRINT_FLAGS}
        if unknown:
            raise UsageError(f"--print_config takes the flags {' and '.join(_PRINT_FLAGS)}, not {min(unknown)!r}.")
        print(self.dump(), end="")
        raise SystemExit(0)

    def _print_help(self) -> None:
        extra = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False)
        extra.add_argument_group("Phases").add_argument(
            "--phases.PHASE.KEY", metavar="VALUE", help="An option for one phase, by its name or its number from 1."
        )
        fields = ", ".join(each.name for each in dataclasses.fields(SimpleTrainConfig))
        extra.add_argument_group("SimpleTrainConfig").add_argument(
            "--train.FIELD", metavar="VALUE", help=f"A field of a recipe's `train:` section: {fields}."
        )
        _modelzoo.add_flags(extra)
        try:
            Builder(self._method, [], ["--help"])
        finally:
            print(f"\n{extra.format_help()}", end="")


def _prefixes(index: int, entry: dict[str, Any]) -> set[str]:
    return {f"--phases.{name}." for name in (index + 1, entry.get("name", index + 1))}


def _without(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}
