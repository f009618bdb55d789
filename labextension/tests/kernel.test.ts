import assert from "node:assert/strict";
import { test } from "node:test";
import { onKernelGone } from "../widget/kernel.ts";
import type { Model } from "../widget/model.ts";

/** For each message, given as its type and signer, whether the widget was told of the end. */
function told(...messages: string[]): boolean[] {
  let hear = (_sender: unknown, _message: unknown) => {};
  let wasTold = false;
  const kernel = { iopubMessage: { connect: (slot: typeof hear) => (hear = slot) } };
  onKernelGone({ widget_manager: { kernel } } as unknown as Model, () => (wasTold = true));
  return messages.map((message) => {
    const [msg_type, session] = message.split(" ");
    wasTold = false;
    hear(kernel, { header: { msg_type, session } });
    return wasTold;
  });
}

test("a kernel's last word ends a view, and so does each batch that it still sends", () => {
  assert.deepEqual(told("comm_msg a", "shutdown_reply a", "comm_msg a"), [false, true, true]);
});

test("a kernel that left no word has gone when another signs", () => {
  assert.deepEqual(told("comm_msg a", "stream b", "status a", "status b"), [
    false,
    false,
    false,
    true,
  ]);
});
