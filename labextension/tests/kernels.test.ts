import assert from "node:assert/strict";
import { test } from "node:test";
import { stretches } from "../viewer/data/kernels.ts";

/** Each stretch as its first and last line, in brackets if it is folded. */
function folded(length: number, ...sampled: number[]): string {
  const lines = Array.from({ length }, (_, at) => ({
    number: at + 1,
    source: "",
    share: sampled.includes(at + 1) ? 0.1 : 0,
    stall: null,
  }));
  const spans = stretches(lines).map(({ lines, folded }) => {
    const span = `${lines[0].number}-${lines.at(-1)?.number}`;
    return folded ? `[${span}]` : span;
  });
  return spans.join(" ");
}

test("long stretches with no samples fold, and a sampled line keeps its neighbours", () => {
  assert.equal(folded(40, 10, 30), "[1-6] 7-13 [14-26] 27-33 [34-40]");
  assert.equal(folded(20), "[1-20]");
});

test("a few lines are not worth folding", () => {
  assert.equal(folded(12, 1, 11), "1-4 5-7 8-12");
  assert.equal(folded(1), "1-1");
});
