import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.page.page_backend import PHONE, Backend


@pytest.fixture(scope="module")
def context():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH; on Debian, `apt-get install chromium`")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_context(viewport=PHONE, locale="en-US")


@pytest.fixture(scope="module")
def shared_backend():
    with Backend() as backend:
        yield backend


@pytest.fixture
def backend(shared_backend):
    shared_backend.reset()
    return shared_backend


@pytest.fixture
def open_page(context):
    """Opens a tab. It must throw nothing, break no rule of its policy, and ask no other address."""
    faults, emptied = [], "if (!sessionStorage.used) localStorage.clear(); sessionStorage.used = 1"

    def open_page(url):
        page, root = context.new_page(), url.partition("#")[0]
        if len(context.pages) == 1:
            page.add_init_script(emptied)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(root) or faults.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        return page

    yield open_page
    for page in context.pages:
        page.close()
    assert faults == []


@pytest.fixture
def page(open_page, backend):
    return open_page(backend.url)
