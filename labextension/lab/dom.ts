/** Builds elements. Strings among the children stay text. */

export function element(tag: string, className: string, ...children: (Node | string)[]) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

export function button(className: string, label: string, press: () => void): HTMLElement {
  const made = element("button", className, label);
  made.setAttribute("type", "button");
  made.addEventListener("click", press);
  return made;
}
