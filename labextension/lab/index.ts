/** The JupyterLab extension: an adapter that puts the viewer in a side panel and in documents. */

import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker } from "@jupyterlab/notebook";
import { ISettingRegistry } from "@jupyterlab/settingregistry";
import { showCellLines } from "./cell-lines.ts";
import { MarginSetting } from "./cell-margins.ts";
import { addCommands } from "./commands.ts";
import { addTraceFiles } from "./files.ts";
import { Jumper } from "./jump.ts";
import styles from "./lab.css";
import { linkOf } from "./link.ts";
import { SidePanel } from "./panel.ts";
import { followStills } from "./stills.ts";

const ID = "cudaviz:plugin";

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  palette: ICommandPalette | null,
  restorer: ILayoutRestorer | null,
  settings: ISettingRegistry | null,
): void {
  document.head.appendChild(document.createElement("style")).textContent = styles;
  const jumper = new Jumper(app, notebooks);
  jumper.answerWidgets();
  const margin = new MarginSetting();
  settings?.load(ID).then((loaded) => margin.use(loaded, app, palette));
  notebooks.widgetAdded.connect((_, notebook) => {
    showCellLines(notebook, linkOf(notebook), jumper.from(notebook), margin);
    followStills(notebook);
  });
  const panel = new SidePanel(app.commands, notebooks, jumper);
  app.shell.add(panel, "right", { rank: 900, type: "cudaviz" });
  restorer?.add(panel, panel.id);
  addCommands(app, notebooks, panel, palette);
  addTraceFiles(app, jumper, restorer);
}

export default {
  id: ID,
  description: "Follows a notebook's cudaviz recording, and opens trace files.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILayoutRestorer, ISettingRegistry],
  activate,
} satisfies JupyterFrontEndPlugin<void>;
