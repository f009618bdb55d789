import assert from "node:assert/strict";
import { test } from "node:test";
import { lineNow } from "../lab/lines.ts";

test("a line is found after lines were added above it", () => {
  assert.equal(lineNow("\n\na = 1\n  b = 2", { line: 2, source: "b = 2" }), 3);
});

test("of equal lines, the nearest to where it was is taken", () => {
  assert.equal(lineNow("f()\nx\nx\nf()\nx", { line: 5, source: "f()" }), 3);
});

test("a line that is gone leaves its number, within the text", () => {
  assert.equal(lineNow("a\nb\nc", { line: 2, source: "gone" }), 1);
  assert.equal(lineNow("a\n\nc", { line: 9 }), 2);
});
