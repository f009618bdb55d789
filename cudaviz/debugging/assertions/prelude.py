"""The text that goes before a kernel's source, so that its plain `assert` reports to cudaviz."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

# Set after loading. An address in the source would defeat CuPy's disk cache.
MAILBOX_VARIABLE = "cudaviz_mailbox"

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_ASSERTION = re.compile(r"(?<![\w.])assert\s*\(")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.MULTILINE)
# Ways for a thread to wait for another, which would wait for ever for one that has left.
_WAITING = re.compile(
    r"""\bwhile \s* \( [^;{]* (\batomic[A-Z]\w*|\.load|\.exchange|compare_exchange\w*) \s* \(
    | \b(__nanosleep|this_grid|this_cluster|mbarrier|cuda::(std::)?(barrier|latch|pipeline))\b
    | _semaphore\b | \bbar(rier)?\.(cta\.|cluster\.)?(sync|arrive|wait)\b""",
    re.VERBOSE,
)
_VOLATILE_DATA = re.compile(r"\bvolatile\b(?!\s*\()")
_LOOP_WITHOUT_A_COUNT = re.compile(r"\bwhile\b|\bfor\s*\(\s*;")
# CuPy's and CUDA's own headers assert too, but are not the user's.
_LIBRARY_FOLDER = re.compile(r"[/\\](cupy[/\\]_core|nvidia|cuda(-[\d.]+)?)[/\\]")
_MAX_HEADERS = 200

_REDEFINITION = """
extern "C" {{ __device__ void* {variable}; }}
#define CUDAVIZ_FAIL_(message, file, line) \\
  cudaviz_device::fail({variable}, 0, false, {may_hang}, message, file, line, __FUNCTION__)
#if defined(__CUDACC_RTC__) && defined(assert) && !defined(NDEBUG)
#undef assert
#define assert(...) ((__VA_ARGS__) ? (void)0 : CUDAVIZ_FAIL_(#__VA_ARGS__, __FILE__, __LINE__))
#elif !defined(__CUDACC_RTC__) && defined(__CUDA_ARCH__)
static __host__ __device__ inline void cudaviz_fail(
    const char* message, const char* file, unsigned line, const char* function) {{
  cudaviz_device::fail({variable}, 0, false, {may_hang}, message, file, line, function);
}}
#define __assert_fail(message, file, line, function) cudaviz_fail(message, file, line, __FUNCTION__)
#endif
#line 1 "{filename}"
"""


def get_include() -> str:
    """The folder to pass to nvcc with -I, for `#include <cudaviz/assertions.cuh>`."""
    return str(Path(__file__).parent / "include")


def filename_of(source: str) -> str:
    """What failures call a source. CuPy's own name for it is a temporary file's."""
    return f"kernel-{hashlib.sha256(source.encode(errors='replace')).hexdigest()[:8]}.cu"


def instrumented(source: str, options: Sequence[str] = ()) -> str | None:
    """None for a source without assertions, which must compile exactly as it is."""
    texts = [source, *_user_headers(source, options)]
    if not any("assert" in text for text in texts) or _defines_ndebug(options):
        return None
    code = "\n".join(_COMMENT_OR_STRING.sub(_without_comment, text) for text in texts)
    if not _ASSERTION.search(_COMMENT_OR_STRING.sub("", code)):
        return None
    redefinition = _REDEFINITION.format(
        variable=MAILBOX_VARIABLE,
        may_hang=str(_waits_for_other_threads(code)).lower(),
        filename=filename_of(source),
    )
    return _header() + redefinition + source


@cache
def _header() -> str:
    return Path(get_include(), "cudaviz", "assertions.cuh").read_text()


def _without_comment(match: re.Match[str]) -> str:
    return match[0] if match[0].startswith('"') else " "


def _defines_ndebug(options: Sequence[str]) -> bool:
    return re.search(r"(-D|--define-macro[= ])\s*NDEBUG\b", " ".join(options)) is not None


def _waits_for_other_threads(code: str) -> bool:
    is_lock = "atomicCAS" in code and "atomicExch" in code
    polls = _VOLATILE_DATA.search(code) and _LOOP_WITHOUT_A_COUNT.search(code)
    return bool(is_lock or polls or _WAITING.search(code))


def _user_headers(source: str, options: Sequence[str]) -> Iterator[str]:
    named = re.findall(r"(?:^|\0)(?:-I|--include-path)[= \0]?([^\0]+)", "\0".join(options))
    folders = [Path(folder) for folder in named if not _LIBRARY_FOLDER.search(folder + "/")]
    seen: set[Path] = set()
    waiting = [(source, Path("/"))]
    while waiting and len(seen) < _MAX_HEADERS:
        text, beside = waiting.pop()
        for name in _INCLUDE.findall(text):
            path = next((p for f in (beside, *folders) if (p := f / name).is_file()), None)
            if path is not None and path not in seen:
                seen.add(path)
                waiting.append((path.read_text(errors="replace"), path.parent))
                yield waiting[-1][0]
