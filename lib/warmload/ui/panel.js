function startWarmloadPanel(busySelector) {
    const find = (selector) => document.querySelector(selector);
    const isShown = (element) => Boolean(element?.offsetParent);

    // Shows a long load's progress on whichever tab the user is looking at.
    const corner = find("#warmload_corner") ?? document.createElement("div");
    corner.id = "warmload_corner";
    (find(".gradio-container") ?? document.body).append(corner);

    // Forge's dropdown shows no spinner while its choice is being read.
    let ticksToWatch = 0;
    find(busySelector)?.addEventListener("focusout", () => (ticksToWatch = 4));

    function tick() {
        if (document.hidden) return;
        const panelIsShown = isShown(find("#warmload_panel"));
        const running = find("#warmload_running .warmload-running");
        const isBusy = ticksToWatch-- > 0 || isShown(find(`${busySelector} .progress-text`));
        if (panelIsShown || isBusy || running) find("#warmload_poll")?.click();
        corner.replaceChildren(...(running && !panelIsShown ? [running.cloneNode(true)] : []));
    }

    clearInterval(window.warmloadTimer);
    window.warmloadTimer = setInterval(tick, 700);
    tick();
}
