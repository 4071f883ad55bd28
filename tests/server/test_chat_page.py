"""The chat page, in a real browser."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.calls import CHAT, frozen, metrics
from tests.servers import wait_until

MARKUP = "<img src=x onerror=alert(1)><b>&amp;</b>"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH; on Debian, `apt-get install chromium`")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(viewport={"width": 360, "height": 640})


@pytest.fixture
def page(context, server):
    """It must throw nothing, break no rule of its policy, and ask no other host."""
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
    page.goto(server.url)
    yield page
    page.close()
    assert faults == []


def say(page, text):
    """The body that the page sends."""
    page.fill("#draft", text)
    with page.expect_request(f"**{CHAT}") as sent:
        page.press("#draft", "Enter")
    return sent.value.post_data_json


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def reply_with(page, *events, end="data: [DONE]\n\n"):
    body = ": keep-alive\n\n" + "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=body), times=1)


def test_the_policy_allows_only_the_page_and_its_server(server):
    policy = server.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
    assert not re.search(r"unsafe|http|\*", policy)


def test_a_conversation_has_settings_figures_and_history_and_survives_a_reload(page, server):
    expect(page.locator("#load")).to_have_text("0 running · 0 waiting · KV 0 of 256 tokens")
    page.click("#toggle")
    for label, value in {"System prompt": "Be brief", "Temperature": "0", "Max tokens": "8"}.items():
        page.get_by_label(label).fill(value)
    first = say(page, "Hi")
    assert (first["temperature"], first["max_tokens"], "top_p" in first) == (0, 8, False)
    expect(page.locator(".stats")).to_contain_text(re.compile(r"first token \d+ ms.* 8 tokens.*token limit"))
    answer = server.http.post(CHAT, json=first | {"stream": False, "stream_options": None}).json()
    answer = answer["choices"][0]["message"]["content"]
    assert page.text_content(".answer") == answer

    page.fill("#draft", "Not sent yet")
    page.reload()
    expect(page.locator("#draft")).to_have_value("Not sent yet")
    history = [(message["role"], message["content"]) for message in say(page, "More")["messages"]]
    assert history == [("system", "Be brief"), ("user", "Hi"), ("assistant", answer), ("user", "More")]
    expect(page.locator(".stats").last).to_contain_text(re.compile(r" [1-9]\d+ of \d+ prompt tokens cached"))

    page.click("#reset")
    expect(page.locator("article")).to_have_count(0)
    assert len(say(page, "Again")["messages"]) == 2


def test_stop_aborts_the_request_and_a_refusal_loses_no_text(page, server):
    disconnected = 'minisgl_requests_total{outcome="disconnected"}'
    before = metrics(server)[disconnected]
    with frozen(server.children("worker")):
        with page.expect_response(f"**{CHAT}"):
            say(page, "Hi")
        page.fill("#draft", "Typed since")
        page.click("#stop")
        wait_until(lambda: metrics(server)[disconnected] == before + 1, "the abort")
    expect(page.locator("#draft")).to_have_value("Hi\n\nTyped since")
    expect(page.get_by_role("alert")).to_be_hidden()

    say(page, too_long := "word " * 100)
    expect(page.get_by_role("alert")).to_contain_text("256")
    expect(page.locator("#draft")).to_have_value(too_long)
    expect(page.locator("article")).to_have_count(0)


def test_a_reply_shows_as_it_arrives_and_stop_keeps_it(page):
    # A route's mock arrives whole, so this stream is fed by hand, with a clock of its own.
    page.evaluate("""() => {
        const real = fetch;
        window.fetch = async (path, options) => !options.body ? real(path, options) : new Response(
            new ReadableStream({start(stream) {
                window.feed = (bytes, now) => {
                    performance.now = () => now;
                    stream.enqueue(new Uint8Array(bytes));
                };
                options.signal.onabort = () => stream.error(options.signal.reason);
            }}));
        performance.now = () => 1000;
    }""")

    def feed(data, now):
        page.evaluate("([bytes, now]) => feed(bytes, now)", [list(data), now])

    fox = f"data: {json.dumps(delta(content='🦊'), ensure_ascii=False)}\n\n".encode()
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 11}}
    page.fill("#draft", "One")
    page.click("#send")
    feed(fox[:-8], 1100)  # ends inside the character
    feed(fox[-8:], 1250)
    expect(page.locator(".answer")).to_have_text("🦊")
    feed(f"data: {json.dumps(usage)}\n\ndata: [DONE]\n\n".encode(), 1750)
    expect(page.locator(".stats")).to_contain_text("first token 250 ms · 20.0 tokens/s · 11 tokens")

    page.fill("#draft", "Two")
    page.click("#send")
    feed(fox, 2000)
    page.click("#stop")
    expect(page.locator(".stats").last).to_contain_text("stopped")
    expect(page.locator(".answer")).to_have_text(["🦊", "🦊"])


def test_reasoning_is_folded_markup_stays_text_and_a_broken_stream_says_so(page):
    answer = f"{MARKUP}{'w' * 200}\n```html\n{MARKUP * 5}\n```"
    reply_with(page, delta(reasoning_content=MARKUP), delta(content=answer), {"error": {"message": MARKUP}})
    say(page, MARKUP)
    expect(page.locator(".stats")).to_contain_text("failed")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.click("summary")
    expect(page.locator(".reasoning")).to_be_visible()
    for part in (".prompt", ".reasoning", ".answer", "pre", "#error"):
        assert page.text_content(part).startswith(MARKUP)
    assert page.locator("img, b").count() == 0
    assert page.evaluate("log.scrollWidth <= innerWidth && document.body.scrollWidth <= innerWidth")

    reply_with(page, delta(content="Half"), end="")
    assert say(page, "More")["messages"][1] == {"role": "assistant", "content": answer}
    expect(page.get_by_role("alert")).to_contain_text("closed before the reply ended")
    expect(page.locator(".answer").last).to_have_text("Half")


def test_a_401_asks_for_the_key_until_it_is_right(page):
    def guard(route):
        if route.request.headers.get("authorization") == "Bearer sesame":
            route.fallback()
        else:
            route.fulfill(status=401, json={"error": {"message": "the API key is missing or wrong"}})

    reply_with(page, delta(content="Welcome"))
    page.fill("#draft", "Hi")
    page.route(re.compile("/v1/|/metrics"), guard)
    page.reload()
    for reason, key in [("needs its API key", "wrong"), ("refused that key", "sesame")]:
        expect(page.get_by_role("dialog")).to_contain_text(reason)
        page.fill("#key", key)
        page.press("#key", "Enter")
    expect(page.locator("#load")).to_contain_text("0 running")
    page.click("#send")
    expect(page.locator(".stats")).to_contain_text("first token")
    assert page.text_content(".answer") == "Welcome"
    assert "sesame" not in page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
