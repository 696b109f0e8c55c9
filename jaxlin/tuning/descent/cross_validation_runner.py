"""Cross-validation for gradient descent: every trial runs on every fold, and its metrics are averaged."""

from collections.abc import Callable

from jaxlin.tuning.callbacks import Callbacks, ScopedCallbacks
from jaxlin.tuning.descent.trials import Hyperparameters, TrialRunner
from jaxlin.tuning.model_selection import SelectionRule
from jaxlin.tuning.problem import Fold, Problem
from jaxlin.tuning.result import History, Trial, aggregate_fold_trials


class CrossValidationRunner:
    """Runs trials as a `TrialRunner` does, on several folds.

    The runner of a fold exists only while it runs, as it uses the whole memory budget.
    """

    def __init__(
        self,
        create_runner: Callable[[Problem, Fold, Callbacks, int], TrialRunner],
        folds: list[tuple[Problem, Fold]],
        rule: SelectionRule,
        callbacks: Callbacks,
    ) -> None:
        self._create_runner = create_runner
        self._folds = folds
        self._callbacks = callbacks
        self.rule = rule
        self.trials: list[Trial] = []
        self.histories: list[History] = []  # From the first fold.

    def _run_fold(self, fold_index: int, settings: list[Hyperparameters]) -> tuple[list[Trial], list[History]]:
        problem, fold = self._folds[fold_index]
        callbacks = ScopedCallbacks(self._callbacks, f"fold {fold_index + 1} from trial {len(self.trials) + 1}")
        runner = self._create_runner(problem, fold, callbacks, len(settings))
        runner.run_trials(settings)
        return runner.trials, runner.histories

    def run_trials(self, settings: list[Hyperparameters]) -> None:
        """Appends one aggregated trial per setting to `trials`."""
        results = [self._run_fold(fold_index, settings) for fold_index in range(len(self._folds))]
        trials_by_fold, histories_by_fold = zip(*results, strict=True)
        trials_by_setting = zip(*trials_by_fold, strict=True)
        self.trials += [aggregate_fold_trials(trials, self.rule.criterion) for trials in trials_by_setting]
        self.histories += histories_by_fold[0]
