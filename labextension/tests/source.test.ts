import assert from "node:assert/strict";
import { test } from "node:test";
import { matchLines } from "../lab/tracked-lines.ts";
import { stretchesOf } from "../viewer/data/source.ts";

test("a long file opens around a line, and at the blocks that it is in", () => {
  const filler = (depth: number) => Array(20).fill(`${" ".repeat(depth)}pass`);
  const lines = [undefined, ...filler(0), "def f():", ...filler(4), "    x = 1", ...filler(4)];
  const stretches = stretchesOf({ lines, isWhole: true }, [42]);
  assert.deepEqual(stretches.map(Object.values), [
    [1, 20, "folded"],
    [21, 21, "shown"],
    [22, 39, "folded"],
    [40, 44, "shown"],
    [45, 62, "folded"],
  ]);
});

test("a line is found where it moved, and not once it has changed", () => {
  assert.deepEqual(matchLines(["a", "b", "c"], ["", "c", "a  ", " b"]), [2, undefined, 1]);
});

test("of lines that read the same, only the editor knows which was deleted", () => {
  const [before, now] = [
    ["x", "x", "y"],
    ["x", "y"],
  ];
  assert.deepEqual(matchLines(before, now), [undefined, undefined, 1]);
  assert.deepEqual(matchLines(before, now, [undefined, 0, 1]), [undefined, 0, 1]);
  assert.deepEqual(matchLines(before, ["y", "x", "x"]), [1, 2, 0]);
});
