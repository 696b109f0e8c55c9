"""The options of `load_data`, `train`, `sweep`, `solve` and `probe`, with their defaults, help texts and validation.

The Python functions accept them as keywords, and the commands define a flag for each. An option that callers
pass in several types is annotated as `Any`.
"""

import codecs
import dataclasses
import re
from typing import Any

from jaxlin.checks import MAX_TRIALS, ValidatedOptions, check_input, define_option, parse_number
from jaxlin.core.losses.registry import LOSSES
from jaxlin.errors import InputError

MAX_STEPS = 2**31 - 1
MAX_FOLDS = 100
MAX_FILTERS = 16_384
DEFAULT_FILTERS = 640
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclasses.dataclass(frozen=True)
class ReadOptions(ValidatedOptions):
    """The options of `load_data`."""

    label: str | None = define_option(
        None, str, "The label column, by name or index from 0. By default the column named label, or else the last."
    )
    labels: str | None = define_option(None, str, "A file of labels, for a feature file that has none.")
    ignore_columns: tuple[str, ...] = define_option((), set, "Columns to exclude, by name or index.")
    keep_columns: tuple[str, ...] = define_option(
        (), set, "Columns to use although they look like identifiers, encode the label, or have mixed types."
    )
    categories: tuple[str, ...] = define_option((), set, "Columns to read as categorical, such as numeric codes.")
    text: Any = define_option((), set, "Columns of free text, encoded as TF-IDF of words and word pairs.")
    groups: str | None = define_option(None, str, "A column or file of group IDs. A split never divides a group.")
    header: str = define_option("auto", ("auto", "yes", "no"), "Whether a text table's first row names its columns.")
    separator: str | None = define_option(
        None, str, "A text table's separator: one character, tab, or space for any whitespace."
    )
    quotes: str = define_option(
        "auto", ("auto", "yes", "no"), "Whether double quotes enclose cells, or are literal characters."
    )
    decimal: str = define_option("auto", ("auto", "point", "comma"), "A text table's decimal separator.")
    encoding: str | None = define_option(None, str, "A text file's encoding, if not UTF-8: cp1252, utf-16, ...")
    image_size: int | None = define_option(None, int, "The side length to which a directory's images are resized.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.separator is not None and not re.fullmatch(r'[\x01-\x7f](?<!["\r\n])', self.delimiter or ""):
            raise InputError(f"separator must be one ASCII character, tab or space, not {self.separator!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"encoding must name one of Python's codecs, not {self.encoding!r}") from None

    @property
    def delimiter(self) -> str | None:
        """`separator`, with a name such as tab replaced by its character."""
        return SEPARATOR_NAMES.get((self.separator or "").lower(), self.separator)


@dataclasses.dataclass(frozen=True)
class Options(ValidatedOptions):
    """The options that `train`, `sweep`, `solve` and `probe` share."""

    loss: Any = define_option("hinge", tuple(LOSSES), "The loss function.")
    delta: float = define_option(1.0, float, "The margin of the hinge loss.")
    lam: Any = define_option(
        None, list, "The L2 regularization strength, or a comma-separated list. By default derived from the data."
    )
    bias: str = define_option(
        "free", ("free", "penalized", "none"), "An unpenalized bias, a penalized one (the bias trick), or no bias."
    )
    scale: str = define_option(
        "auto",
        ("auto", "center", "standardize", "channel", "minmax", "magnitude", "unit", "none"),
        "Feature scaling. auto is center for pixels, none or magnitude for sparse features, and otherwise standardize.",
    )
    features: str = define_option("pixels", ("pixels", "hog", "patches"), "The features to extract from images.")
    filters: int | None = define_option(
        None, int, f"The number of filters that --features=patches learns; {DEFAULT_FILTERS} by default."
    )
    class_weight: Any = define_option("none", ("none", "balanced"), "balanced gives each class the same total weight.")
    validation: float | None = define_option(None, float, "The held-out fraction, or number of rows; 0.2 by default.")
    folds: Any = define_option(
        None, int, "The number of cross-validation folds. solve and probe default to 5 below 5000 rows."
    )
    refit: bool | None = define_option(
        None,
        bool,
        "Refit the best trial with the validation rows. By default, train and sweep refit only after cross-validation.",
    )
    select: str | None = define_option(
        None,
        ("accuracy", "balanced_accuracy", "log_loss"),
        "The model selection metric. By default accuracy, or balanced_accuracy with balanced class weights.",
    )
    seed: int = define_option(0, int, "The random seed for the split and the batch order.")
    devices: int | None = define_option(None, int, "The number of devices to use (virtual devices on a CPU).")
    precision: str | None = define_option(
        None,
        ("float32", "tensorfloat32", "bfloat16"),
        "The precision of matrix products on a GPU or TPU. "
        "By default float32, or tensorfloat32 while solve searches on large data.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(
            self.holdout_size < 1 or (self.holdout_size > 1 and self.holdout_size % 1 == 0),
            f"validation must be a fraction below 1 or a whole number of rows above 1, not {self.validation}",
        )
        if isinstance(self.folds, int):
            check_input(2 <= self.folds <= MAX_FOLDS, f"folds must be 2 to {MAX_FOLDS}, not {self.folds}")
        check_input(self.folds is None or not self.validation, "give either folds or validation, not both")
        check_input(
            not self.filters or self.features == "patches",
            f"filters goes with features=patches, not features={self.features}",
        )
        check_input(self.filter_count <= MAX_FILTERS, f"filters may be at most {MAX_FILTERS:,}, not {self.filters}")
        check_input(
            self.scale != "channel" or self.features == "pixels",
            f"scale=channel goes with features=pixels, not features={self.features}",
        )

    @property
    def filter_count(self) -> int:
        return self.filters or DEFAULT_FILTERS

    @property
    def criterion(self) -> str:
        """The validation metric that selects the best trial."""
        return self.select or ("balanced_accuracy" if self.class_weight == "balanced" else "accuracy")

    @property
    def holdout_size(self) -> float:
        """A fraction of the rows if below 1, and otherwise a row count."""
        return 0.2 if self.validation is None else self.validation


@dataclasses.dataclass(frozen=True)
class DescentOptions(Options):
    """The options of `train` and `sweep`."""

    eta: tuple[float, ...] | None = define_option(
        None, list, "The learning rate, or a comma-separated list. By default derived from the data."
    )
    method: str = define_option(
        "minibatch", ("minibatch", "vanilla", "stochastic"), "Whether a step uses a mini-batch, all rows or one row."
    )
    batch_size: int = define_option(200, int, "The number of rows in a mini-batch, summed over all devices.")
    steps: int | None = define_option(None, int, "The number of updates. By default derived from the data.")
    optimizer: Any = define_option("sgd", ("sgd", "momentum", "adam"), "The optax optimizer.")
    schedule: str = define_option("constant", ("constant", "cosine"), "The learning rate schedule.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(0 not in (self.eta or ()), "eta must be above 0")
        check_input((self.steps or 0) <= MAX_STEPS, f"steps may be at most {MAX_STEPS}, not {self.steps}")
        trial_count = len(self.eta or [0]) * len(self.lam or [0])
        check_input(trial_count <= MAX_TRIALS, f"a sweep takes at most {MAX_TRIALS} trials, not {trial_count}")


@dataclasses.dataclass(frozen=True)
class SolveOptions(Options):
    """The options of `solve`."""

    tol: float = define_option(1e-4, float, "The duality gap to reach, relative to the objective.")
    max_passes: int = define_option(5000, int, "The number of data passes after which a fit stops as unconverged.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(
            0 not in (self.lam or ()),
            "solve needs lam above 0: without a penalty the optimum may not exist, and the duality gap "
            "divides by lam. Give a small lam, or use train",
        )
        check_input(self.tol < 1, f"tol must be a relative gap below 1, not {self.tol}")


@dataclasses.dataclass(frozen=True)
class ProbeOptions(SolveOptions):
    """The options of `probe`."""

    loss: Any = define_option("softmax", tuple(LOSSES), "The loss function.")
    shots: tuple[str, ...] = define_option(
        ("all",), set, "Training rows per class: a comma-separated list of numbers, or all."
    )
    seeds: int = define_option(5, int, "The number of random samples of the shots, and of the control's labels.")
    control: bool = define_option(False, bool, "Also fit a control with shuffled labels.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(
            self.features == "pixels",
            f"features is for train, sweep and solve; probe extracts no features, so omit features={self.features}",
        )
        shot_counts = self.shot_counts
        check_input(
            bool(shot_counts) and 0 not in shot_counts,
            f"shots must be whole numbers above 0, or all, not {','.join(self.shots)!r}",
        )
        probe_count = len(shot_counts) * self.seeds
        check_input(probe_count <= MAX_TRIALS, f"shots times seeds may be at most {MAX_TRIALS}, not {probe_count}")

    @property
    def shot_counts(self) -> list[int | None]:
        """The distinct values of `shots` in ascending order. A final None means all rows."""
        numeric_shots = [text for text in self.shots if text.strip().lower() not in ("all", "none")]
        counts = sorted({parse_number("shots", text, int) for text in numeric_shots})
        return [*counts, None] if len(numeric_shots) < len(self.shots) else [*counts]
