"""The `jaxlin plot` command."""

from pathlib import Path

from jaxlin.commands.flags import Flags
from jaxlin.errors import InputError


def define_flags(flags: Flags) -> None:
    flags.add_flag("workdir", None, str, "The directory of a finished run.")


def run_command(flags: Flags) -> None:
    from jaxlin.runs import run_files
    from jaxlin.runs.plots import run_plots

    directory = Path(flags.get_required("workdir"))
    if not (directory / "summary.json").exists():
        raise InputError(f"{directory} holds no finished run: it has no summary.json")
    run_plots.plot_run(directory, run_files.read_json(directory / "summary.json"))
    print(*sorted(directory.glob("*.png")), sep="\n")
