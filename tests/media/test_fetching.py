"""What URLs may be fetched. All servers are mocks on loopback."""

import asyncio
import http.server
import threading
import time
from contextlib import suppress

import pytest

from minisgl.config import Config
from minisgl.core import RequestError
from minisgl.core.images import ImageFile
from minisgl.media import limits
from minisgl.media.fetching import fetch_images, is_public


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"].partition(":")[0], self.path))
        _, kind, *target = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        if kind in ("to", "loop"):
            self.send_header("Location", target[0] if target else "/loop")
        if kind == "announced":
            self.send_header("Content-Length", str(10**12))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(b"x" * 2000 if kind == "large" else b"bytes")
            while kind == "drip":
                time.sleep(0.02)
                self.wfile.write(b"x")

    def log_message(self, *_):
        pass


@pytest.fixture
def origin(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 1000)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(url, domains=None, folder=None):
    config = Config("any", allowed_media_domains=domains, allowed_local_media_path=folder and str(folder))
    return asyncio.run(fetch_images([ImageFile(b"", url=url)], config))[0].data


@pytest.mark.parametrize(
    ("domains", "message"), [(None, "doesn't list"), ("localhost", "doesn't list"), ("*", "private address")]
)
def test_nothing_is_asked_of_a_host_that_is_not_named(origin, domains, message):
    with pytest.raises(RequestError, match=message):
        fetch(origin.url + "/a", domains)
    assert not origin.seen


def test_each_redirect_is_checked(origin):
    other = f"http://localhost:{origin.server_port}/a"
    with pytest.raises(RequestError, match="'localhost' has a private address"):
        fetch(f"{origin.url}/to/{other}", ("127.0.0.1", "*"))
    assert len(origin.seen) == 1
    assert fetch(f"{origin.url}/to/{other}", ("127.0.0.1", "LocalHost")) == b"bytes"
    assert origin.seen[-1] == ("localhost", "/a")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "status 404"),
        ("/loop", "redirects more than 5"),
        ("/large", "an image of more than"),
        ("/announced", "an image of more than"),
        ("/drip", "must all arrive within"),
    ],
)
def test_size_and_time_are_bounded(origin, monkeypatch, path, message):
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.3 if path == "/drip" else 60)
    with pytest.raises(RequestError, match=message):
        fetch(origin.url + path, "127.0.0.1")


@pytest.mark.parametrize(
    "url", ["cat.png", "ftp://127.0.0.1/a", "http://", "http://[", "http://127.0.0.1:99999/"]
)
def test_what_is_no_url_is_refused(url):
    with pytest.raises(RequestError, match="was not fetched"):
        fetch(url, "127.0.0.1")


def test_files_are_read_only_inside_the_folder(origin, tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    (inside := folder / "a cat.png").write_bytes(b"cat")
    (outside := tmp_path / "allowed-not.png").write_bytes(b"dog")
    (folder / "link").symlink_to(outside)
    assert fetch(inside.as_uri(), folder=folder) == b"cat"
    redirect = f"{origin.url}/to/{inside.as_uri()}"
    for url in (
        outside.as_uri(),
        f"file://{folder}/../{outside.name}",
        f"file://{folder}/link",
        folder.as_uri(),
        redirect,
    ):
        with pytest.raises(RequestError, match="was not fetched"):
            fetch(url, "127.0.0.1", folder)
    with pytest.raises(RequestError, match="without --allowed-local-media-path"):
        fetch(inside.as_uri())


def test_which_addresses_are_public():
    """Only text is judged here, and nothing is contacted."""
    private = "127.0.0.1 10.0.0.1 169.254.0.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fe80::1 fd00::1"
    wrapped = "::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::a00:1"
    assert not any(map(is_public, f"{private} {wrapped}".split()))
    assert all(map(is_public, ["1.2.3.4", "2600::1", "::ffff:1.2.3.4"]))
