"""Compiled programs: cached between processes, never stale, and compiled in parallel."""

import functools
import json
import os
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxlin
from jaxlin import source_files
from jaxlin.compilation import disk_cache, programs
from jaxlin.core import objective
from jaxlin.core.objective import ObjectiveConfig
from jaxlin.runtime.chunk_sizes import ChunkSizes
from jaxlin.runtime.devices import Devices
from jaxlin.tuning.solver import batch_programs
from tests import oracle

X, Y = oracle.make_blobs(60, 7)
FITS = """
import json, jax, numpy as np, scipy.sparse, jaxlin
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append("compile" in event))
x, y = np.random.default_rng(0).normal(size=(90, 30)), np.arange(90) % 30
fits = [jaxlin.solve(each, y, loss="softmax", lam=0.1).best for each in (x, scipy.sparse.csr_array(x))]
fits += [jaxlin.train(x, y, steps=5).best, jaxlin.minimize(x, y % 2, 0.1, "softmax", 2)]
print(json.dumps([[float(fit.objective) for fit in fits], sum(compiled)]))
"""
PENALTY = """
import numpy as np, jaxlin
from jaxlin.tuning.descent import steps
from jaxlin.core import descent, objective
params = objective.Params(np.ones((1, 2, 2)), np.ones((1, 2)))
config = objective.ObjectiveConfig(jaxlin.Hinge(), "free")
print(steps.compute_penalties(config, descent.DescentState(params, None, None, np.ones(1)))[0])
"""


@pytest.fixture
def list_entries(monkeypatch):
    """Lists what an empty cache has gained."""
    monkeypatch.setenv("JAXLIN_CACHE", str(Path("cache").absolute()))
    programs.clear_programs()
    return lambda: sorted(Path("cache").glob("compiled/*"))


@functools.partial(programs.cached_jit, static_count=1)
def _compute_penalty(bias, params, lam):
    return objective.penalty(params, lam, bias)


def compute_penalty(bias):
    return float(_compute_penalty(bias, jaxlin.Params(np.ones((2, 3), "f4"), np.ones(2, "f4")), 2.0))


def train_model(**options):
    programs.clear_programs()
    return jaxlin.train(X, Y, steps=5, eta=0.1, lam=0.1, **options).best.objective


@pytest.mark.slow
def test_second_process_compiles_nothing_and_gets_identical_results(python, list_entries):
    (first, compiled), (second, again) = (json.loads(python("-c", FITS).out) for _ in range(2))
    assert (second, again) == (first, 0)
    assert compiled > 0


def test_command_and_function_share_cache_entries(python, list_entries, blobs_file):
    assert python("-m", "jaxlin", "solve", f"--data={blobs_file}", "--lam=0.1", "--plots=false").exit_code == 0
    stored = list_entries()
    jaxlin.solve(jaxlin.load_data(blobs_file), lam=0.1)
    assert list_entries() == stored != []


@pytest.mark.parametrize("damage", [lambda old: old[:100], lambda old: old[:900] + bytes(8) + old[908:], lambda _: b""])
def test_cache_recompiles_corrupt_entry(list_entries, damage):
    expected = train_model()
    entry = max(list_entries(), key=lambda path: path.stat().st_size)
    entry.write_bytes(damage(entry.read_bytes()))
    assert train_model() == expected
    assert disk_cache.read_entry(entry) is not None


