// An action's result or error, beside the control that was pressed.
function messagesIn(panel) {
    const GAP = 4;
    const SECONDS_FOR_A_RESULT = 8;
    const message = panel.querySelector("#warmload_message");
    let control, timer;

    function place() {
        if (!message.textContent || !control?.offsetParent) return;
        const box = control.getBoundingClientRect();
        const frame = panel.getBoundingClientRect();
        message.style.left = "0";
        const fitsBelow = box.bottom + GAP + message.offsetHeight <= innerHeight;
        const top = fitsBelow ? box.bottom + GAP : box.top - GAP - message.offsetHeight;
        message.style.top = `${top - frame.top}px`;
        message.style.left = `${Math.max(0, Math.min(box.left - frame.left, frame.width - message.offsetWidth))}px`;
    }

    function clear() {
        clearTimeout(timer);
        message.textContent = "";
    }

    function tell(beside, words, {isError = false, stays = isError} = {}) {
        clear();
        control = beside.isConnected ? beside : document.activeElement;
        message.textContent = words ?? "";
        message.classList.toggle("warmload-notice", isError);
        place();
        if (!stays) timer = setTimeout(clear, SECONDS_FOR_A_RESULT * 1000);
    }

    panel.addEventListener("keydown", (event) => event.key === "Escape" && clear());
    panel.addEventListener("click", (event) => event.detail < 2 && clear());
    window.addEventListener("resize", place);
    return {tell, place};
}
