"""absl flags that are generated from an options class, with stricter parsing than absl's."""

import dataclasses
import os
import textwrap
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from absl import flags

from jaxlin.checks import OptionKind, ValidatedOptions
from jaxlin.errors import InputError

DATA_HELP = "digits, cifar10, cifar100, mnist, fashion_mnist, tfds:NAME, or a path."
INPUT_FLAGS = ("data", "test_data", "validation_data", "labels", "test_labels", "validation_labels", "groups", "model")
HELP_INDENT = 26
SCALAR_DEFINERS: dict[type, Callable[..., object]] = {
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    bool: flags.DEFINE_bool,
}


class Flags(flags.FlagValues):
    """One command's flags."""

    def add_flag(self, name: str, default: Any, kind: OptionKind, help_text: str) -> None:
        if isinstance(kind, tuple):
            flags.DEFINE(flags.EnumParser(kind, case_sensitive=False), name, default, help_text, self)
            return
        if kind is set:
            default = ",".join(default) or None
        define_flag = SCALAR_DEFINERS.get(kind, flags.DEFINE_list)
        define_flag(name, default, help_text, flag_values=self)

    def add_repeated_flag(self, name: str, help_text: str) -> None:
        flags.DEFINE_multi_string(name, None, help_text, self)
        self[name].help = f"{help_text} It may be repeated."

    def add_options(self, options_class: type[ValidatedOptions], names: Collection[str] | None = None) -> None:
        """Adds a flag for each field of `options_class` that has none yet, or only for those in `names`."""
        for field in dataclasses.fields(options_class):
            if field.name not in self and (names is None or field.name in names):
                self.add_flag(field.name, field.default, field.metadata["kind"], field.metadata["help"])

    def serialize_values(self) -> dict[str, object]:
        """Returns the values for config.json. A repeatable flag that was given once is stored as a scalar."""
        values = self.flag_values_dict()
        repeatable_names = (name for name in self if isinstance(self[name], flags.MultiFlag))
        return values | {name: values[name][0] for name in repeatable_names if len(values[name] or ()) == 1}

    def get_option_values(self, options_class: type[ValidatedOptions]) -> dict[str, Any]:
        """Returns the values of the flags that are fields of `options_class`."""
        return {field.name: self[field.name].value for field in dataclasses.fields(options_class) if field.name in self}

    def create_options[OptionsType: ValidatedOptions](self, options_class: type[OptionsType]) -> OptionsType:
        return options_class(**self.get_option_values(options_class))

    def get_choices(self, name: str) -> list[str]:
        return getattr(self[name].parser, "enum_values", [])

    def get_required(self, name: str) -> str:
        if not self[name].value:
            raise InputError(f"--{name} is needed")
        return str(self[name].value)

    def list_input_files(self) -> list[Path]:
        """Returns the existing files that the flags name as inputs."""
        values = [self[name].value for name in INPUT_FLAGS if name in self]
        paths = [path for value in values for path in (value if isinstance(value, list) else [value])]
        if "model" in self and self.model:  # --model may name a run directory.
            paths.append(os.path.join(self.model, "model.npz"))
        return [Path(path) for path in paths if path and os.path.isfile(path)]

    def parse(self, arguments: list[str]) -> None:
        """Parses `arguments` and their flagfiles. Positional arguments are rejected."""
        try:
            # Some editors start a flagfile with a byte-order mark.
            expanded = [argument.lstrip("\ufeff") for argument in self.read_flags_from_files(arguments)]
            positional = self(["jaxlin", *expanded])[1:]
        except (flags.Error, UnicodeError) as error:
            raise InputError(f"{str(error).rstrip('.?')} (see --help)") from None
        if positional:
            raise InputError(
                f"stray argument {positional[0]!r}: write flags as --name=value, as in --data=FILE or --plots=false"
            )

    def format_help(self) -> str:
        lines = []
        for name in self:
            flag = self[name]
            default = "" if flag.default is None else "=" + str(flag.default_as_str).strip("'")
            choices = self.get_choices(name)
            text = f"{flag.help} One of {', '.join(choices)}." if choices else flag.help
            prefix = f"  --{name}{default} ".ljust(HELP_INDENT)
            lines.append(textwrap.fill(text, 100, initial_indent=prefix, subsequent_indent=" " * HELP_INDENT))
        lines.append("  --flagfile".ljust(HELP_INDENT) + "A file of flags, one on each line.")
        return "\n".join(lines)
