// Creates elements and patches the DOM. Strings always become text nodes, so names can't inject markup.

const SVG_TAGS = new Set(["svg", "g", "path", "circle", "line", "text", "title", "polygon"]);

export const findElement = (selector) => document.querySelector(selector);

/** Returns a new `tag` element. Attributes and children that are null, undefined or false are omitted. */
export function createElement(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (isPresent(value)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Replaces the children of `parent`, reusing nodes so that focus, scroll position and clicks are preserved. */
export function renderChildren(parent, ...children) {
  patchChildren(parent, createElement("div", {}, children));
}

function patchChildren(current, updated) {
  const updatedNodes = [...updated.childNodes];
  const currentNodes = [...current.childNodes];
  currentNodes.slice(updatedNodes.length).forEach((node) => node.remove());
  updatedNodes.forEach((node, index) =>
    index < currentNodes.length ? patchNode(currentNodes[index], node) : current.append(node),
  );
}

function patchNode(current, updated) {
  if (current.isEqualNode(updated)) return;
  // Replace an element whose data-agent changed, so that a click in progress can't target the wrong agent.
  if (current.nodeName !== updated.nodeName || current.dataset?.agent !== updated.dataset?.agent)
    return current.replaceWith(updated);
  if (current.nodeType === Node.TEXT_NODE) return void (current.data = updated.data);
  for (const name of current.getAttributeNames()) if (!updated.hasAttribute(name)) current.removeAttribute(name);
  for (const { name, value } of updated.attributes)
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  patchChildren(current, updated);
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;
