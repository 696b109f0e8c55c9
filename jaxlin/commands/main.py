"""The entry point: dispatches to a command, and converts exceptions to a one-line message and an exit code."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import jaxlin
from jaxlin.commands import watchdog
from jaxlin.commands.flags import Flags
from jaxlin.errors import InputError, NoResultError, StoppedError

COMMANDS = {
    "train": "Fit one model by gradient descent.",
    "sweep": "Train every eta x lam pair at once, and keep the best on validation.",
    "solve": "Find the optimum with a certificate, and choose lam unless given exactly one.",
    "probe": "Fit a certified probe for every layer, shot count, seed and control.",
    "predict": "Write a saved model's predictions as CSV.",
    "evaluate": "Print a saved model's metrics on labeled data.",
    "gradcheck": "Compare jax.grad, the closed form and finite differences.",
    "plot": "Regenerate a run's plots.",
}
HELP_FLAGS = {"--help", "-h", "-help", "--helpfull", "--helpshort"}


def execute_command(
    usage: str, define_flags: Callable[[Flags], None], run_command: Callable[[Flags], object], arguments: list[str]
) -> int:
    """Parses the flags that `define_flags` declares, calls `run_command`, and returns the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Escapes the characters of labels that the console cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    flags = Flags()
    define_flags(flags)
    if HELP_FLAGS & set(arguments):
        print(f"{usage}\n\n{flags.format_help()}")
        return 0
    try:
        flags.parse(arguments)
        run_command(flags)
        return 0
    except InputError as error:
        exit_code = 2
        message = f"error: {error}"
    except BrokenPipeError:
        return 1
    except (NoResultError, MemoryError, OSError) as error:
        exit_code = 1
        message = f"error: {getattr(error, 'strerror', None) or str(error) or 'out of memory'}"
        if file_name := getattr(error, "filename", None):
            message += f": {file_name}"
    except StoppedError as error:
        exit_code = 128 + error.args[0]
        message = "; ".join(["stopped", *getattr(error, "__notes__", ())])
    except KeyboardInterrupt:
        exit_code = 130
        message = "stopped"
    print(f"jaxlin: {message}", file=sys.stderr)
    return exit_code


def dispatch_command(arguments: list[str]) -> int:
    """Runs the command that the first argument names, and returns the exit code."""
    name = arguments[0] if arguments else "--help"
    if name in COMMANDS:
        module = importlib.import_module(f"jaxlin.commands.{name}")
        usage = f"usage: jaxlin {name} [flags]\n\n{COMMANDS[name]}"
        return execute_command(usage, module.define_flags, module.run_command, arguments[1:])
    if name == "--version":
        print(jaxlin.__version__)
    elif name in (*HELP_FLAGS, "help"):
        table = "\n".join(f"  {command:11}{description}" for command, description in COMMANDS.items())
        print(f"usage: jaxlin COMMAND [flags]\n\n{table}\n\n`jaxlin COMMAND --help` lists a command's flags.")
    else:
        print(f"jaxlin: error: there is no command {name!r}; choose from {', '.join(COMMANDS)}", file=sys.stderr)
        return 2
    return 0


def run_until_pipe_closes(command: Callable[[], int]) -> int:
    """Returns the command's exit code, or 1 without a message if stdout is a broken pipe."""
    try:
        exit_code = command()
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit.
        return 1
    return exit_code


def main() -> NoReturn:
    watchdog.start_watchdog()
    # Imports create a million long-lived objects. At the default threshold, scanning them takes 10% of a small job.
    gc.set_threshold(100_000)
    exit_code = run_until_pipe_closes(lambda: dispatch_command(sys.argv[1:]))
    gc.freeze()
    watchdog.exit_process(exit_code)
