/** The side panel, which follows the active notebook's recording. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { PathExt } from "@jupyterlab/coreutils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";
import type { Receiver } from "../viewer/data/receiver.ts";
import { COMMANDS } from "./commands.ts";
import { button, element } from "./dom.ts";
import { icon } from "./icon.ts";
import type { Jumper } from "./jump.ts";
import { type Link, linkOf } from "./link.ts";
import { mount } from "./mount.ts";

const NO_NOTEBOOK = "Open a notebook to see its GPU memory, streams and findings here.";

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
    this.#hint.setAttribute("role", "status");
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
    const name = PathExt.basename(this.#notebook?.context.localPath ?? "");
    this.#hint.textContent = link ? hint(link, name) : NO_NOTEBOOK;
    const waiting = [...(link?.waits ?? [])].map(({ command }) => command);
    for (const key of ["start", "stop"] as const) {
      this.#buttons[key].toggleAttribute("disabled", waiting.includes(COMMANDS[key]));
    }
    this.#buttons.start.hidden = link?.loaded === undefined || Boolean(link.state.active);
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

function hint(link: Link, name: string): string {
  const [wait] = link.waits;
  if (wait) return `Waiting for the kernel to ${wait.what}…`;
  if (!link.hasKernel) return `${name} is not connected to a kernel.`;
  if (link.loaded === undefined) {
    return `Waiting for the kernel to say whether ${name} is being recorded…`;
  }
  if (!link.isConnected) return "The kernel is not connected. This panel catches up when it is.";
  if (link.state.paused) return "Waiting for the kernel to send the recording…";
  if (link.receiver) return "";
  const magic = link.loaded ? "%cudaviz on" : "%load_ext cudaviz";
  return `${name} is not being recorded. Press Start, or run ${magic} in a cell.`;
}
