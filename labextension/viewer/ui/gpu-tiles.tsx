/** A tile for each of several GPUs, with its own peak. Clicking one charts its memory. */

import { gpusOf, ownerOf, owns } from "../data/gpus.ts";
import type { Gpu } from "../data/rows.ts";
import type { Session } from "../session.ts";
import { bytes, percent } from "../units.ts";

export function GpuTiles({ session }: { session: Session }) {
  const { trace, model } = session;
  const seen = model.gpus().flatMap(({ space }) => space.gpu?.owners ?? []);
  const gpus = gpusOf(trace, seen);
  if (gpus.length < 2) return null;
  return (
    <section class="gpus" aria-label="GPUs">
      {gpus.map((gpu) => (
        <Tile key={gpu.name} session={session} gpu={gpu} />
      ))}
    </section>
  );
}

function Tile({ session, gpu: { name, owners, figures } }: { session: Session; gpu: Gpu }) {
  const { trace, model, receiver } = session;
  const memory = model.gpus().find(({ space }) => space.gpu?.name === name);
  const isKnown = figures ? figures.peak_used_bytes !== null : true;
  const reserved = Math.max(memory?.reserved.highest ?? 0, figures?.peak_reserved_bytes ?? 0);
  const [unfollowed, busy] = [figures?.peak_unfollowed_bytes, figures?.busy_share ?? null];
  const details = [
    isKnown && reserved && `${bytes(reserved)} reserved`,
    memory && `${bytes(memory.used.latest)} ${receiver.live ? "now" : "at the end"}`,
    unfollowed && `${bytes(unfollowed)} not followed`,
    trace.whole && busy !== null && `busy ${percent(busy)}`,
  ];
  const wasRefused = trace.rows.ooms.some((oom) => owns(owners, ownerOf(oom)));
  const failure = figures?.failure ?? (wasRefused && "ran out of memory");
  return (
    <button
      type="button"
      aria-pressed={session.memory?.space.gpu?.name === name}
      onClick={() => {
        session.showMemory(model.gpuOf(owners));
        session.seek("charts");
      }}
    >
      <span class="muted">
        {name} {failure && <span class="failure">{failure}</span>}
      </span>
      <b>{isKnown ? `peak ${bytes(memory?.peak ?? 0)}` : "peak unknown"}</b>
      <span class="muted">{details.filter(Boolean).join(" · ")}</span>
    </button>
  );
}
