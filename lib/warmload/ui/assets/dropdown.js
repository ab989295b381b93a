// The host's own dropdown: the server's entries and selection, and marks beside them.
function followInDropdown(config) {
    const ECHO_MILLISECONDS = 500;
    const stemOf = (name) => name.replace(/^.*\//, "").replace(/\.[^.]*$/, "");
    const observer = new MutationObserver(markEntries);
    let marks = new Map();
    let dropdown, dropdownId, listVersion, mismatch, mended;
    let updatingUntil = 0;
    let touchedAt = -Infinity;

    // Only an attribute is set, which the style sheet shows, so no value changes.
    function markEntries() {
        for (const entry of dropdown.querySelectorAll("li[aria-label]")) {
            const name = entry.getAttribute("aria-label").replace(/ \[[0-9a-f]{10}\]$/, "").replaceAll("\\", "/");
            if (marks.has(name)) entry.dataset.warmloadMark = marks.get(name);
            else delete entry.dataset.warmloadMark;
        }
    }

    // A choice that is on its way to the server must not be undone, so a mismatch has to last for two polls.
    function showsAnother(chosen) {
        const shown = dropdown.querySelector("input")?.value;
        const earlier = mismatch;
        mismatch = chosen === null || shown === chosen ? null : JSON.stringify([shown, chosen]);
        if (shown === chosen) mended = null;
        return mismatch !== null && mismatch === earlier && mismatch !== mended;
    }

    function update({id, version, chosen}) {
        const button = document.querySelector(`#warmload_relist.warmload-for-${id}`); // Not in a page of another layout.
        if (!button || dropdown.querySelector("li") || performance.now() < updatingUntil) return;
        if (!showsAnother(chosen) && version === listVersion) return;
        [dropdownId, listVersion, mended, updatingUntil] = [id, version, mismatch, Infinity];
        button.click();
    }

    // The host would take our update for the user's choice, and might undo one that an API client has made since.
    function stopEcho(event) {
        const now = performance.now();
        const isOurs = now < updatingUntil && now - touchedAt > ECHO_MILLISECONDS;
        if (isOurs && event.detail?.id === dropdownId && event.detail.event === "change") event.stopPropagation();
    }

    function noteTouch(event) {
        if (dropdown?.contains(event.target)) touchedAt = performance.now();
    }

    document.addEventListener("gradio", stopEcho, true);
    document.addEventListener("warmload-relisted", () => (updatingUntil = performance.now() + ECHO_MILLISECONDS));
    for (const type of ["pointerdown", "keydown"]) document.addEventListener(type, noteTouch, true);

    return {
        show(answer) {
            const named = Object.entries(answer.marks);
            marks = new Map([...named.map(([name, mark]) => [stemOf(name), mark]), ...named]);
            const found = document.querySelector(config.dropdown);
            if (!found) return;
            if (found !== dropdown) observer.observe(found, {subtree: true, childList: true, attributeFilter: ["aria-label"]});
            dropdown = found;
            markEntries();
            if (answer.remark) dropdown.dataset.warmloadRemark = answer.remark;
            else delete dropdown.dataset.warmloadRemark;
            update(answer);
        },
        // An update that was under way has gone with the server.
        reset: () => ([updatingUntil, listVersion] = [0, null]),
    };
}

// The host's Settings page keeps the values that it was loaded with, and Apply would bring them back.
function followInSettings() {
    let known;
    return (values) => {
        for (const [key, value] of Object.entries(values)) {
            const field = document.querySelector(`#setting_${key} :is(input, textarea)`);
            if (!field || !known || known[key] === value) continue;
            field.value = value;
            field.dispatchEvent(new Event("input", {bubbles: true}));
        }
        known = values;
    };
}
