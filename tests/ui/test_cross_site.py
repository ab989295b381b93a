"""Who may use the routes, by the headers that browsers and proxies send."""

import json

import httpx
import pytest
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from support.files import noise, write
from support.other_site import other_site
from support.standalone import serving, standalone

from warmload.ui.cross_site import AllowedOrigins, refuse_other_sites
from warmload.ui.login import PAGE_KEY
from warmload.ui.routes import PREFIX, add_routes

NAME = "a.safetensors"
LOCAL, LAN, OTHER = "http://127.0.0.1:7860", "http://192.168.1.5:7860", "https://other.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-forwarded-host"}
OURS = {
    "curl": {},
    "curl by an alias": {"Host": "alias.example:7860"},
    "the address bar": {"Sec-Fetch-Site": "none"},
    "the page": {"Sec-Fetch-Site": "same-origin", "Origin": LOCAL},
    "the page over a LAN": {"Host": "192.168.1.5:7860", "Origin": LAN, "Referer": f"{LAN}/?__theme=dark"},
    "the page over IPv6": {"Host": "[::1]:7860", "Origin": "http://[::1]:7860"},
    "a machine's name": {"Host": "pc.local:7860", "Origin": "http://pc.local:7860"},
    "a share link or HTTPS proxy": {"Sec-Fetch-Site": "same-origin", "Origin": "https://share.example"},
    "a proxy that keeps Host": {"Host": "sd.example:80", "Origin": "http://sd.example"},
    "proxies that forward it": {"X-Forwarded-Host": "sd.example:81, inner", "Origin": "http://sd.example:81"},
    "the page behind a proxy that drops it": {"Origin": "http://sd.example", "X-Warmload-Page": PAGE_KEY},
}
OTHERS = {
    "another site": {"Sec-Fetch-Site": "cross-site", "Origin": OTHER},
    "its image or link": {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    "another port": {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:8000"},
    "forged": {"Sec-Fetch-Site": "cross-site", "Origin": OTHER, "X-Forwarded-Host": "other.example"},
    "over a LAN": {"Host": "192.168.1.5:7860", "Origin": OTHER, "X-Warmload-Page": "guess"},
    "its image over a LAN": {"Host": "192.168.1.5:7860", "Referer": f"{OTHER}/"},
    "another port over a LAN": {"Host": "192.168.1.5:7860", "Origin": "http://192.168.1.5:8000"},
    "a sandbox": {"Origin": "null", "X-Warmload-Page": PAGE_KEY},
    "a malformed origin": {"Origin": "["},
    "rebinding": {"Host": "other.example:7860", "Origin": "http://other.example:7860", "X-Warmload-Page": PAGE_KEY},
    "rebinding, to read": {"Host": "other.example:7860", "User-Agent": "Mozilla/5.0"},
}


@pytest.fixture(scope="module")
def manager(tmp_path_factory):
    write((models := tmp_path_factory.mktemp("models")) / NAME, {"w": noise(4)})
    with standalone(models) as host:
        yield host.manager


def client_of(manager, origins=None, *, is_running=True, root_path=""):
    """A host that lets every origin in, as Gradio does."""
    app = FastAPI()
    app.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])
    client = TestClient(app, base_url=LOCAL, root_path=root_path)
    if is_running:
        client.get("/")
    add_routes(app, manager, [], origins)
    return client


def statuses(client, headers, root_path=""):
    return {
        client.get(f"{root_path}{PREFIX}/models", headers=headers).status_code,
        client.post(f"{root_path}{PREFIX}/panel/evict", json={"checkpoint": NAME}, headers=headers).status_code,
    }


@pytest.mark.parametrize("root_path", ["", "/sub"])
@pytest.mark.parametrize("is_running", [False, True])
def test_only_other_sites_are_refused(manager, is_running, root_path):
    client = client_of(manager, is_running=is_running, root_path=root_path)
    found = {case: statuses(client, headers) for case, headers in (OURS | OTHERS).items()}
    assert found == {case: {200} for case in OURS} | {case: {403} for case in OTHERS}
    assert statuses(client, OTHERS["another site"], root_path) == {403}
    assert client.options(f"{PREFIX}/pin", headers=PREFLIGHT | {"Origin": OTHER}).status_code == 403
    assert client.get("/openapi.json", headers=OTHERS["another site"]).status_code == 200  # The host's own.


@pytest.mark.parametrize(
    ("origins", "status"),
    [
        (AllowedOrigins(f"https://a.example,{OTHER}"), 200),
        (AllowedOrigins("*"), 200),
        (AllowedOrigins(None, r"https://.*\.example"), 200),
        (AllowedOrigins(f"{OTHER}:8000", "https://other"), 403),
    ],
)
def test_an_origin_that_the_user_allowed_gets_in(manager, origins, status):
    client = client_of(manager, origins)
    assert statuses(client, OTHERS["another site"]) == {status}
    assert client.options(f"{PREFIX}/pin", headers=PREFLIGHT | {"Origin": OTHER}).status_code == status


def test_another_site_gets_no_websocket():
    async def accept(websocket):
        await websocket.accept()
        await websocket.send_text("joined")
        await websocket.close()

    (app := FastAPI()).router.add_websocket_route("/queue/join", accept)
    refuse_other_sites(app, "/", AllowedOrigins())
    with TestClient(app).websocket_connect("/queue/join", headers={"Origin": "http://testserver"}) as socket:
        assert socket.receive_text() == "joined"
    with (
        pytest.raises(WebSocketDisconnect),
        TestClient(app).websocket_connect("/queue/join", headers={"Origin": OTHER}),
    ):
        pass


@pytest.mark.browser
def test_another_site_can_link_to_warmload_ui_but_not_switch_or_pin(tmp_path):
    (models := tmp_path / "models").mkdir()
    write(models / NAME, {"w": noise(4)})
    with serving(tmp_path, "--models", str(models)) as url, httpx.Client(base_url=url, trust_env=False) as client:
        prefix = client.get("/config", timeout=60).json().get("api_prefix")
        switch = f"{prefix}/call/switch" if prefix else "/run/switch"  # Gradio 3 has only the latter.
        with other_site() as fetch:
            post = {"method": "POST", "headers": {"Content-Type": "application/json"}}
            seen = fetch(url + switch, body=json.dumps({"data": [NAME]}), **post)
            seen += fetch(f"{url}{PREFIX}/pin", body=json.dumps({"checkpoint": NAME}), **post) + fetch(f"{url}/config")
        assert seen == ["hidden"] * 6
        assert [(row["state"], row["pinned"]) for row in client.get(f"{PREFIX}/models").json()] == [("cold", False)]
        assert client.get("/", headers=OTHERS["its image or link"], timeout=60).status_code == 200
        assert client.post(switch, json={"data": [NAME]}, timeout=60).status_code == 200
