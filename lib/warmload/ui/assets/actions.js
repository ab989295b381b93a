// What each button does. One that gives text has it shown beside the button.
function actionsIn(panel, ask, query, messages) {
    const dialogs = dialogsIn(panel, ask);
    const onFile = (route, result) => async ({name, role}) => {
        await ask(`/${route}`, {checkpoint: name, role});
        return `${name} ${result}.`;
    };
    const look = (change) => (subject) => void Object.assign(query, change(subject));

    async function copy(value) {
        const box = Object.assign(panel.querySelector("#warmload_report"), {value, hidden: false});
        try {
            await navigator.clipboard.writeText(box.value);
        } catch { // Pages served over plain HTTP from another machine have no clipboard object.
            box.select();
            if (!document.execCommand("copy")) return "The browser refused the clipboard. Copy the text by hand.";
        }
        return "The report is on the clipboard.";
    }

    return {
        switch: ({name}) => ask("/switch", {checkpoint: name}),
        preload: onFile("preload", "is being read into RAM"),
        pin: onFile("pin", "is pinned"),
        unpin: onFile("unpin", "is no longer pinned"),
        evict: onFile("evict", "is evicted"),
        optimise: ({name}) => dialogs.convert(name),
        merge: ({name}) => dialogs.convert(name),
        cancel: () => ask("/cancel-conversion", {cancel: true}),
        budget: dialogs.budget,
        stage: dialogs.stage,
        unstage: dialogs.unstage,
        dismiss: (checkpoint) => ask("/dismiss", {checkpoint}),
        sort: look((order) => ({order, descending: order === query.order && !query.descending, page: 0})),
        role: look((role) => ({role, order: "name", descending: false, page: 0})),
        turn: look((step) => ({page: Math.max(0, query.page + step)})),
        more: look(() => ({more: query.more + 1})),
        report: async () => copy(await ask("/report")),
        check: () => ask("/check", {check: true}),
        cancelCheck: () => ask("/cancel-check", {cancel: true}),
        copyCheck: async () => copy(JSON.stringify(await ask("/check"), null, 2)),
        async test(folder, button) {
            messages.tell(button, "Testing the disk. This takes a few seconds.", {stays: true});
            await ask("/test-disk", {folder});
            return "The disk test is done.";
        },
    };
}
