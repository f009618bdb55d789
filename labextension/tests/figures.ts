/** Prints what the viewer works out from the packets in these files. tests/views compares it. */

import { readFileSync } from "node:fs";
import { Lifetimes } from "../viewer/data/blocks.ts";
import { readPacket } from "../viewer/data/column-codec.ts";
import { keyFigures } from "../viewer/data/figures.ts";
import { Model } from "../viewer/data/model.ts";
import { costsOfLines } from "../viewer/data/source.ts";
import { timeByStack } from "../viewer/data/time.ts";
import { byKernel, byLine } from "../viewer/data/totals.ts";
import { type Span, Trace } from "../viewer/data/trace.ts";
import { peakSentence } from "../viewer/peak.ts";
import { bytes, duration, percent } from "../viewer/units.ts";

interface Question {
  /** A whole trace, then any batches. */
  packets: string[];
  span: Span | null;
  numbers: number[];
}

const { packets, span, numbers }: Question = JSON.parse(process.argv[2]);
const [first, ...batches] = await Promise.all(
  packets.map((path) => readPacket(readFileSync(path))),
);
const trace = new Trace(first);
const model = new Model(trace);
for (const batch of batches) {
  keyFigures(model);
  trace.append(batch);
}

const memory = model.gpus()[0];
const peakRows = memory?.used.rowsAtPeak ?? 0;
const blocks = memory ? new Lifetimes(trace, "blocks").liveAfter(peakRows, memory.space) : [];
const lineOf = (place: number) => [trace.places.byId(place)?.file, trace.places.byId(place)?.line];
console.log(
  JSON.stringify({
    summary: keyFigures(model),
    duration: trace.duration,
    peak: peakSentence(model),
    caveats: trace.info.caveats.map(({ kind }) => kind),
    percents: numbers.map((number) => percent(number / 1000)),
    spaces: model.spaces.all().map(({ key, label }) => [label, model.memory(key)?.used.highest]),
    kernels: byKernel(trace, span),
    lines: byLine(trace, span).map((total) => ({ ...total, place: lineOf(total.place) })),
    source: [...costsOfLines(trace, span, model.fullest).files].flatMap(([file, lines]) =>
      [...lines].map(([line, cost]) => ({ file, line, ...cost })),
    ),
    time: timeByStack(trace, "duration_ns", span),
    blocks: blocks.map((block) => [block.bytes, block.addr, ...lineOf(block.place)]),
    bands: [...(memory?.bands.at(memory.used.peak) ?? [])],
    bandPlaces: memory?.bands.places.map((place) => place >= 0 && lineOf(place)),
    gpus: model.gpus().map(({ space, used, libraries }) => {
      const shares = libraries.sharesAfter(used.rowsAtPeak);
      return {
        name: space.gpu?.name,
        peak: used.highest,
        libraries: libraries.shown.map((each, at) => [libraries.name(each), shares[at]]),
        unfollowed: libraries.unfollowed(0, trace.frame("allocator").length),
      };
    }),
    units: numbers.map((number) => [bytes(number), duration(number)]),
  }),
);
