// What asks before it writes: Optimise and Merge, the budget, and staging.
function dialogsIn(panel, ask) {
    const PAUSE_IN_TYPING_MILLISECONDS = 400;
    const part = (dialog, name) => dialog.querySelector(`[data-part="${name}"]`);
    const paragraphs = (lines) => lines.map((line) => Object.assign(document.createElement("p"), {textContent: line}));

    // Resolves with what the server has said, or with nothing if the user has declined. An error keeps it open.
    function run(dialog, submit) {
        const form = dialog.querySelector("form");
        let result, isBusy;
        part(dialog, "error").textContent = "";
        part(dialog, "cancel").onclick = () => dialog.close();
        form.onsubmit = async (event) => {
            event.preventDefault();
            if (isBusy) return;
            isBusy = true;
            try {
                result = await submit(form.elements);
                if (result) dialog.close();
            } catch (error) {
                part(dialog, "error").textContent = error.message;
            }
            isBusy = false;
        };
        dialog.showModal();
        return new Promise((resolve) => (dialog.onclose = () => resolve(result)));
    }

    function confirm(title, words, agreement, submit) {
        const dialog = panel.querySelector("#warmload_confirm");
        dialog.querySelector("h3").textContent = title;
        part(dialog, "words").textContent = words;
        dialog.querySelector("[type=submit]").textContent = agreement;
        return run(dialog, submit);
    }

    async function convert(checkpoint) {
        const offer = await ask("/offer", {checkpoint});
        return confirm("Write a new file?", offer, "Write the new file", () => ask("/convert", {checkpoint}));
    }

    function unstage(folder) {
        const words = `This removes Warmload's copies from ${folder}. The models themselves stay. A web UI that shares the folder loses its copies too.`;
        return confirm("Stop staging?", words, "Stop and remove the copies", () => ask("/unstage", {remove: true}));
    }

    function budget(proposal) {
        const dialog = panel.querySelector("#warmload_budget");
        dialog.querySelector("input").value = proposal;
        return run(dialog, (fields) => ask("/budget", {budget: fields.budget.value}));
    }

    async function stage() {
        const dialog = panel.querySelector("#warmload_staging");
        const fields = dialog.querySelector("form").elements;
        const typed = () => ({folder: fields.folder.value, limit: fields.limit.value});
        const {proposals, drives, ...start} = await ask("/staging");
        let previewed, timer;

        async function preview() {
            clearTimeout(timer);
            const asked = typed();
            const [lines, error] = await ask("/staging-preview", asked).then((all) => [all], (cause) => [[], cause]);
            if (JSON.stringify(asked) !== JSON.stringify(typed())) return;
            previewed = error ? null : JSON.stringify(asked);
            part(dialog, "preview").replaceChildren(...paragraphs(lines));
            part(dialog, "error").textContent = error?.message ?? "";
        }

        [fields.folder.value, fields.limit.value] = [start.folder, start.limit];
        dialog.querySelector("datalist").replaceChildren(...proposals.map((folder) => new Option(folder)));
        part(dialog, "drives").replaceChildren(...paragraphs(drives));
        part(dialog, "preview").replaceChildren();
        dialog.oninput = () => {
            clearTimeout(timer);
            timer = setTimeout(preview, PAUSE_IN_TYPING_MILLISECONDS);
        };
        // The user agrees only to what has been shown.
        const result = run(dialog, () => (previewed === JSON.stringify(typed()) ? ask("/stage", typed()) : preview()));
        if (start.folder) preview();
        return result;
    }

    return {convert, unstage, budget, stage};
}
