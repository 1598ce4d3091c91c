// Changes what is shown into what was newly made. Nodes stay, and so do focus, scroll, selection and typed text.

const SELECTION_GRACE_MS = 60_000; // for so long, selected text is not updated
let selectedAt = 0;
document.addEventListener("selectionchange", () => (selectedAt = Date.now()));

const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const isFrozen = (node) => Date.now() - selectedAt < SELECTION_GRACE_MS && isSelected(node);
const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);

// Two nodes are the same if they have the same name and `data-key`, and as many such siblings before them.
function byIdentity(parent) {
  const [nodes, seen] = [new Map(), new Map()];
  for (const node of parent.childNodes) {
    const kind = `${node.nodeName} ${node.id || node.dataset?.key || ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    nodes.set(`${seen.get(kind)} ${kind}`, node);
  }
  return nodes;
}

function patchNode(shown, made) {
  if (shown.isEqualNode(made)) return;
  if (shown instanceof Text) {
    if (!isFrozen(shown)) shown.data = made.data;
    return;
  }
  // It is the reader who opens and closes a <details>.
  for (const name of shown.getAttributeNames()) if (name !== "open" && !made.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of made.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  patch(shown, made);
}

// Gives `shown` the children of `made`.
export function patch(shown, made) {
  const [old, wanted] = [byIdentity(shown), byIdentity(made)];
  for (const [identity, node] of old) if (!wanted.has(identity)) node.remove();
  let next = shown.firstChild;
  for (const [identity, node] of wanted) {
    const kept = old.get(identity);
    // A node that is moved loses its focus and selection. So one that has them stays, and the others move.
    while (kept?.isConnected && kept !== next && isInUse(kept)) {
      next = next.nextSibling;
      next.previousSibling.remove();
    }
    if (kept === next) next = next.nextSibling;
    else shown.insertBefore(kept ?? node, next);
    if (kept) patchNode(kept, node);
  }
}
