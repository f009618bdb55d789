/** Calls a function of cudaviz/frontends/lab in a notebook's kernel. */

import type { NotebookPanel } from "@jupyterlab/notebook";

type Answer =
  | { status: "ok"; data: { "text/plain": string } }
  | { status: "error"; ename: string; evalue: string };

/** Returns the text that the function answers with. It waits behind every queued cell. */
export async function call(
  notebook: NotebookPanel,
  module: "commands" | "exporting",
  name: string,
  ...values: (string | boolean)[]
): Promise<string> {
  const load = (name: string) =>
    `__import__("importlib").import_module("cudaviz.frontends.lab.${name}")`;
  // A JSON string is also a Python string.
  const given = JSON.stringify(JSON.stringify(values));
  const expression = `${load("calls")}.Call(${load(module)}.${name}, ${given})`;
  const { answer, error } = JSON.parse(await evaluate(notebook, expression));
  if (error) throw new Error(error);
  return answer;
}

/** An expression leaves no trace in the kernel's history, nor a traceback if it fails. */
async function evaluate(notebook: NotebookPanel, expression: string): Promise<string> {
  const kernel = notebook.sessionContext.session?.kernel;
  if (!kernel) throw new Error("This notebook has no kernel. Start one first.");
  const request = { code: "", silent: true, user_expressions: { answer: expression } };
  const { content } = await kernel.requestExecute(request).done.catch(() => {
    throw new Error("The kernel was restarted or shut down first.");
  });
  // A cell that fails or is interrupted cancels what waits behind it.
  if (content.status.startsWith("abort")) return evaluate(notebook, expression);
  const answer =
    content.status === "ok" && (content.user_expressions?.answer as Answer | undefined);
  if (!answer) throw new Error("cudaviz needs an IPython kernel.");
  if (answer.status === "ok") return answer.data["text/plain"];
  if (answer.ename !== "ModuleNotFoundError") throw new Error(answer.evalue || answer.ename);
  throw new Error(`${answer.evalue}. Install cudaviz where this notebook's kernel runs.`);
}
