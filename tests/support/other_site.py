"""A page on a second loopback port that tries our routes, and a reverse proxy."""

import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from support.browser import open_page

_FETCH = """([url, options]) => fetch(url, options).then(
    (answer) => answer.type == "opaque" ? "hidden" : answer.status, () => "hidden")"""


class _BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<iframe sandbox=allow-scripts srcdoc=blank></iframe>")

    def log_message(self, *arguments):
        pass


@contextmanager
def _serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def other_site():
    """Yields a `fetch` that gives what the page and its frame, whose origin is `null`, learn: a status or "hidden"."""
    with _serving(_BlankPage) as url, open_page(url) as page:
        page.unroute_all()  # While it intercepts requests, Playwright answers preflights itself.
        yield lambda address, **options: [frame.evaluate(_FETCH, [address, options]) for frame in page.frames]


def proxy_to(url):
    """It rewrites Host and adds nothing, as nginx does by default. Plain HTTP carries no Sec-Fetch headers."""

    class Proxy(_BlankPage):
        def do_GET(self):
            headers = {k: v for k, v in self.headers.items() if not k.lower().startswith(("host", "sec-fetch"))}
            upstream = HTTPConnection(urlsplit(url).netloc)
            upstream.request(
                self.command, self.path, self.rfile.read(int(self.headers["Content-Length"] or 0)), headers
            )
            answer = upstream.getresponse()
            self.send_response(answer.status)
            for name, value in answer.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.read())
            upstream.close()

        do_POST = do_OPTIONS = do_GET  # noqa: N815

    return _serving(Proxy)
