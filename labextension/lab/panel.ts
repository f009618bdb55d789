/** The side panel, which follows the active notebook's recording. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";
import type { Receiver } from "../viewer/data/receiver.ts";
import { COMMANDS } from "./commands.ts";
import { button, element } from "./dom.ts";
import { icon } from "./icon.ts";
import type { Jumper } from "./jump.ts";
import { type Link, linkOf } from "./link.ts";
import { mount } from "./mount.ts";

export class SidePanel extends Widget {
  readonly #jumper: Jumper;
  readonly #hint = element("p", "cudaviz-hint");
  readonly #body = element("div", "");
  readonly #buttons: Record<"start" | "stop" | "export", HTMLElement>;
  #notebook: NotebookPanel | null = null;
  #link?: Link;
  #unfollow?: () => void;
  #mounted?: { receiver: Receiver; unmount: () => void };

  constructor(commands: JupyterFrontEnd["commands"], notebooks: INotebookTracker, jumper: Jumper) {
    super();
    this.#jumper = jumper;
    this.id = "cudaviz-panel";
    this.title.icon = icon;
    this.title.caption = "cudaviz";
    this.addClass("cudaviz-panel");
    const runs = (label: string, id: string) => button("", label, () => commands.execute(id));
    this.#buttons = {
      start: runs("Start", COMMANDS.start),
      stop: runs("Stop", COMMANDS.stop),
      export: runs("Export…", COMMANDS.export),
    };
    const bar = element(
      "div",
      "cudaviz-bar",
      element("h2", "", "cudaviz"),
      ...Object.values(this.#buttons),
    );
    this.node.append(bar, element("div", "cudaviz-scroll", this.#hint, this.#body));
    notebooks.currentChanged.connect((_, notebook) => this.#follow(notebook));
    // A closed page must not leave the kernel sending for no one.
    window.addEventListener("pagehide", () => this.#follow(null));
    window.addEventListener("pageshow", () => this.#follow(notebooks.currentWidget));
    this.#follow(notebooks.currentWidget);
  }

  protected override onAfterShow(): void {
    this.#draw(true);
  }

  protected override onAfterHide(): void {
    this.#draw(false);
  }

  #follow(notebook: NotebookPanel | null): void {
    this.#unfollow?.();
    const link = notebook ? linkOf(notebook) : undefined;
    if (this.#link && this.#link !== link) this.#link.shown = false;
    this.#notebook = notebook;
    this.#link = link;
    this.#unfollow = link?.subscribe(() => this.#draw(this.isVisible));
    this.#draw(this.isVisible);
  }

  #draw(visible: boolean): void {
    const link = this.#link;
    if (link) link.shown = visible;
    this.#hint.textContent = hint(link, this.#notebook?.title.label);
    this.#buttons.start.hidden = !link || Boolean(link.state.active);
    this.#buttons.stop.hidden = !link?.state.active;
    this.#buttons.export.hidden = !link?.receiver;

    const receiver = visible && !link?.state.paused ? link?.receiver : undefined;
    if (receiver === this.#mounted?.receiver) return;
    this.#mounted?.unmount();
    const jump = this.#jumper.from(this.#notebook ?? undefined);
    this.#mounted = receiver && {
      receiver,
      unmount: mount(this.#body, receiver, { compact: true, jump }),
    };
  }
}

function hint(link?: Link, name?: string): string {
  if (!link) return "Open a notebook to see its GPU memory, streams and findings here.";
  if (link.state.paused) return "Recording. This panel catches up when the kernel is free.";
  if (link.receiver) return "";
  return `${name} is not being recorded. Press Start, or run %load_ext cudaviz in a cell.`;
}
