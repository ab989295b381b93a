// Polls the server, draws what has changed, and hands presses to the actions.
function startPanel(config) {
    const panel = document.querySelector("#warmload_panel .warmload");
    if (!panel) return setTimeout(startPanel, 200, config);
    if (panel.dataset.started) return;
    panel.dataset.started = "true";

    const POLL_MILLISECONDS = {lively: 700, quiet: 1500};
    const SECONDS_FOR_AN_ANSWER = 10;
    const REPEATABLE = ["sort", "turn", "more"];
    const ask = connect(config);
    const query = {role: "checkpoint", search: "", order: "name", descending: false, page: 0, more: 0};
    const messages = messagesIn(panel);
    const actions = actionsIn(panel, ask, query, messages);
    const dropdown = followInDropdown(config);
    const showSettings = followInSettings();
    const digests = {};
    const pressed = new WeakSet(); // The buttons whose action is under way.
    const isShown = () => Boolean(panel.offsetParent);
    let timer, whyLost;
    let latestPoll = 0;

    // Progress and failures are seen from whichever tab the user is on.
    const corner = panel.querySelector("#warmload_corner");
    (document.querySelector(".gradio-container") ?? document.body).append(corner);
    const section = (name) => [panel, corner].map((root) => root.querySelector(`[data-section="${name}"]`)).find(Boolean);

    function draw(name, [digest, html]) {
        redraw(section(name), html);
        digests[name] = digest;
    }

    function show(answer) {
        keepingFocus(panel, () => Object.entries(answer.sections).forEach((each) => draw(...each)));
        messages.place();
        query.page = answer.page;
        dropdown.show(answer.dropdown);
        showSettings(answer.settings);
    }

    function showLoss(cause) {
        whyLost = cause;
        if (cause) {
            for (const name of ["running", "conversion"]) draw(name, ["", ""]);
            dropdown.reset();
        }
        const words = cause && isShown() ? `${cause} This page is out of date, and follows again once it is back.` : "";
        if (section("loss").textContent !== words) section("loss").textContent = words;
        panel.classList.toggle("warmload-lost", Boolean(cause));
    }

    async function poll() {
        clearTimeout(timer);
        const thisPoll = ++latestPoll;
        try {
            if (document.hidden) return;
            const parameters = new URLSearchParams({...query, shown: isShown(), seen: Object.values(digests).join(",")});
            const answer = await ask(`?${parameters}`, null, SECONDS_FOR_AN_ANSWER).catch((error) => error);
            if (thisPoll !== latestPoll) return;
            showLoss(answer instanceof Error ? answer.message : null);
            if (!whyLost) show(answer);
        } finally {
            const pace = isShown() || section("running").firstChild ? "lively" : "quiet";
            if (thisPoll === latestPoll) timer = setTimeout(poll, POLL_MILLISECONDS[pace]);
        }
    }

    async function press(event) {
        const button = event.target.closest("[data-action]");
        if (!button) return;
        const {action, subject} = button.dataset;
        const isRepeat = event.detail > 1 || pressed.has(button); // After Pin, the same button is Unpin.
        if (isRepeat && !REPEATABLE.includes(action)) return;
        if (whyLost && action === "dismiss") return draw("alerts", ["", ""]);
        if (button.getAttribute("aria-disabled") === "true") return messages.tell(button, button.title);
        pressed.add(button);
        try {
            messages.tell(button, await actions[action](JSON.parse(subject), button));
        } catch (error) {
            messages.tell(button, error.message, {isError: true});
        }
        await poll(); // Until it is redrawn, a second press would repeat the first.
        pressed.delete(button);
    }

    for (const root of [panel, corner]) root.addEventListener("click", press);
    panel.querySelector("#warmload_search").addEventListener("input", (event) => {
        Object.assign(query, {search: event.target.value, page: 0});
        poll();
    });
    document.addEventListener("visibilitychange", poll);
    new IntersectionObserver(poll).observe(panel); // Opening the tab does not wait for the next poll.
    poll();
}
