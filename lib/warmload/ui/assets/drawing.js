// Redrawing by changing only what differs, so that the focus, a press and an open fold outlive it.
function redraw(section, html) {
    const template = Object.assign(document.createElement("template"), {innerHTML: html});
    matchChildren(section, template.content);
}

function matchChildren(parent, model) {
    const keyOf = (node) => node?.dataset?.key;
    const wantedKeys = new Set([...model.children].map(keyOf));
    const keyed = new Map();
    for (const child of [...parent.children].filter(keyOf)) {
        if (wantedKeys.has(keyOf(child))) keyed.set(keyOf(child), child);
        else child.remove();
    }
    let next = parent.firstChild;
    for (const wanted of [...model.childNodes]) {
        const isAlike = next?.nodeName === wanted.nodeName && !keyOf(next);
        const own = keyOf(wanted) ? keyed.get(keyOf(wanted)) : isAlike && next;
        if (own && own === next) next = next.nextSibling;
        else parent.insertBefore(own || wanted, next);
        if (own) matchNode(own, wanted);
    }
    while (next) {
        const surplus = next;
        next = next.nextSibling;
        surplus.remove();
    }
}

function matchNode(own, wanted) {
    if (own.nodeType === Node.TEXT_NODE) {
        if (own.data !== wanted.data) own.data = wanted.data;
        return;
    }
    for (const name of new Set([...own.getAttributeNames(), ...wanted.getAttributeNames()])) {
        if (name === "open" || own.getAttribute(name) === wanted.getAttribute(name)) continue;
        if (wanted.hasAttribute(name)) own.setAttribute(name, wanted.getAttribute(name));
        else own.removeAttribute(name);
    }
    matchChildren(own, wanted);
}

function isInView(element) {
    const box = element.getBoundingClientRect();
    return box.height > 0 && box.top >= 0 && box.bottom <= innerHeight;
}

// If the focused control goes, the focus passes to a name or a heading nearby, never to another model's button.
function keepingFocus(root, draw) {
    const focused = document.activeElement;
    if (!root.contains(focused)) return draw();
    const wasInView = isInView(focused);
    const row = focused.closest("tbody tr");
    const rowIndex = row?.sectionRowIndex;
    const section = focused.closest("section") ?? root;
    draw();
    const names = row ? [...section.querySelectorAll("tbody th")] : [];
    const name = row?.isConnected ? row.cells[0] : (names[rowIndex] ?? names.at(-1));
    const target = focused.isConnected ? focused : (name ?? section.querySelector("h3"));
    if (target !== document.activeElement) target?.focus({preventScroll: true});
    if (target && wasInView && !isInView(target)) target.scrollIntoView({block: "nearest"});
}
