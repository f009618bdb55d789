/** All that each widget carries: it fetches the viewer from the one library widget. */

import type * as Library from "./library.ts";
import type { Inbox, Model } from "./model.ts";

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
    },
    async render({ model, el }: { model: Model; el: HTMLElement }) {
      const id = model.get<string>("_library").replace("IPY_MODEL_", "");
      page.cudavizLibraries ??= {};
      page.cudavizLibraries[id] ??= load(model, id);
      return (await page.cudavizLibraries[id]).render(model, el, inbox);
    },
  };
};
