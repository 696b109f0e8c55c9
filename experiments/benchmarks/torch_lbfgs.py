"""Softmax regression with `torch.optim.LBFGS` in TensorFloat-32: the baseline for `solve` on an accelerator."""

import contextlib

import numpy as np

HISTORY_SIZE = 20
MAX_PASSES = 3000


class _TargetReachedError(Exception):
    """Exits the optimizer's internal loop."""


def count_passes_to_target(target_objective: float, x: np.ndarray, y: np.ndarray, lam: float, standardize: bool) -> int:
    """Uploads and scales `x`, and minimizes jaxlin's objective until it is at most `target_objective`.

    This stopping rule favors the baseline, because a user does not know the optimum in advance.
    """
    import torch

    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    z = torch.from_numpy(x).to(device).to(torch.float32, copy=True)
    labels = torch.from_numpy(y).to(device)
    z -= z.mean(0)
    if standardize:
        z /= z.std(0, correction=0)
    layer = torch.nn.Linear(z.shape[1], int(y.max()) + 1, device=device)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.LBFGS(
        layer.parameters(),
        history_size=HISTORY_SIZE,
        line_search_fn="strong_wolfe",
        max_iter=MAX_PASSES,
        max_eval=MAX_PASSES,
        tolerance_grad=0,
        tolerance_change=0,
    )
    pass_count = 0

    def compute_objective() -> torch.Tensor:
        nonlocal pass_count
        pass_count += 1
        optimizer.zero_grad()
        objective = torch.nn.functional.cross_entropy(layer(z), labels) + lam * layer.weight.square().sum()
        if objective.item() <= target_objective:
            raise _TargetReachedError
        objective.backward()
        return objective

    with contextlib.suppress(_TargetReachedError):
        optimizer.step(compute_objective)
    return pass_count
