// The panel's routes, relative to the page, which a proxy may serve below a subpath.
function connect(config) {
    const root = location.pathname.replace(/\/*$/, "/");
    const keyIn = (text) => text.match(/warmload-key-([0-9a-f]+)/)?.[1];
    let pageKey = keyIn(config.pageKey);

    function send(path, body, seconds) {
        return fetch(`${root}warmload/v1/panel${path}`, {
            method: body ? "POST" : "GET",
            headers: {"Content-Type": "application/json", "X-Warmload-Page": pageKey},
            body: body && JSON.stringify(body),
            signal: seconds ? AbortSignal.timeout(seconds * 1000) : null,
        });
    }

    // A restarted server has a new key, which it gives to whoever may load the page.
    async function renewKey() {
        const key = keyIn(await (await fetch(`${root}config`)).text());
        const isNew = Boolean(key) && key !== pageKey;
        pageKey = key ?? pageKey;
        return isNew;
    }

    return async function ask(path, body, seconds) {
        let response;
        try {
            response = await send(path, body, seconds);
            if (response.status === 401 && (await renewKey())) response = await send(path, body, seconds);
        } catch {
            throw new Error("The server does not answer.");
        }
        const answer = await response.json().catch(() => undefined);
        if (!response.ok) throw new Error(answer?.detail ?? `The server answered ${response.status}.`);
        if (answer === undefined) throw new Error("The server does not answer."); // Or a proxy has, in its place.
        return answer;
    };
}
