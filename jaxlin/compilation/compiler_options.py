"""XLA's options for a program. They depend on shapes and never on timings, so results are reproducible."""

import enum

import jax

from jaxlin.host import WORKER_COUNT

MAX_UNOPTIMIZED_ELEMENTS = 6e6  # In a program's arguments. Unoptimized code takes milliseconds for this many.


class CallFrequency(enum.Enum):
    LOW = "once or twice in a fit"
    MEDIUM = "some dozens of times"
    HIGH = "for thousands of steps or images"


def get_compiler_options(
    platform: str, call_frequency: CallFrequency, element_count: int
) -> dict[str, int | bool | str]:
    """On a CPU, optimized code takes up to 50% longer to compile, and runs several times faster."""
    if platform == "gpu":  # Triton's autotuning would take most of a first run, and cuBLAS is as fast here.
        return {"xla_gpu_enable_triton_gemm": False}
    if platform != "cpu":
        return {}
    options: dict[str, int | bool | str] = {
        "xla_cpu_prefer_vector_width": 512,  # XLA prefers 256 bits even where there are more.
        "xla_cpu_parallel_codegen_split_count": WORKER_COUNT,  # Each of its usual 32 parts has a fixed cost.
    }
    if jax.config.values["jax_disable_most_optimizations"]:  # The options are part of a program's cache key.
        return options | {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    if call_frequency == CallFrequency.HIGH:
        return options
    options["xla_backend_optimization_level"] = (
        0 if call_frequency == CallFrequency.LOW and element_count <= MAX_UNOPTIMIZED_ELEMENTS else 1
    )
    return options
