"""Writes the types that follow from cudaviz/trace/schema.py, for TypeScript and for mypy.

They are committed, so that a build needs neither pandas nor pyarrow. A test finds them stale.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from cudaviz.trace.arrays import SMALLEST_OPERAND
from cudaviz.trace.info import SOURCE_NAMES
from cudaviz.trace.schema import FLAG, FRAMES, INTS, LABEL, TEXT, Column, FrameSpec
from cudaviz.views.viewer.messages import DERIVED

CHECKOUT = Path(__file__).resolve().parent.parent
NOTICE = "Written by labextension/generate.py from cudaviz/trace/schema.py. Do not edit."
TYPES = {FLAG: "boolean", TEXT: "string", LABEL: "string", INTS: "number[]"}


def files() -> dict[Path, str]:
    return {
        CHECKOUT / "labextension" / "viewer" / "data" / "schema.generated.ts": typescript(),
        CHECKOUT / "cudaviz" / "trace" / "public_frames.py": python(),
    }


def python() -> str:
    frames = "".join(f"    {name}: pd.DataFrame\n" for name, spec in FRAMES.items() if spec.public)
    return (
        f'"""{NOTICE}"""\n\nimport pandas as pd\n\n\n'
        f'class PublicFrames:\n    """The frames of `Trace`, for type checkers and editors."""\n\n'
        f"{frames}"
    )


def typescript() -> str:
    short = {name: spec for name, spec in FRAMES.items() if spec.sent == "rows"}
    long = {name: spec for name, spec in FRAMES.items() if spec.sent == "columns"} | DERIVED
    times = {name: spec.times for name, spec in FRAMES.items() if spec.sent and spec.times}
    return "\n".join(
        [
            f"// {NOTICE}",
            "",
            "/** A row of each frame that travels as JSON. Unknown values are left out. */",
            "export interface RowOf {",
            *(f"  {name}: {{\n{fields(spec)}  }};" for name, spec in short.items()),
            "}",
            "",
            f"export const ROW_FRAMES = {json.dumps(list(short))} as const;",
            "",
            "/** The columns of each frame that travels as columns. */",
            "export interface ColumnOf {",
            *(f"  {name}: {union(sent(spec))};" for name, spec in long.items()),
            "}",
            "",
            "/** A smaller block may have had uses that are not recorded. */",
            f"export const SMALLEST_OPERAND = {SMALLEST_OPERAND};",
            "",
            "export const SOURCE_NAMES: Partial<Record<string, string>> = {",
            *(f"  {source}: {json.dumps(name)}," for source, name in SOURCE_NAMES.items()),
            "};",
            "",
            "/** The columns that place a frame's rows in time, earliest first. */",
            "export const TIMES: Partial<Record<string, string[]>> = {",
            *(f"  {name}: {json.dumps(columns)}," for name, columns in times.items()),
            "};",
            "",
        ]
    )


def sent(spec: FrameSpec) -> dict[str, Column]:
    return {name: column for name, column in spec.facts.items() if column.sent}


def fields(spec: FrameSpec) -> str:
    return "".join(
        f"    {name}?: {union(column.labels) or TYPES.get(column.type, 'number')};\n"
        for name, column in sent(spec).items()
    )


def union(texts: Iterable[str]) -> str:
    return " | ".join(map(json.dumps, texts))


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
