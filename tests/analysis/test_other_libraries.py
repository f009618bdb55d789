"""Recordings of PyTorch, JAX, Numba and RMM from a real GPU. tests/gpu made them."""

import pytest
from support import library_diagnoses
from support.library_diagnoses import MiB, at_the_end, tag_of, warnings_of
from support.paths import DATA

import cudaviz


def recorded(name):
    return cudaviz.load(DATA / "gpu" / f"{name}.cudaviz")


@pytest.mark.parametrize("name", ["resnet_training", "training_after_a_search"])
def test_training_has_the_users_lines_and_no_leak(name):
    trace = recorded(f"torch_{name}")
    library_diagnoses.check_healthy(trace)
    library_diagnoses.check_backward(trace)


def test_forward_passes_that_still_have_their_graphs_are_no_leak():
    library_diagnoses.check_healthy(recorded("torch_one_pass_of_each_model"))


@pytest.mark.parametrize("name", library_diagnoses.LEAKING)
def test_a_leak_in_pytorch(name):
    library_diagnoses.check_leaking(recorded(f"torch_{name}"))


def test_a_round_is_a_batch_and_not_a_layer():
    (leak,) = warnings_of(recorded("torch_graphs_kept")).query("kind == 'leak'").message
    assert "after 12 rounds" in leak


def test_a_refused_request_and_the_leak_before_it():
    findings = warnings_of(recorded("torch_graphs_kept_under_a_limit")).set_index("kind")
    assert "set_per_process_memory_fraction" in findings.fix["oom_pool_limit"]
    assert findings.bytes["leak"] > 900 * MiB


def test_a_function_that_is_compiled_for_each_shape():
    findings = warnings_of(recorded("torch_compiled_for_each_shape"))
    (finding,) = findings.query("kind == 'compile_time'").itertuples()
    assert finding.occurrences == 5 and "dynamic=True" in finding.fix


def test_an_import_that_the_recorder_waits_for_is_the_users_time():
    headline = recorded("torch_resnet_training")._tables.headline
    assert "cudaviz itself" not in str(headline)


def test_cupy_beside_pytorch():
    library_diagnoses.check_mixed(recorded("libraries_cupy_beside_torch"))


def test_jax():
    library_diagnoses.check_jax(recorded("libraries_jax_states_kept"))


def test_numba():
    trace = recorded("libraries_numba_arrays_kept")
    library_diagnoses.check_leaking(trace, fix=".copy_to_host()")
    newest = at_the_end(trace).iloc[-1]
    assert (tag_of(trace, newest.file, newest.line), newest["shape"]) == ("alloc", (1024, 1024))


def test_rmm():
    trace = recorded("libraries_rmm")
    assert at_the_end(trace)[["pool", "bytes"]].values.tolist() == [
        ["rmm", 64 * MiB],
        ["rmm", 32 * MiB],
    ]
    assert trace.summary()["peak_reserved_bytes"] == 512 * MiB
