/** All that each widget carries: it fetches the viewer from the one library widget. */

import { onKernelGone } from "./kernel.ts";
import type * as Library from "./library.ts";
import type { Inbox, Model } from "./model.ts";
import { renewStill } from "./still.ts";

const page = globalThis as { cudavizLibraries?: Record<string, Promise<typeof Library>> };

async function load(model: Model, id: string): Promise<typeof Library> {
  const source = (await model.widget_manager.get_model(id)).get<string>("source");
  const url = URL.createObjectURL(new Blob([source], { type: "text/javascript" }));
  try {
    return await import(url);
  } finally {
    URL.revokeObjectURL(url);
  }
}

export default () => {
  const inbox: Inbox = { held: [] };
  return {
    initialize({ model }: { model: Model }) {
      model.on("msg:custom", (message, buffers) => {
        if (inbox.deliver) return inbox.deliver(message, buffers);
        if (message.whole && message.part === 0) inbox.held = [];
        inbox.held.push([message, buffers]);
      });
      onKernelGone(model, () => {
        inbox.isKernelGone = true;
        inbox.onKernelGone?.();
      });
      const renew = () => {
        const cells = model.widget_manager.context?.model?.cells;
        if (cells) renewStill(cells, model.get("_still_id"), model.get("_still"));
      };
      model.on("change:_still", renew);
      renew();
    },
    async render({ model, el }: { model: Model; el: HTMLElement }) {
      const id = model.get<string>("_library").replace("IPY_MODEL_", "");
      const key = model.get<number>("_library_checksum");
      page.cudavizLibraries ??= {};
      page.cudavizLibraries[key] ??= load(model, id).catch((error) => {
        // A saved widget may have lost its library, and the next one can bring its own.
        delete page.cudavizLibraries?.[key];
        throw error;
      });
      return (await page.cudavizLibraries[key]).render(model, el, inbox);
    },
  };
};
