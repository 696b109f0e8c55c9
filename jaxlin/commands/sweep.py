"""The `jaxlin sweep` command."""

from jaxlin.commands import fitting, train
from jaxlin.commands.flags import Flags
from jaxlin.options import DescentOptions

define_flags = train.define_flags


def run_command(flags: Flags) -> None:
    train.run_descent(flags, "sweep", flags.create_options(DescentOptions), fitting.read_data(flags))
