"""Fork detection. A forked child inherits JAX's runtime but none of its threads, so a computation would deadlock."""

import os
import sys

_has_inherited_runtime = False


def _record_fork() -> None:
    global _has_inherited_runtime
    # JAX's public API would initialize the backends. Its private query takes a lock, which may be held at the fork.
    _has_inherited_runtime = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def check_fork_safety() -> None:
    if _has_inherited_runtime:
        raise RuntimeError(
            "this process was forked after JAX started, and JAX cannot run in it. Start workers with "
            "multiprocessing.get_context('spawn') or 'forkserver', or with joblib"
        )
