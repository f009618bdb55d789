import assert from "node:assert/strict";
import { test } from "node:test";
import { Frame } from "../viewer/data/frame.ts";
import { carried } from "../viewer/data/picks.ts";
import { Receiver } from "../viewer/data/receiver.ts";
import type { Finding } from "../viewer/data/rows.ts";
import { Search } from "../viewer/data/search.ts";
import { Trace } from "../viewer/data/trace.ts";
import { fullName, titleOf } from "../viewer/describe.ts";
import { encoded, packet } from "./packets.ts";

const launches = (...kernel: string[]) => ({
  launches: { kernel, start_ns: kernel.map((name) => name.charCodeAt(0)) },
});
const about = { type: "packet", part: 0, parts: 1, live: true, replay: false } as const;

function listening() {
  const asked: unknown[] = [];
  const receiver = new Receiver(() => asked.push("resync"));
  const send = (sequence: number, whole: boolean, ...kernels: string[]) =>
    receiver.receive({ ...about, sequence, whole }, [
      encoded(packet(launches(...kernels), whole ? {} : undefined)),
    ]);
  const kernels = () => {
    const frame = receiver.trace?.frame("launches");
    return Array.from({ length: frame?.length ?? 0 }, (_, row) => frame?.text("kernel", row));
  };
  return { asked, receiver, send, kernels };
}

test("batches append, each with labels of its own, and a whole trace replaces them", async () => {
  const { asked, send, kernels } = listening();
  send(1, true, "a", "b");
  await send(2, false, "c", "a");
  assert.deepEqual(kernels(), ["a", "b", "c", "a"]);
  await send(3, true, "d");
  assert.deepEqual(kernels(), ["d"]);
  assert.equal(asked.length, 0);
});

test("packed batches may together have more labels than a narrow array holds", () => {
  const frame = new Frame();
  const names = Array.from({ length: 300 }, (_, number) => `kernel ${number}`);
  for (const name of names) {
    const kernel = { codec: "packed", at: 0, planes: 0, least: 0, bound: 0 } as const;
    frame.append(packet({}), { length: 1, columns: { kernel: { ...kernel, labels: [name] } } });
    frame.small("kernel");
  }
  assert.deepEqual(
    names.map((_, row) => frame.text("kernel", row)),
    names,
  );
});

test("kernels go by Python's short names, which a batch may change", () => {
  const [first, second] = ["void k<Add, float>(float*)", "void k<Add, long>(long*)"];
  const trace = new Trace({
    ...packet(launches(first, "constructor"), {}),
    short_names: { [first]: "k<Add>" },
  });
  const item = (row: number) => ({ frame: "launches", row });
  const titles = (...rows: number[]) => rows.map((row) => titleOf(trace, item(row)));
  assert.deepEqual(titles(0, 1), ["k<Add>", "constructor"]);
  assert.deepEqual([fullName(trace, item(0)), fullName(trace, item(1))], [first, undefined]);
  trace.append({
    ...packet(launches(second)),
    short_names: { [first]: "k #1", [second]: "k #2" },
  });
  assert.deepEqual(titles(0, 2), ["k #1", "k #2"]);
  const found = (query: string) => new Search(trace, query).launches();
  assert.deepEqual(["k #2", "float*", "k<add"].map(found), [1, 1, 2]);
});

test("a missed batch is admitted, and asked for once", async () => {
  const { asked, receiver, send } = listening();
  send(1, true, "a");
  send(3, false, "b");
  await send(5, false, "c");
  assert.deepEqual([receiver.gap, asked.length], [true, 1]);
  await send(6, true, "a");
  assert.equal(receiver.gap, false);
});

test("parts are joined, and a lost one is asked for", async () => {
  const { asked, receiver, kernels } = listening();
  const bytes = encoded(packet(launches("a"), {}));
  const part = (part: number) =>
    receiver.receive({ ...about, sequence: 1, whole: true, part, parts: 2 }, [
      part ? bytes.subarray(20) : bytes.subarray(0, 20),
    ]);
  await part(1);
  assert.deepEqual([kernels(), asked.length], [[], 1]);
  part(0);
  await part(1);
  assert.deepEqual(kernels(), ["a"]);
});

test("what the user picked is found again after old rows are dropped", () => {
  const leak: Finding = { kind: "leak", severity: "warning", line: 3, message: "1 GiB", fix: "" };
  const grown = { ...leak, message: "2 GiB" };
  const before = new Trace(packet({ ...launches("a", "b"), allocator: { time_ns: [1, 2, 3] } }));
  const after = new Trace(
    packet({ ...launches("b", "c"), allocator: { time_ns: [2, 3, 4] } }, { findings: [grown] }),
  );
  assert.deepEqual(
    carried({ item: { frame: "launches", row: 1 }, finding: leak, moment: 3 }, before, after),
    { item: { frame: "launches", row: 0 }, finding: grown, moment: 2 },
  );
  assert.deepEqual(
    carried({ item: { frame: "launches", row: 0 }, finding: null, moment: 1 }, before, after),
    { item: null, finding: null, moment: null },
  );
});
