"""Kernels' short names, and the views that use them."""

import random

import pytest
from support.messages import header
from support.paths import DATA
from support.sketch import MS, Sketch

import cudaviz
from cudaviz.analysis.analysis import Analysis
from cudaviz.analysis.kernel_name_parts import LONGEST
from cudaviz.analysis.kernel_names import short_names
from cudaviz.analysis.kernels.fault_verdict import verdict
from cudaviz.views.text.summary import summary_text
from cudaviz.views.viewer.messages import encode_trace

GELU = (
    "at::native::GeluCUDAKernelImpl(at::TensorIteratorBase&, at::native::GeluType)::{lambda()#2}::"
    "operator()() const::{lambda(float)#1}"
)
GEMM = "sm90_xmma_gemm_f64f64_f64f64_f64_nn_n_tilesize{}_stage3_warpsize2x2x1_execute_kernel"


def elementwise(functor):
    arguments = f"{functor}, std::array<char*, 3ul>"
    return f"void at::native::vectorized_elementwise_kernel<4, {arguments} >(int, {arguments})"


def add(dtype):
    return elementwise(f"at::native::CUDAFunctor_add<{dtype}>")


def shortened(*kernels):
    names = short_names(kernels)
    return [names[kernel] for kernel in kernels]


@pytest.mark.parametrize("name", ["scale", "cupy_add__float32_float32_float32", "k<b>", "a::b"])
def test_a_short_name_stays(name):
    assert shortened(name) == [name]


@pytest.mark.parametrize(
    ("full", "short"),
    [
        (add("float"), "elementwise<add>"),
        (elementwise(GELU), "elementwise<gelu>"),
        ("void (anonymous namespace)::apply<Square, 4>(float const*, int)", "apply<Square>"),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(int)", "gemvx::kernel"),
        ("void cutlass::Kernel2<sgemm_64x64>(sgemm_64x64::Params)", "sgemm_64x64"),
        ("job::axpy[abi:v1][abi:cw51cXTLSUwv1sD](Array<float, 1, C, mutable, aligned>)", "axpy"),
        (f"_ZN7cutlass6KernelINS_4conv11ConvolutionI{'Li64E' * 9}EEEEvNT_6ParamsE", "Convolution"),
    ],
)
def test_a_long_name_keeps_its_function_and_its_operation(full, short):
    assert shortened(full) == [short]


def test_only_what_tells_two_apart_is_added():
    assert shortened(add("float"), add("c10::Half"), elementwise(GELU)) == [
        "elementwise<add, float>",
        "elementwise<add, Half>",
        "elementwise<gelu>",
    ]
    assert shortened("void fft<float, 8u, 64u>(int)", "void fft<float, 8u, 128u>(int)") == [
        "fft<64>",
        "fft<128>",
    ]
    assert shortened(GEMM.format("32x32x32"), GEMM.format("64x64x32")) == [
        "sm90_xmma_gemm_f64f64_f64f64_f64_nn_n…32x32x32",
        "sm90_xmma_gemm_f64f64_f64f64_f64_nn_n…64x64x32",
    ]


def test_a_number_is_the_last_resort_and_takes_no_other_kernels_name():
    assert shortened("k(int*)", "k(int**)") == ["k #1", "k #2"]
    assert shortened("k(int*)", "k(int**)", "k #1") == ["k #2", "k #3", "k #1"]
    assert shortened("k(int*)", "k") == ["k<int>", "k"]


def test_any_text_gets_a_distinct_short_name_in_any_order():
    pieces = [*"<>()_ ,7é\n", "::", "_Z", "void ", "kernel", "float", "x" * 45, "9" * 30, "f<A>(b)"]
    draw = random.Random(1)
    kernels = sorted({"".join(draw.choices(pieces, k=draw.randint(1, 14))) for _ in range(4000)})
    names = short_names(kernels)
    assert len(set(names.values())) == len(kernels)
    assert all(0 < len(name) <= LONGEST for name in names.values())
    assert short_names(kernels[::-1]) == names


@pytest.mark.parametrize("name", ["torch_one_pass_of_each_model", "time_linear_algebra_first"])
def test_real_kernels_are_told_apart_without_numbering(name):
    kernels = cudaviz.load(DATA / "gpu" / f"{name}.cudaviz").by_kernel()
    assert kernels["kernel"].str.len().max() > 200
    assert kernels["short_name"].is_unique
    assert kernels["short_name"].str.len().max() <= LONGEST
    assert not kernels["short_name"].str.contains("#").any()


def test_every_view_has_the_short_name_and_the_frames_the_full_one():
    sketch = Sketch().launch(1, MS, kernel=add("long")).launch(2, 90 * MS, kernel=add("float"))
    fault = dict(error="CUDA_ERROR_ILLEGAL_ADDRESS", generation=2, certain=True, stream=1)
    trace = sketch.get(3, 8).event("faults", 2, kernel=add("float"), **fault).trace()
    analysis = Analysis(trace._tables)
    views = [
        summary_text(analysis),
        verdict(trace._tables),
        *trace.findings()["message"],
        repr(cudaviz.diff(Sketch().launch(1, MS).trace(), trace)),
        str(trace.figure("streams").data).replace("&lt;", "<").replace("&gt;", ">"),
    ]
    assert set(trace.findings()["kind"]) == {"fatal_fault", "waiting_for_kernel"}
    for text in views:
        assert "elementwise<add, float>" in " ".join(text.split())
        assert "at::native" not in text
    assert header(encode_trace(analysis))["short_names"][add("long")] == "elementwise<add, long>"
    assert trace.by_kernel()["kernel"].tolist() == [add("float"), add("long")]


def test_a_kernel_with_no_name_has_no_short_name():
    assert Sketch().launch(1, MS, kernel=None).trace().by_kernel()["short_name"].isna().all()
