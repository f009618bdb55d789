/** The key figures: Python's summary, with the batches since then added. */

import type { Memory, Model } from "./model.ts";
import type { KeyFigures } from "./rows.ts";

/** Unknown figures are null. Each of memory is that of the GPU with most. */
export function keyFigures(model: Model): KeyFigures {
  const { trace } = model;
  const { summary } = trace;
  const { gpu_activity } = trace.info.lacks;
  const [launches, copies] = [trace.frame("launches"), trace.frame("copies")];
  const [starts, ends] = [launches.wide("start_ns"), launches.wide("end_ns")];
  const added = { launches: 0, kernel_ns: 0, copies: 0, copy_bytes: 0 };
  for (let row = trace.interpreted("launches"); row < launches.length; row++) {
    added.launches++;
    added.kernel_ns += ends[row] - starts[row] || 0;
  }
  for (let row = trace.interpreted("copies"); row < copies.length; row++) {
    if (copies.text("kind", row) === "memset") continue;
    added.copies++;
    added.copy_bytes += copies.value("bytes", row) ?? 0;
  }
  const work = (name: keyof typeof added) =>
    gpu_activity || summary?.[name] === null ? null : (summary?.[name] ?? 0) + added[name];
  return {
    launches: work("launches"),
    kernel_ns: work("kernel_ns"),
    copies: work("copies"),
    copy_bytes: work("copy_bytes"),
    // A union cannot be added to.
    busy_ns: added.launches || added.copies ? null : (summary?.busy_ns ?? null),
    ...memoryFigures(model),
  };
}

export function memoryFigures(model: Model) {
  const { trace } = model;
  const [{ summary }, { lacks }] = [trace, trace.info];
  const { host_memory } = lacks;
  const [gpus, host] = [model.gpus(), model.memory("host")];
  const most = (figure: (gpu: Memory) => number) => Math.max(0, ...gpus.map(figure));
  const device_memory = lacks.device_memory || (trace.hasUnfollowed && !gpus.length);
  const peak = (name: keyof KeyFigures, seen = 0) => Math.max(summary?.[name] ?? 0, seen);
  const used = peak(
    "peak_used_bytes",
    most((gpu) => gpu.used.highest),
  );
  const reserved = peak(
    "peak_reserved_bytes",
    most((gpu) => gpu.reserved.highest),
  );
  return {
    peak_used_bytes: device_memory ? null : used,
    final_used_bytes: device_memory ? null : most((gpu) => gpu.used.latest),
    peak_reserved_bytes: device_memory || (used && !reserved) ? null : reserved,
    peak_host_bytes: host_memory ? null : peak("peak_host_bytes", host?.used.highest),
    final_host_bytes: host_memory ? null : (host?.used.latest ?? 0),
  };
}
