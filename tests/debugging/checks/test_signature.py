"""Signatures and pointer uses, from the real NVRTC, which needs no GPU."""

import pytest

from cudaviz.debugging.checks.signature import CType, Program, parameter_names


def parameters(source, symbol="k", options=(), expressions=None):
    return Program(source, options, "80", expressions or {}).parameters(symbol)


def kernel(declarations, body="", prefix=""):
    return parameters(f'{prefix}\nextern "C" __global__ void k({declarations}) {{ {body} }}')


def test_types_come_through_macros_typedefs_and_options():
    source = """
    #define T float
    typedef unsigned long long index_t;
    enum Colour { RED };
    extern "C" __global__ void __launch_bounds__(128) k(
        const T* __restrict__ in,  // a comment, with (punctuation)
        REAL out[], index_t n, bool flag, Colour colour, float4 v, short (*rows)[3], size_t
    ) {}"""
    found = parameters(source, options=["-DREAL=double", "-G", "-arch=sm_80"])
    assert [(p.name, p.size, p.pointer, p.type, p.const) for p in found] == [
        ("in", 8, True, CType("f", 4), True),
        ("out", 8, True, CType("f", 8), False),
        ("n", 8, False, CType("u", 8), False),
        ("flag", 1, False, CType("b", 1), False),
        ("colour", 4, False, CType("i", 4), False),
        ("v", 16, False, CType("f", 4, 4), False),
        ("rows", 8, True, CType("i", 2), False),
        (None, 8, False, CType("u", 8), False),
    ]


def test_structs_and_void_have_no_type():
    prefix = "struct Pair { int a, b; }; struct Opaque;"
    found = kernel("Pair p, Pair* q, Opaque* o, void* v, float** table", prefix=prefix)
    assert [p.type for p in found] == [None] * 5
    assert [p.pointer for p in found] == [False, True, True, True, True]


def test_complex_types_are_told_by_their_members():
    prefix = """template<class T> struct Z {
        T re, im;
        __device__ T real() const { return re; }
        __device__ T imag() const { return im; }
    };"""
    found = kernel("const Z<float>* z, Z<double> by", prefix=prefix)
    assert [p.type for p in found] == [CType("c", 8), CType("c", 16)]


def test_templates_and_mangled_names():
    source = """
    namespace ops { template<class T> __global__ void scale(T* data, T by) { *data *= by; } }
    __global__ void plain(int count) {}
    __global__ void twin(int whole) {}
    __global__ void twin(float part) {}"""
    symbol = "_ZN3ops5scaleIdEEvPT_S1_"
    program = Program(source, [], "80", {"ops::scale<double>": symbol})
    assert [(p.name, p.type) for p in program.parameters(symbol)] == [
        ("data", CType("f", 8)),
        ("by", CType("f", 8)),
    ]
    assert [(p.name, p.type) for p in program.parameters("_Z5plaini")] == [("count", CType("i", 4))]
    assert [p.type for p in program.parameters("_Z4twinf")] == [CType("f", 4)]


def test_nothing_is_claimed_of_a_source_that_nvrtc_refuses():
    assert parameters('#include <missing.h>\nextern "C" __global__ void k(int n) {}') is None
    assert parameters('extern "C" __global__ void other(int n) {}') is None


def test_a_mangled_name_gives_types_without_any_source():
    found = parameters("", "_Z4fillPKfd")
    assert [(p.type, p.const, p.use) for p in found] == [
        (CType("f", 4), True, None),
        (CType("f", 8), False, None),
    ]


def test_a_kernel_made_by_a_macro_has_types_without_names():
    source = '#define MAKE(name) extern "C" __global__ void name(float x) {}\nMAKE(k)'
    assert [(p.name, p.type) for p in parameters(source)] == [(None, CType("f", 4))]


def test_names_are_left_out_where_the_preprocessor_chooses():
    source = "__global__ void k(int a,\n#if A\nint b\n#else\nint c\n#endif\n) {}"
    assert parameter_names(source, "k", 2) == [None, None]


@pytest.mark.parametrize(
    ("body", "modes"),
    [
        ("b[threadIdx.x] = a[threadIdx.x];", ["read", "write", None]),
        ("a[index[threadIdx.x]] += 1;", ["write", None, "read"]),
        ("atomicAdd(a + *index, *b);", ["atomic", "read", "read"]),
        ("(*index ? a : b)[0] = 1;", ["write", "write", "read"]),
        ("((float4*)a)[1] = ((float4*)b)[0];", ["write", "read", None]),
        ("for (int i = 0; i < *index; ++i) *b++ = __ldg(a++);", ["read", "write", "read"]),
        ("store(a, *b); assert(*index);", ["write", "read", "read"]),
        (
            "__shared__ float s[9]; s[*index] = *a; __syncthreads(); *b = s[0];",
            ["read", "write", "read"],
        ),
    ],
)
def test_what_is_written_is_read_from_the_code_and_not_from_const(body, modes):
    prefix = "__device__ void store(float* to, float value) { *to = value; }"
    found = kernel("float* a, float* b, long long* index", body, prefix)
    assert [p.use.mode for p in found] == modes


def test_a_pointer_given_to_a_function_that_is_not_inlined_escapes():
    prefix = "__device__ __noinline__ void store(float* to) { to[threadIdx.x] = 1; }"
    given, kept = kernel("float* a, float* b", "store(a); *b = 1;", prefix)
    assert (given.use.escapes, kept.use.escapes) == (True, False)


@pytest.mark.parametrize(
    ("body", "offsets"),
    [
        ("a[start + threadIdx.x] = 1;", {1}),
        ("a[start * n + threadIdx.x] = 1;", {1, 2}),
        ("if (threadIdx.x < n) a[threadIdx.x] = start;", set()),
        ("a[blockIdx.x * n + threadIdx.x] = 1;", set()),
        ("a[threadIdx.x] = a[threadIdx.x + n];", set()),
    ],
)
def test_offsets_are_the_scalars_that_shift_every_access(body, offsets):
    assert kernel("float* a, int start, int n", body)[0].use.offsets == offsets