def test_cache_key_covers_static_arguments(list_entries):
    settings = [{}, {"delta": 2}, {"loss": "softmax"}, {"bias": "none"}, {"optimizer": "adam"}, {"schedule": "cosine"}]
    first, second = ([train_model(**options) for options in settings] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(settings)


def test_source_edit_invalidates_the_cache(python, list_entries):
    package = Path(shutil.copytree(source_files.PACKAGE_DIRECTORY, "jaxlin"))
    assert python("-c", PENALTY).out == "4.0\n"
    source = package / "core/objective.py"
    source.write_text(source.read_text().replace("return lam * (", "return 3 * lam * ("))
    assert python("-c", PENALTY).out == "12.0\n"


def test_patched_core_does_not_share_entries_with_the_original(list_entries, monkeypatch):
    expected = train_model()
    with monkeypatch.context() as patch:
        patch.setattr(objective, "penalty", lambda params, lam, bias: 100 * lam * (params.w**2).sum())
        assert train_model() != expected
    assert train_model() == expected


EDIT_AFTER_IMPORT = """
import importlib, pathlib, jaxlin.core.objective
source = pathlib.Path("jaxlin/core/objective.py")
source.write_text(source.read_text().replace("return lam * (", "return 3 * lam * ("))
"""


def test_source_edit_after_import_does_not_store_the_old_code_for_the_new_source(python, list_entries):
    shutil.copytree(source_files.PACKAGE_DIRECTORY, "jaxlin")
    assert python("-c", EDIT_AFTER_IMPORT + PENALTY).out == "4.0\n"
    assert python("-c", PENALTY).out == "12.0\n"


def test_reloaded_module_does_not_load_the_old_code(python, list_entries):
    shutil.copytree(source_files.PACKAGE_DIRECTORY, "jaxlin")
    assert python("-c", PENALTY).out == "4.0\n"
    assert python("-c", f"{EDIT_AFTER_IMPORT}importlib.reload(jaxlin.core.objective){PENALTY}").out == "12.0\n"


@pytest.mark.parametrize("function_name", ["serialize", "deserialize_and_load"])
def test_fit_survives_any_serialization_failure(list_entries, monkeypatch, function_name):
    expected = train_model()
    if function_name == "serialize":
        shutil.rmtree("cache")
    monkeypatch.setattr(disk_cache.serialize_executable, function_name, lambda *_: 1 / 0)
    assert train_model() == expected


@pytest.mark.skipif(os.name != "posix", reason="it sets permissions")
def test_world_writable_cache_directory_is_not_read(list_entries, monkeypatch):
    expected = train_model()
    list_entries()[0].parent.chmod(0o777)
    monkeypatch.setattr(disk_cache, "read_entry", pytest.fail)
    assert train_model() == expected


def test_fit_runs_without_a_cache_directory(list_entries):
    Path("cache").write_text("a file is in the way")
    assert np.isfinite(train_model())


@pytest.mark.parametrize("setting", [{"JAX_ENABLE_COMPILATION_CACHE": "false"}, {"JAX_COMPILATION_CACHE_DIR": "own"}])
def test_jax_cache_settings_take_precedence(python, list_entries, setting):
    assert python("-c", PENALTY, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", **setting).out == "4.0\n"
    assert (list_entries(), any(Path("own").glob("*"))) == ([], "JAX_COMPILATION_CACHE_DIR" in setting)


def test_pruning_removes_only_the_oldest_entries(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 25)
    for timestamp, name in enumerate(["notes", "a-cache", "b-cache", "c-cache"]):
        Path(name).write_bytes(bytes(10))
        os.utime(name, (timestamp, timestamp))
    disk_cache.prune_directory(Path())
    assert sorted(os.listdir()) == ["b-cache", "c-cache", "notes"]


@pytest.mark.slow
@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(("loss", "rows"), [("hinge", 60), ("softmax", 200)])
def test_precompilation_compiles_only_the_programs_that_the_fit_needs(
    compiled_program_names, monkeypatch, loss, rows, on_cpu
):
    monkeypatch.setattr(Devices, "is_cpu", on_cpu)
    monkeypatch.setattr("jaxlin.runtime.rows.plan_chunk_sizes", lambda *_: ChunkSizes(1, 64, 64, is_resident=True))
    x, y = oracle.make_blobs(rows, 7)
    jaxlin.solve(x, y, loss=loss, lam=0.1)
    precompiled = sorted(compiled_program_names)
    compiled_program_names.clear()
    programs.clear_programs()
    monkeypatch.setattr(programs, "precompile_once", lambda *_: None)
    jaxlin.solve(x, y, loss=loss, lam=0.1)
    assert sorted(compiled_program_names) == precompiled


def test_step_and_gap_check_start_compiling_before_the_first_pass(compiled_program_names, monkeypatch):
    started_names, take_pass = [], batch_programs.run_loss_pass

    def record_pass(form, stack, query, kept):
        started_names.extend([set(compiled_program_names)] * (not programs.has_abstract_arrays(query)))
        return take_pass(form, stack, query, kept)

    monkeypatch.setattr(batch_programs, "run_loss_pass", record_pass)
    jaxlin.solve(X, Y, lam=0.1)
    assert started_names[0] >= {"_factorize_hessian", "step_problems", "check_duality_gaps"}


def test_jax_clear_caches_frees_the_programs(compiled_program_names):
    for _ in range(2):
        compute_penalty("free")
        compute_penalty("free")
        jax.clear_caches()
    assert compiled_program_names == ["_compute_penalty"] * 2


def test_disable_jit_compiles_no_program(compiled_program_names):
    with jax.disable_jit():
        assert compute_penalty("free") == 12
    assert compiled_program_names == []


def test_call_on_shapes_returns_the_result_shapes():
    program = programs.cached_jit(lambda form, x: x.sum(0), static_count=1)
    shape = program(ObjectiveConfig(jaxlin.Hinge(), "free"), jax.ShapeDtypeStruct((4, 3), np.float32))
    assert shape == jax.ShapeDtypeStruct((3,), np.float32)


MANY_SHAPES = """
import numpy as np, jaxlin
from jaxlin.compilation import programs
programs.MAX_PROGRAMS = 15
for features in range(40, 46):
    jaxlin.solve(np.eye(6, features), [0, 1] * 3, lam=1, loss="softmax")
    print(len(open("/proc/self/maps").readlines()))
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads /proc")
def test_fits_of_many_shapes_use_a_bounded_number_of_memory_mappings(python):
    first, *_, last = map(int, python("-c", MANY_SHAPES).out.split())
    assert last - first < 500  # Each shape's programs take about 400 mappings, and there are five more shapes.


def test_pruning_skips_a_removed_file(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 5)
    (tmp_path / "gone-cache").symlink_to("nowhere")  # It is listed, but has no status.
    (tmp_path / "large-cache").write_bytes(bytes(10))
    disk_cache.prune_directory(tmp_path)
    assert not (tmp_path / "large-cache").exists()


def test_small_problems_of_different_widths_share_programs_and_keep_their_optima(compiled_program_names):
    program_counts = []
    for feature_count in (7, 2, 5):
        x = X[:, :feature_count]
        result = jaxlin.solve(x, Y, loss="softmax", lam=0.1, scale="none")
        assert result.model.weights.shape == (3, feature_count)
        assert result.best.objective == pytest.approx(oracle.compute_optimum(x, Y, 0.1, "softmax"), rel=1e-4)
        program_counts.append(len(compiled_program_names))
    assert program_counts[0] == program_counts[-1] > 0
