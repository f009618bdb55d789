/** Joins the messages of cudaviz/views/live/publisher.py into a trace that viewers watch. */

import { readPacket } from "./column-codec.ts";
import { Trace } from "./trace.ts";

export interface Message {
  type: "packet";
  sequence: number;
  part: number;
  parts: number;
  whole: boolean;
  live: boolean;
  replay: boolean;
}

type Bytes = Uint8Array<ArrayBuffer>;

/** While packets wait, drawing after each would put the view ever further behind. */
const MS_BETWEEN_DRAWS_IN_A_FLOOD = 250;

export class Receiver {
  trace?: Trace;
  live = false;
  replay = false;
  /** Set while some batch is known to be missing. */
  gap = false;
  error?: string;
  #sequence = 0;
  #parts: Bytes[] = [];
  #queue = Promise.resolve();
  #waiting = 0;
  #toldAt = 0;
  readonly #listeners = new Set<() => void>();
  readonly #requestResync?: () => void;

  /** `requestResync` asks Python for everything again. A busy kernel answers when it is done. */
  constructor(requestResync?: () => void) {
    this.#requestResync = requestResync;
  }

  /** Shows a whole trace, as `encode_trace` makes it. */
  load(bytes: Bytes): Promise<void> {
    return this.#enqueue(bytes, { whole: true, live: false, replay: false }, false);
  }

  receive(message: Message, buffers: (ArrayBuffer | ArrayBufferView)[]): Promise<void> {
    if (message.part === 0) this.#parts = [];
    this.#parts.push(asBytes(buffers[0]));
    if (message.part < message.parts - 1) return this.#queue;
    const parts = this.#parts.splice(0);
    if (parts.length < message.parts) {
      this.#requestResync?.();
      return this.#queue;
    }
    const missed = message.sequence !== this.#sequence + 1;
    this.#sequence = message.sequence;
    return this.#enqueue(join(parts), message, missed);
  }

  /** Ends a live trace whose sender has gone, and notes why. */
  cutOff(sentence: string): Promise<void> {
    this.#queue = this.#queue.then(() => {
      if (!this.live) return;
      this.live = this.gap = false;
      this.trace?.info.caveats.push({ kind: "incomplete", sentence });
      for (const listener of this.#listeners) listener();
    });
    return this.#queue;
  }

  /** Returns what unsubscribes. */
  subscribe(listener: () => void): () => void {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  #enqueue(bytes: Bytes, about: Pick<Message, "whole" | "live" | "replay">, missed: boolean) {
    this.#waiting++;
    this.#queue = this.#queue.then(async () => {
      try {
        const packet = await readPacket(bytes);
        if (about.whole || !this.trace) this.trace = new Trace(packet);
        else this.trace.append(packet);
        if (missed && !about.whole && !this.gap) this.#requestResync?.();
        this.gap = !about.whole && (this.gap || missed);
        this.live = about.live;
        this.replay = about.replay;
        this.error = undefined;
      } catch (error) {
        this.error = `This trace cannot be shown, as its data is damaged or too large (${error}).`;
      }
      const mayWait = performance.now() - this.#toldAt < MS_BETWEEN_DRAWS_IN_A_FLOOD;
      if (--this.#waiting && mayWait) return;
      this.#toldAt = performance.now();
      for (const listener of this.#listeners) listener();
    });
    return this.#queue;
  }
}

function asBytes(buffer: ArrayBuffer | ArrayBufferView): Bytes {
  if (!ArrayBuffer.isView(buffer)) return new Uint8Array(buffer);
  return new Uint8Array(buffer.buffer as ArrayBuffer, buffer.byteOffset, buffer.byteLength);
}

function join(parts: Bytes[]): Bytes {
  if (parts.length === 1) return parts[0];
  const joined = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let at = 0;
  for (const part of parts) {
    joined.set(part, at);
    at += part.length;
  }
  return joined;
}
