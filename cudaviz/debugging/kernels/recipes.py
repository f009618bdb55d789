"""How CuPy built a module of the user's, so that it can be compiled again on the side.

CuPy remembers the arguments of every kernel that it has made, also before a recording. Making one
again stops at the compiler's door, so that nothing is loaded and the user's kernel stays as it is.
"""

import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

from cudaviz.capture.core.patching import Undo, redirect_call, wrap_function
from cudaviz.capture.driver.cuda import compute_capability
from cudaviz.debugging import ptx
from cudaviz.debugging.nvrtc import CompileError, compile_source, for_ptx

_EXPRESSIONS = ("map_expr", "reduce_expr", "post_map_expr")
# Each function that remembers, with the kind that it makes and where the user's texts are.
_MAKERS = {
    ("raw", "_get_raw_module"): ("RawKernel", dict(code=0)),
    ("_kernel", "_get_elementwise_kernel"): ("ElementwiseKernel", dict(preamble=5, operation=3)),
    ("_reduction", "_ReductionKernel_get_cached_function"): (
        "ReductionKernel",
        dict(zip(("preamble", *_EXPRESSIONS), (-2, -5, -4, -3), strict=True)),
    ),
    ("_cub_reduction", "_SimpleCubReductionKernel_get_cached_function"): (
        "ReductionKernel",
        dict(zip(("preamble", *_EXPRESSIONS), (10, 0, 1, 2), strict=True)),
    ),
}


class Recipe(NamedTuple):
    made_by: str
    # The user's own texts, by the names of their arguments.
    texts: dict[str, str]
    # The compute capability, as "90".
    arch: str
    # What CuPy's compiler was given.
    source: str
    options: tuple[str, ...]
    keywords: dict[str, Any]


class _AtTheCompiler(Exception):
    pass


_thread = threading.local()
_as_written: dict[str, str] = {}


def install(undo: ExitStack) -> None:
    def stop_a_repeat(plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_repeating", False):
            raise _AtTheCompiler(args, kwargs)
        return plain(*args, **kwargs)

    compiler = sys.modules["cupy.cuda.compiler"]
    undo.callback(wrap_function(compiler, "_compile_module_with_cache", stop_a_repeat))


def note_reductions() -> Undo:
    """CuPy renames a ReductionKernel's variables for CUB, and remembers only the new texts."""

    def note(proceed: Any, kernel: Any, args: Any, kwargs: Any) -> Any:
        if kernel.in_params and kernel.out_params:
            pairs = (
                (kernel.map_expr, kernel.in_params, "in0"),
                (kernel.post_map_expr, kernel.out_params, "out0"),
            )
            for text, parameters, name in pairs:
                _as_written[text.replace(parameters[0].name, name)] = text
        return proceed(kernel, args, kwargs)

    return redirect_call(sys.modules["cupy"].ReductionKernel, note)


def recipe_of(module: int) -> Recipe | None:
    """By the module's handle. None unless one of CuPy's kernel classes made it from source."""
    for (owner, name), (kind, places) in _MAKERS.items():
        maker = getattr(sys.modules.get(f"cupy._core.{owner}"), name, None)
        for (device, args, *named), made in _remembered(maker):
            if getattr(made, "module", made).ptr == module:
                texts = {part: args[at] for part, at in places.items()}
                if not all(isinstance(text, str) for text in texts.values()):
                    return None
                if owner == "_cub_reduction":
                    texts = {part: _as_written.get(text, text) for part, text in texts.items()}
                (source, options, *_), keywords = _repeat(maker, args, dict(*named))
                return Recipe(
                    kind, texts, _arch_of(device), source, options, keywords | {"log_stream": None}
                )
    return None


def _arch_of(device: int) -> str:
    """As CuPy chooses it, without making the device current on this thread."""
    newest = sys.modules["cupy.cuda.compiler"]._get_max_compute_capability()
    return min(compute_capability(device), newest, key=int)


def _remembered(maker: Any) -> Iterator[tuple[Any, Any]]:
    """The memo is a variable of a compiled closure, which only the collector can reach."""
    scopes = (each for each in gc.get_referents(maker) if "scope" in type(each).__name__)
    for memo in gc.get_referents(*scopes):
        if isinstance(memo, dict):
            yield from list(memo.items())[::-1]


def _repeat(maker: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    _thread.is_repeating = True
    try:
        maker.__wrapped__(*args, **kwargs)
    except _AtTheCompiler as stopped:
        return stopped.args
    finally:
        _thread.is_repeating = False
    raise LookupError("CuPy made the kernel without its compiler")


def nvrtc_options(options: tuple[str, ...]) -> tuple[str, ...]:
    """With what CuPy's compiler adds to the options that it is given."""
    core, compiler = sys.modules["cupy._core.core"], sys.modules["cupy.cuda.compiler"]
    # CuPy 14.3 adds all headers that late, and CuPy 13 those of NVIDIA's wheels.
    if hasattr(core, "add_cupy_include_dirs"):
        options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    headers: tuple[str, ...] = getattr(compiler, "_get_extra_include_dir_opts", tuple)()
    return (*options, *headers, "-default-device")


def kernels_of(recipe: Recipe) -> dict[str, ptx.Function]:
    """The PTX of each, by its symbol. It is empty if the source needs nvcc or Jitify."""
    options = for_ptx(nvrtc_options(recipe.options), recipe.arch)
    return _kernels(
        recipe.source, tuple(options), tuple(recipe.keywords.get("name_expressions") or ())
    )


@lru_cache(maxsize=8)
def _kernels(
    source: str, options: tuple[str, ...], expressions: tuple[str, ...]
) -> dict[str, ptx.Function]:
    try:
        found = ptx.functions(compile_source(source, options, expressions).decode(errors="replace"))
    except CompileError:
        return {}
    return {symbol: each for symbol, each in found.items() if each.is_kernel}


def image_of(recipe: Recipe, source: str, *options: str) -> bytes:
    """What CuPy would load for `source`. From its disk cache, these are the very bytes that ran."""
    images: list[bytes] = []
    module = SimpleNamespace(load=images.append)
    module._set_mapping = partial(setattr, module, "mapping")
    # Copies of CuPy's functions that see this module, so that other threads are not affected.
    names: dict[str, Any] = vars(sys.modules["cupy.cuda.compiler"]) | {
        "function": SimpleNamespace(Module=lambda: module)
    }
    for name in ("_compile_module_with_cache", "_compile_with_cache_cuda"):
        plain = inspect.unwrap(names[name])
        names[name] = FunctionType(plain.__code__, names, name, plain.__defaults__)
        names[name].__kwdefaults__ = plain.__kwdefaults__
    keywords = recipe.keywords | {"arch": recipe.arch}
    names["_compile_module_with_cache"](source, (*recipe.options, *options), **keywords)
    return images[0]
