/**
 * The sentence on memory, for a peak that Python has not explained, as in a cell that is still
 * running. Where it names a line, a test holds it equal to the static picture's `Peak.sentence`.
 */

import { Lifetimes, OLDER } from "./data/blocks.ts";
import { memoryFigures } from "./data/figures.ts";
import type { Memory, Model } from "./data/model.ts";
import type { Trace } from "./data/trace.ts";
import { bytes, percent } from "./units.ts";

/** As in the sentence on time. */
const TELLING_SHARE = 0.05;
const LONGEST_QUOTE = 80;

export function peakSentence(model: Model): string | undefined {
  const { trace } = model;
  const { peak_used_bytes: used, peak_host_bytes: host } = memoryFigures(model);
  const unfollowed = trace.hasUnfollowed && trace.summary?.peak_unfollowed_bytes;
  if (used) {
    const gpus = model.gpus();
    const where = gpus.length > 1 ? ` on ${gpus[0].space.gpu?.name}` : "";
    const what = unfollowed ? "The GPU memory that is followed" : "GPU memory";
    return `${what} peaked at ${bytes(used)}${where}${holder(trace, gpus[0], used)}.`;
  }
  if (unfollowed) return `GPU memory that is not followed peaked at ${bytes(unfollowed)}.`;
  if (!host) return undefined;
  const held = holder(trace, model.memory("host"), host);
  return `Memory in ${trace.hostLibraries} peaked at ${bytes(host)}${held}.`;
}

/** The line that held most, unless the peak's blocks were dropped or are yet to be paired. */
function holder(trace: Trace, memory: Memory | undefined, peak: number): string {
  if (memory?.used.highest !== peak) return "";
  const rows = memory.used.rowsAtPeak;
  if (rows > trace.interpreted("allocator")) return "";
  const lifetimes = new Lifetimes(trace, "blocks");
  const [[id, size] = [-1, 0]] = [...lifetimes.bytesByPlace(rows, memory.space)]
    .filter(([id]) => id !== -1)
    .sort((a, b) => b[1] - a[1]);
  if (size < TELLING_SHARE * peak) return "";
  const share = size === peak ? "all" : size / peak >= 0.995 ? "over 99%" : percent(size / peak);
  if (id === OLDER) return `; ${share} of that is older than the recording`;
  const { label, source = "" } = trace.places.byId(id) ?? {};
  const quote = source.length > LONGEST_QUOTE ? `${source.slice(0, LONGEST_QUOTE)}…` : source;
  return `; ${share} of that from ${label}${quote && `, \`${quote}\``}`;
}
