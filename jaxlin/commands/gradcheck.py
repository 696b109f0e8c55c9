"""The `jaxlin gradcheck` command."""

import itertools

import jaxlin
from jaxlin.commands import jax_setup
from jaxlin.commands.flags import DATA_HELP, Flags
from jaxlin.errors import NoResultError
from jaxlin.options import Options, ReadOptions

MAX_ROWS = 200


def define_flags(flags: Flags) -> None:
    flags.add_flag("data", "digits", str, DATA_HELP)
    flags.add_options(Options, ("loss", "delta", "lam", "bias", "scale", "seed"))
    flags.add_options(ReadOptions)
    for name in ("loss", "bias"):
        flags.set_default(name, None)
        flags[name].help += " By default, every choice is checked."


def _get_values_to_check(flags: Flags, name: str) -> list[str]:
    return [flags.get_required(name)] if flags[name].value else flags.get_choices(name)


def run_command(flags: Flags) -> None:
    options = flags.create_options(Options)
    data = jaxlin.load_data(flags.data, **flags.get_option_values(ReadOptions))
    jax_setup.configure_jax()
    import numpy as np

    from jaxlin.commands import report
    from jaxlin.core.gradcheck import TOLERANCE
    from jaxlin.core.objective import ObjectiveConfig
    from jaxlin.data.sparse import to_dense
    from jaxlin.runtime.devices import enter_fit_context
    from jaxlin.tuning import cross_validation, gradcheck, loss_resolution
    from jaxlin.tuning.callbacks import Callbacks
    from jaxlin.tuning.preprocessing import preprocess_splits
    from jaxlin.tuning.problem_setup import build_problem

    problem = build_problem(data, options)
    ((problem, splits),) = preprocess_splits(problem, [cross_validation.create_full_split(problem)], Callbacks())
    row_indices = np.random.default_rng(options.seed).permutation(data.rows)[:MAX_ROWS]
    with enter_fit_context():
        x = problem.prepare_folds(splits)[0].scaling.apply(to_dense(problem.data.x[row_indices]), float)
    labels = problem.labels[row_indices]
    loss_names = _get_values_to_check(flags, "loss")
    biases = _get_values_to_check(flags, "bias")
    table = []
    for loss_name, bias, lam in itertools.product(loss_names, biases, options.lam or (None,)):
        objective_config = ObjectiveConfig(loss_resolution.resolve_loss(loss_name, options.delta), bias)
        errors = gradcheck.check_gradient(objective_config, x, labels, len(problem.classes), lam, options.seed)
        error_cells = {name: f"{error:.1e}" for name, error in errors._asdict().items()}
        verdict = "ok" if errors.is_within_tolerance else "MISMATCH"
        table.append({"loss": loss_name, "bias": bias, "lam": lam, **error_cells, "verdict": verdict})
    print(report.format_table(table))
    if any(row["verdict"] != "ok" for row in table):
        raise NoResultError(f"the gradients differ by more than {TOLERANCE:g}")
