"""A kernel's parameters, as the compiler sees them.

The source is compiled again with a probe, which leaves each parameter's type as a
comment in the PTX. So macros, typedefs, templates and headers need no parser of ours.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudaviz.capture import _native
from cudaviz.debugging.checks import pointers
from cudaviz.debugging.checks.indexing import Indexing
from cudaviz.debugging.nvrtc import CompileError, compile_source, for_ptx

# NumPy's letters for kinds of number, then "?" for a struct, void or anything else.
_KINDS = "biufc?"
# It goes before the source, and avoids names like T, to keep clear of the user's macros.
_PROBE = r"""
struct __half;
namespace cudaviz_probe {
template<int Kind, int Size, int Lanes = 1> struct Is {
    enum { kind = Kind, size = Size, lanes = Lanes };
};
template<class T_, bool = __is_enum(T_)> struct Other : Is<5, 0> {};
template<class T_> struct Other<T_, true> : Is<1, sizeof(T_)> {};
template<class T_> struct Type : Other<T_> {};
template<class T_> struct Type<const T_> : Type<T_> {};
template<class T_> struct Type<volatile T_> : Type<T_> {};
template<class T_> struct Type<const volatile T_> : Type<T_> {};
#define CUDAVIZ_TYPE(T_, K_) template<> struct Type<T_> : Is<K_, sizeof(T_)> {};
#define CUDAVIZ_VECTORS(V_, T_, K_) CUDAVIZ_TYPE(T_, K_) \
    template<> struct Type<V_##2> : Is<K_, sizeof(T_), 2> {}; \
    template<> struct Type<V_##3> : Is<K_, sizeof(T_), 3> {}; \
    template<> struct Type<V_##4> : Is<K_, sizeof(T_), 4> {};
CUDAVIZ_TYPE(bool, 0) CUDAVIZ_TYPE(char, 1)
CUDAVIZ_VECTORS(char, signed char, 1) CUDAVIZ_VECTORS(uchar, unsigned char, 2)
CUDAVIZ_VECTORS(short, short, 1) CUDAVIZ_VECTORS(ushort, unsigned short, 2)
CUDAVIZ_VECTORS(int, int, 1) CUDAVIZ_VECTORS(uint, unsigned, 2)
CUDAVIZ_VECTORS(long, long, 1) CUDAVIZ_VECTORS(ulong, unsigned long, 2)
CUDAVIZ_VECTORS(longlong, long long, 1) CUDAVIZ_VECTORS(ulonglong, unsigned long long, 2)
CUDAVIZ_VECTORS(float, float, 3) CUDAVIZ_VECTORS(double, double, 3)
template<> struct Type<__half> : Is<3, 2> {};
// Thrust's, libcu++'s and CuPy's complex types are told by their members.
template<class T_> __device__ auto classify(T_* value, int)
    -> Is<4, sizeof(value->real()) + sizeof(value->imag())>;
template<class T_> __device__ Type<T_> classify(T_*, long);
template<class T_> struct Element : decltype(classify(static_cast<T_*>(0), 0)) {};
template<class T_, size_t N_> struct Element<T_[N_]> : Element<T_> {};
template<> struct Element<void> : Is<5, 0> {};
template<> struct Element<const void> : Is<5, 0> {};
template<class T_> struct Parameter : Element<T_> { enum { pointer = 0 }; };
template<class T_> struct Parameter<T_*> : Element<T_> { enum { pointer = 1 }; };
template<class T_> struct Parameter<const T_*> : Element<T_> { enum { pointer = 2 }; };
template<int Kernel, class T_> __device__ __forceinline__ int note() {
    typedef Parameter<T_> P;
    asm volatile("// cudaviz %0 %1 %2 %3 %4;" :: "n"(Kernel), "n"(int(P::pointer)),
                 "n"(int(P::kind)), "n"(int(P::size)), "n"(int(P::lanes)));
    return 0;
}
template<int Kernel, class F_> struct Signature;
template<int Kernel, class... T_> struct Signature<Kernel, void (*)(T_...)> {
    static __device__ __forceinline__ void note_all() { int all[] = {0, note<Kernel, T_>()...}; }
};
}
"""
_NOTE = re.compile(r"// cudaviz (\d+) (\d) (\d) (\d+) (\d);")
_PARAMETERS = re.compile(r"\([^()]*\)$")
_COMMENTS = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_NESTED = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\((?!\s*\*)[^()]*\)")
_NOT_NAMES = re.compile(
    r"bool|char|short|int|long|float|double|unsigned|signed|const|volatile|__restrict(__)?"
)


class CType(NamedTuple):
    """A number, or a vector of `lanes` numbers such as float4."""

    kind: str
    size: int
    lanes: int = 1


class Parameter(NamedTuple):
    """What is known of one parameter. None stands for unknown."""

    name: str | None = None
    size: int | None = None
    pointer: bool | None = None
    # Of the value, or of what the pointer points to.
    type: CType | None = None
    const: bool = False
    use: pointers.Use | None = None
    indexing: Indexing | None = None


class Program:
    """The kernels of one source. `expressions` maps C++ name expressions to their symbols."""

    def __init__(
        self, source: str, options: Sequence[str], arch: str, expressions: Mapping[str, str]
    ) -> None:
        self._source = source
        self._expressions = {symbol: text.lstrip("& ") for text, symbol in expressions.items()}
        self._options = for_ptx(options, arch)
        self._entries = pointers.entries(self._compile(source, list(expressions)))
        self._types = self._probe(list(self._entries))

    def parameters(self, symbol: str) -> list[Parameter] | None:
        """A kernel's parameters, or None. Without its source, a mangled name still gives types."""
        # One kernel that cannot be named spoils the probe of them all.
        types = self._types.get(symbol) or self._probe([symbol]).get(symbol)
        if symbol not in self._entries:
            return types
        uses = pointers.uses(*self._entries[symbol])
        indexing = Indexing(*self._entries[symbol])
        if types is None or len(types) != len(uses):
            types = [Parameter()] * len(uses)
        plain_name = re.split(r"[<(]", _native.demangle(symbol))[0].replace("::", " ").split()[-1]
        names = parameter_names(self._source, plain_name, len(uses))
        return [
            typed._replace(name=name, use=use, indexing=indexing)
            for typed, name, use in zip(types, names, uses, strict=True)
        ]

    def _type_of(self, symbol: str) -> str:
        """The C++ type of a pointer to a kernel."""
        if symbol not in self._expressions and (
            listed := _PARAMETERS.search(_native.demangle(symbol))
        ):
            return f"void (*){listed[0]}"
        return f"decltype(&{self._expressions.get(symbol, symbol)})"

    def _probe(self, symbols: list[str]) -> dict[str, list[Parameter]]:
        if not symbols:
            return {}
        calls = "".join(
            f"cudaviz_probe::Signature<{index}, {self._type_of(symbol)}>::note_all();\n"
            for index, symbol in enumerate(symbols)
        )
        kernel = f'extern "C" __global__ void cudaviz_probe_all() {{\n{calls}}}\n'
        source = f"{_PROBE}{self._source if self._entries else ''}\n{kernel}"
        types: dict[str, list[Parameter]] = {}
        for note in _NOTE.findall(self._compile(source, [])):
            index, pointer, kind, size, lanes = map(int, note)
            ctype = None if _KINDS[kind] == "?" else CType(_KINDS[kind], size, lanes)
            total = 8 if pointer else size * lanes or None
            parameter = Parameter(None, total, pointer > 0, ctype, const=pointer == 2)
            types.setdefault(symbols[index], []).append(parameter)
        return types

    def _compile(self, source: str, expressions: list[str]) -> str:
        try:
            return compile_source(source, self._options, expressions).decode(errors="replace")
        except CompileError:
            return ""


def parameter_names(source: str, kernel: str, count: int) -> list[str | None]:
    """The names in the one definition of `kernel` with `count` parameters, where it is plain."""
    text = _COMMENTS.sub(" ", source)
    definitions = set()
    head = rf"__global__[^;{{}}]*?\b{re.escape(kernel)}\s*\(([^;{{}}]*)\)\s*\{{"
    for declarations in re.findall(head, text):
        while _NESTED.search(declarations):
            declarations = _NESTED.sub(" ", declarations)
        if "#" not in declarations and declarations.count(",") + 1 == count:
            definitions.add(tuple(map(_declared_name, declarations.split(","))))
    return list(definitions.pop()) if len(definitions) == 1 else [None] * count


def _declared_name(declaration: str) -> str | None:
    words = re.findall(r"[A-Za-z_][\w:]*", declaration.partition("=")[0])
    words = [word for word in words if word not in ("const", "struct")]
    return words[-1] if len(words) > 1 and not _NOT_NAMES.fullmatch(words[-1]) else None
