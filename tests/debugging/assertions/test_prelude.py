"""The assertion prelude, compiled by NVRTC, which needs no GPU."""

import re
from pathlib import Path

import cupy
import pytest

import cudaviz
from cudaviz.debugging.assertions import mailbox, prelude
from cudaviz.debugging.nvrtc import compile_source

OPTIONS = ["-arch=sm_80", "--std=c++17", "--device-as-default-execution-space"]
CUPY_HEADERS = f"-I{Path(cupy.__file__).parent / '_core' / 'include'}"


def kernel(body, before=""):
    return f'{before}\nextern "C" __global__ void k(int* x, int* flag) {{ {body} }}'


def ptx(source, *options):
    return compile_source(source, [*OPTIONS, *options]).decode()


def texts_in(ptx):
    arrays = re.findall(r"\.b8 \S+\[\d+\] = \{([\d, ]+)\}", ptx)
    return {bytes(map(int, array.split(","))).rstrip(b"\0").decode() for array in arrays}


@pytest.mark.parametrize(
    "source",
    [
        kernel("x[0] = 1;"),
        kernel("x[0] = 1; // assert(x);\n /* assert(0) */"),
        kernel('printf("assert(x)");'),
        kernel('static_assert(sizeof(int) == 4, "");'),
        kernel("my_assert(x);", "#define my_assert(x)"),
    ],
)
def test_a_source_without_assertions_is_left_alone(source):
    assert prelude.instrumented(source) is None


def test_ndebug_leaves_a_source_alone():
    assert prelude.instrumented(kernel("assert(x);"), ["-DNDEBUG"]) is None


@pytest.mark.parametrize("standard", ["c++11", "c++17", "c++20"])
def test_the_site_is_compiled_in(standard):
    source = kernel("assert(x[0] < 7);")
    compiled = compile_source(prelude.instrumented(source), ["-arch=sm_80", f"--std={standard}"])
    assert {"x[0] < 7", "k", prelude.filename_of(source)} <= texts_in(compiled.decode())
    assert b"%gridid" in compiled


def test_device_functions_and_templates_name_themselves():
    source = kernel(
        "x[0] = pick<int, 2>(x) + twice(x[1]);",
        "template <class T, int N> __device__ T pick(T* x) { assert(x[N] > 0); return x[N]; }\n"
        "constexpr __device__ int twice(int x) { assert(x != 3); return 2 * x; }",
    )
    assert {"pick", "twice", "x[N] > 0", "x != 3"} <= texts_in(ptx(prelude.instrumented(source)))


def test_line_numbers_are_the_users():
    source = "\n\n\n" + kernel('assert(x); static_assert(__LINE__ == 5, "");')
    assert ptx(prelude.instrumented(source))


def test_an_assertion_in_the_users_header_is_found(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    (tmp_path / "inner.h").write_text("__device__ void check(int x) { assert(x > 1); }\n")
    source, options = kernel("check(x[0]);", '#include "outer.h"'), [f"-I{tmp_path}"]
    compiled = ptx(prelude.instrumented(source, options), *options)
    assert "x > 1" in texts_in(compiled)
    assert "%gridid" in compiled


def test_it_compiles_beside_cupys_headers():
    cccl = [f"{CUPY_HEADERS}/cupy/_cccl/{part}" for part in ("libcudacxx", "thrust", "cub")]
    source = kernel("assert(x[0] == 2);", "#include <cupy/carray.cuh>\n#include <cuda/std/cassert>")
    assert prelude.instrumented(kernel("", "#include <cupy/carray.cuh>"), [CUPY_HEADERS]) is None
    runtime = next(Path(cupy.__file__).parent.parent.glob("nvidia/cu13/include"))
    compiled = ptx(prelude.instrumented(source), CUPY_HEADERS, *cccl, f"-I{runtime}")
    assert "%gridid" in compiled


def test_the_header_and_python_agree_on_the_layout():
    sizes = dict(
        Report=mailbox.REPORT,
        HostBox=mailbox.HOST_BOX,
        Tally=mailbox.TALLY,
        Mailbox=mailbox.DEVICE_BOX,
    )
    source = "#include <cudaviz/assertions.cuh>\n" + "".join(
        f'static_assert(sizeof(cudaviz_device::{name}) == {kind.itemsize}, "");\n'
        for name, kind in sizes.items()
    )
    source += """extern "C" __global__ void k(int* x, CUDAVIZ_KERNEL_ARGS) {
        CUDAVIZ_KERNEL_ASSERT(x[0] > 4, cudaviz_assertions, cudaviz_generation); }"""
    assert "x[0] > 4" in texts_in(ptx(source, f"-I{cudaviz.get_include()}"))
    assert mailbox.DEVICE_BOX.itemsize <= mailbox.DEVICE_BYTES
