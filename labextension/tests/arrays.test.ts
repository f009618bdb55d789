import assert from "node:assert/strict";
import { test } from "node:test";
import { withRoom } from "../viewer/data/arrays.ts";

test("a long array keeps its values, and grows without being copied", () => {
  let values = new Float64Array();
  const buffers = new Set<ArrayBuffer>();
  for (let length = 1; length <= 8_000_000; length++) {
    values = withRoom(values, length);
    values[length - 1] = length;
    if (length > 1_000_000) buffers.add(values.buffer);
  }
  assert.equal(buffers.size, 1);
  assert.ok(values.subarray(0, 8_000_000).every((value, index) => value === index + 1));
  assert.equal(values.at(-1), 0);
});
