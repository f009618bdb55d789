"""How a failing thread stops is decided from PTX, which NVRTC makes without a GPU."""

from pathlib import Path

import cupy
import pytest
from support.dependent_kernels import GROUPS, KERNELS, MINE, OWN, WRITE, kernel, leader

import cudaviz
from cudaviz.debugging.assertions import prelude
from cudaviz.debugging.assertions.exits import Exit, plan
from cudaviz.debugging.nvrtc import compile_source
from cudaviz.debugging.ptx import functions

CUPY = Path(cupy.__file__).parent
OPTIONS = [
    "--std=c++17",
    "--device-as-default-execution-space",
    *(f"-I{CUPY}/_core/include/cupy/_cccl/{part}" for part in ("libcudacxx", "thrust", "cub")),
    *(f"-I{folder}" for folder in CUPY.parent.glob("nvidia/*/include")),
    f"-I{cudaviz.get_include()}",
]
SAFE = (Exit.alone, Exit.with_block)


def ptx(source, *options):
    return compile_source(source, [*OPTIONS, "-arch=compute_80", *options]).decode()


def exits(source, *options):
    return list(plan(ptx(prelude.instrumented(source), *options)).exits.values())


@pytest.mark.parametrize("name", KERNELS)
def test_the_exit_follows_from_what_the_threads_share(name):
    expected, source = KERNELS[name]
    assert exits(source) == [Exit[expected]]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["-G", "-lineinfo"])
@pytest.mark.parametrize("name", [name for name in KERNELS if Exit[KERNELS[name][0]] not in SAFE])
def test_no_debug_build_spares_a_kernel_that_must_trap(name, option):
    (way,) = exits(KERNELS[name][1], option)
    assert way not in SAFE


def test_a_debug_build_of_independent_threads_is_spared():
    assert exits(KERNELS["independent"][1], "-G") == [Exit.alone]


def test_each_kernel_of_a_module_has_its_own_exit():
    shuffled = kernel(f"{OWN} row = __shfl_sync(~0u, row, 0); {WRITE}", name="other")
    assert exits(leader("__syncthreads()") + shuffled) == [Exit.with_block, Exit.warp]


@pytest.mark.parametrize(
    ("other", "expected"),
    [("1", Exit.with_block), ("__shfl_sync(~0u, t, 0)", Exit.warp)],
)
def test_an_assertion_that_two_kernels_share_suits_both(other, expected):
    shared = "__device__ int checked(int x) { assert(x < 4); return x; }"
    body = f"__shared__ int row; if (t == 0) row = checked(*rows); __syncthreads(); {WRITE}"
    source = kernel(body, shared) + kernel(f"{MINE} = checked(t) + {other};", name="other")
    assert exits(source) == [expected]


@pytest.mark.slow
def test_a_block_reduction_by_cub_is_spared():
    body = f"""using Sum = cub::BlockReduce<float, 128>; __shared__ Sum::TempStorage storage;
        float total = 0;
        for (int i = t; i < n; i += 128) {{
            assert(rows[i] < 4);
            total += Sum(storage).Sum((float)rows[i]);
            __syncthreads();
        }}
        if (t == 0) {MINE} = total;"""
    assert exits(kernel(body, "#include <cub/block/block_reduce.cuh>")) == [Exit.alone]


def test_the_headers_macro_is_decided_like_a_plain_assert():
    source = leader("__syncthreads()", "#include <cudaviz/assertions.cuh>")
    explicit = source.replace("assert(row < n)", "CUDAVIZ_KERNEL_ASSERT(row < n, state, 0)")
    assert exits(explicit) == [Exit.with_block]


@pytest.mark.parametrize(("name", "votes"), [("leader", 1), ("tree_sum", 0)])
def test_only_the_barrier_that_stops_a_block_changes(name, votes):
    source = prelude.instrumented(KERNELS[name][1].removesuffix("}") + "__syncthreads(); }")
    decided = prelude.decided(source, ptx(source))
    assert compile_source(decided, [*OPTIONS, "-arch=sm_80"], cubin=True).startswith(b"\x7fELF")
    code = [each.opcode for each in functions(ptx(decided))["k"].instructions]
    assert code.count(("barrier", "red", "or", "pred")) == votes
    assert ("bar", "sync") in code


def opcodes(source):
    source = prelude.instrumented(source)
    decided = functions(ptx(prelude.decided(source, ptx(source))))
    return [each.opcode for each in decided["k"].instructions]


def test_barriers_that_meet_from_two_lines_all_vote():
    code = opcodes(KERNELS["producer_and_consumers"][1])
    assert ("barrier", "red", "or", "pred") in code and ("bar", "sync") not in code


def test_a_groups_barrier_that_does_not_vote_stays_as_it_was():
    source = (
        leader("__syncthreads()", GROUPS).removesuffix("}") + "cg::this_thread_block().sync();}"
    )
    assert ("barrier", "sync") in opcodes(source)
