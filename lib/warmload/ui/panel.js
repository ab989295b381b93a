function startWarmloadPanel(config) {
    const find = (selector) => document.querySelector(selector);
    const panel = find("#warmload_panel .warmload");
    if (!panel) return setTimeout(startWarmloadPanel, 200, config);
    if (panel.dataset.started) return;
    panel.dataset.started = "true";

    const dropdown = watchWarmloadDropdown(config);
    const query = {role: "checkpoint", search: "", order: "name", descending: false, page: 0, more: 0};
    const digests = {};
    const folds = new Map(); // The loads that the user has opened or closed.
    const isShown = () => Boolean(panel.offsetParent);
    let timer, messageTimer, isPressed, isLost;
    let latestPoll = 0;

    // Shows a long load's progress on whichever tab the user is looking at.
    const corner = Object.assign(document.createElement("div"), {id: "warmload_corner"});
    (find(".gradio-container") ?? document.body).append(corner);

    // Relative to the page, which a proxy may serve below a subpath.
    async function ask(path, body) {
        const response = await fetch(`${location.pathname.replace(/\/*$/, "/")}warmload/v1/panel${path}`, {
            method: body ? "POST" : "GET",
            headers: {"Content-Type": "application/json", "X-Warmload-Page": config.pageKey},
            body: body && JSON.stringify(body),
        }).catch(() => Promise.reject(new Error("The server does not answer.")));
        const answer = await response.json().catch(() => null);
        if (!response.ok) throw new Error(answer?.detail ?? `The server answered ${response.status}.`);
        return answer;
    }

    function tell(words, {isError = false, stays = false} = {}) {
        const message = find("#warmload_message");
        message.textContent = words;
        message.classList.toggle("warmload-notice", isError);
        clearTimeout(messageTimer);
        if (words && !stays) messageTimer = setTimeout(tell, isError ? 20000 : 5000, "");
    }

    function draw(name, [digest, html]) {
        const section = panel.querySelector(`[data-section="${name}"]`);
        const hadFocus = section.contains(document.activeElement);
        const key = document.activeElement?.dataset.key;
        section.innerHTML = html;
        digests[name] = digest;
        for (const fold of section.querySelectorAll("[data-fold]")) fold.open = folds.get(fold.dataset.fold) ?? fold.open;
        if (hadFocus) {
            const keyed = [...section.querySelectorAll("[data-key]")];
            (keyed.find((element) => element.dataset.key === key) ?? keyed.at(-1))?.focus({preventScroll: true});
        }
    }

    function show(answer) {
        // A redraw between the press and the release of a button would swallow the click.
        if (!isPressed) for (const [name, section] of Object.entries(answer.sections)) draw(name, section);
        query.page = answer.page;
        dropdown.show(answer);
        const running = isShown() ? null : panel.querySelector(".warmload-running");
        if (running || corner.firstChild) corner.replaceChildren(...(running ? [running.cloneNode(true)] : []));
    }

    async function poll() {
        clearTimeout(timer);
        const thisPoll = ++latestPoll;
        try {
            if (document.hidden) return;
            const seen = Object.values(digests).join(",");
            const answer = await ask(`?${new URLSearchParams({...query, shown: isShown(), seen})}`);
            if (thisPoll === latestPoll) show(answer);
            if (isLost) tell("");
            isLost = false;
        } catch (error) {
            isLost = true;
            corner.replaceChildren();
            tell(error.message, {isError: true, stays: true});
        } finally {
            const isLively = isShown() || corner.firstChild;
            if (thisPoll === latestPoll) timer = setTimeout(poll, isLost ? 5000 : isLively ? 700 : 1500);
        }
    }

    async function copyReport() {
        const box = Object.assign(find("#warmload_report"), {value: await ask("/report"), hidden: false});
        try {
            await navigator.clipboard.writeText(box.value);
        } catch { // Pages served over plain HTTP from another machine have no clipboard object.
            box.select();
            if (!document.execCommand("copy")) return tell("The browser refused the clipboard. Copy the text by hand.");
        }
        tell("The report is on the clipboard.");
    }

    // The saving is shown first, and nothing is written until the user agrees.
    async function offer(checkpoint) {
        find("#warmload_offer_text").textContent = await ask("/offer", {checkpoint});
        const write = find('#warmload_offer [data-action="write"]');
        write.dataset.subject = JSON.stringify(checkpoint);
        find("#warmload_offer").hidden = false;
        write.focus();
    }

    function closeOffer() {
        find("#warmload_offer").hidden = true;
        find("#warmload_search").focus({preventScroll: true});
    }

    const onModel = (route) => (checkpoint) => ask(`/${route}`, {checkpoint, role: query.role});
    const actions = {
        preload: onModel("preload"),
        pin: onModel("pin"),
        unpin: onModel("unpin"),
        evict: onModel("evict"),
        switch: async (checkpoint) => dropdown.choose(await ask("/choice", {checkpoint})),
        optimise: offer,
        merge: offer,
        write: (checkpoint) => ask("/convert", {checkpoint}).finally(closeOffer),
        dismiss: closeOffer,
        cancel: () => ask("/cancel-conversion", {cancel: true}),
        sort: (order) => Object.assign(query, {order, descending: order === query.order && !query.descending, page: 0}),
        role: (role) => Object.assign(query, {role, order: "name", descending: false, page: 0}),
        turn: (step) => (query.page = Math.max(0, query.page + step)),
        more: () => query.more++,
        report: copyReport,
        async test(folder) {
            tell("Testing the disk. This takes a few seconds.", {stays: true});
            await ask("/test-disk", {folder});
            tell("The disk test is done.");
        },
    };

    panel.addEventListener("click", async (event) => {
        const fold = event.target.closest("summary")?.parentElement;
        if (fold) folds.set(fold.dataset.fold, !fold.open);
        const button = event.target.closest("[data-action]");
        if (!button || button.getAttribute("aria-disabled") === "true") return;
        tell("");
        try {
            await actions[button.dataset.action](JSON.parse(button.dataset.subject));
        } catch (error) {
            tell(error.message, {isError: true});
        }
        poll();
    });
    panel.addEventListener("pointerdown", () => (isPressed = true));
    for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
        window.addEventListener(type, () => (isPressed = false));
    }
    find("#warmload_search").addEventListener("input", (event) => {
        Object.assign(query, {search: event.target.value, page: 0});
        poll();
    });
    document.addEventListener("visibilitychange", poll);
    new IntersectionObserver(poll).observe(panel); // Opening the tab does not wait for the next poll.
    poll();
}
