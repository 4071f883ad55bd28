"""The chat page, in a real browser."""

import json
import re
from pathlib import Path

import httpx
from playwright.sync_api import expect

from minisgl.core.errors import PromptTooLongError
from minisgl.server import page as package
from tests.server.calls import CHAT, frozen, metrics
from tests.server.page.page_backend import DONE, HANG_UP, delta
from tests.servers import wait_until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
SAVED_ANSWERS = """Object.entries(localStorage).filter(([key]) => key.startsWith("minisgl.v1.turn."))
    .map(([, turn]) => JSON.parse(turn).answer).sort()"""
AT_END = "scroller.scrollTop > 0 && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2"
LANDSCAPE = {"width": 640, "height": 320}


def say(page, text):
    """The body that the page sends."""
    page.fill("#draft", text)
    with page.expect_request(f"**{CHAT}") as sent:
        page.press("#draft", "Enter")
    return sent.value.post_data_json


def start(page, backend, text):
    """Sends a message, whose reply the test then feeds."""
    say(page, text)
    return backend.next_request()


def answer(page, backend, text):
    """Answers the next request in full, and returns its messages."""
    body = backend.next_request()
    backend.feed(text, DONE)
    expect(page.locator("[aria-busy=false] .answer").last).to_have_text(text)
    return [message["content"] for message in body["messages"]]


def chat(page, backend, prompt, text):
    say(page, prompt)
    return answer(page, backend, text)


def pasted(page):
    page.fill("#draft", "")
    page.press("#draft", "ControlOrMeta+v")
    return page.input_value("#draft")


def test_the_files_need_no_key_and_the_policy_allows_only_this_server(backend):
    backend.key = "sesame"
    with httpx.Client(base_url=backend.url, trust_env=False) as http:
        home = http.get("")
        policy = home.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
        assert not re.search(r"unsafe|http|\*", policy)
        assert http.get("", headers={"If-None-Match": home.headers["etag"]}).status_code == 304
        assert {http.get(path).status_code for path in re.findall(r'"(page/.+?)"', home.text)} == {200}
        assert {http.get(path).status_code for path in ("page/routes.py", "page/", "metrics")} == {401}


def test_each_library_has_its_licence_and_the_version_that_the_docs_give():
    vendor = Path(package.__file__).parent / "vendor"
    docs = (Path(__file__).parents[3] / "docs/clients.md").read_text(encoding="utf-8")
    pinned = re.findall(r"^copy (\w+) (\S+)@(\S+)", (vendor / "update.sh").read_text(), re.MULTILINE)
    assert {folder for folder, *_ in pinned} == {path.parent.name for path in vendor.glob("*/*")}
    for folder, name, version in pinned:
        [script] = (vendor / folder).glob("*.js")
        assert version in script.read_text(encoding="utf-8")
        assert f"| `{name}` | {version} |" in docs
        assert (vendor / folder / "LICENSE").stat().st_size


def test_a_conversation_has_settings_figures_and_history_and_survives_a_reload(open_page, server):
    page = open_page(server.url)
    expect(page.locator("#load")).to_have_text("0 running · 0 waiting · KV 0 of 256 tokens")
    page.click("#toggle-settings")
    for label, value in {"System prompt": "Be brief", "Temperature": "0", "Max tokens": "8"}.items():
        page.get_by_label(label).fill(value)
    first = say(page, "Hi")
    assert (first["temperature"], first["max_tokens"], "top_p" in first) == (0, 8, False)
    expect(page.locator(".stats")).to_contain_text(re.compile(r"first token \d+ ms.* 8 tokens.*token limit"))
    answer = server.http.post(CHAT, json=first | {"stream": False, "stream_options": None}).json()
    answer = answer["choices"][0]["message"]["content"]
    assert page.evaluate(SAVED_ANSWERS) == [answer]

    page.fill("#draft", "Not sent yet")
    page.reload()
    expect(page.locator("#draft")).to_have_value("Not sent yet")
    history = [(message["role"], message["content"]) for message in say(page, "More")["messages"]]
    assert history == [("system", "Be brief"), ("user", "Hi"), ("assistant", answer), ("user", "More")]
    expect(page.locator(".stats").last).to_contain_text(re.compile(r" [1-9]\d+ of \d+ prompt tokens cached"))

    page.click("#new-chat")
    expect(page.locator("article")).to_have_count(0)
    assert len(say(page, "Again")["messages"]) == 2


def test_stop_aborts_the_request_and_a_refusal_loses_no_text(open_page, server):
    page = open_page(server.url)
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
    expect(page.get_by_role("alert")).to_contain_text("too long for the model, which reads up to 256")
    expect(page.locator("#draft")).to_have_value(too_long)
    expect(page.locator("article")).to_have_count(0)


def test_a_reply_shows_as_it_arrives_and_a_second_click_does_nothing(page, backend):
    def set_clock(now):
        page.evaluate("now => void (performance.now = () => now)", now)

    fox = f"data: {json.dumps(delta(content='🦊'), ensure_ascii=False)}\n\n".encode()
    set_clock(1000)
    page.fill("#draft", "One")
    page.dblclick("#send")
    backend.next_request()
    backend.feed(fox[:-8])  # ends inside the character
    set_clock(1250)
    backend.feed(fox[-8:])
    expect(page.locator("[aria-busy=true] .answer")).to_have_text("🦊")
    set_clock(1750)
    backend.feed({"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 11}}, DONE)
    expect(page.locator(".stats")).to_contain_text("first token 250 ms · 20.0 tokens/s · 11 tokens")

    start(page, backend, "Two")
    backend.feed(fox)
    expect(page.locator(".answer")).to_have_text(["🦊", "🦊"])
    page.fill("#draft", "A draft")
    page.dblclick("#stop", delay=30)
    expect(page.locator(".stats").last).to_contain_text("stopped")
    assert page.locator(".answer").all_text_contents() == ["🦊", "🦊"]
    assert (page.input_value("#draft"), backend.has_request()) == ("A draft", False)


def test_markdown_and_code_show_as_they_stream_and_can_be_copied(page, backend):
    pieces = [
        "# Title\n\n| a | b |\n|-|-:|\n| 1 | 2 |\n\n$5 or $6, 1~2 or 3~4, $HOME/$USER,\nor $x^2$\n",
        "$$\na\n=\n- b\n$$\n\n3. Run:\n   ```python\n   if a < b:",
        "\n       pass",
        "\n   ```\n4. ~~Done~~",
    ]
    start(page, backend, "Show me")
    backend.feed(*pieces[:2])
    expect(page.locator(".answer ol[start='3'] > li pre")).to_have_text("if a < b:")
    assert page.locator(".answer :is(h1, td, .hljs-keyword)").all_text_contents() == ["Title", "1", "2", "if"]
    assert page.text_content(".answer > p") == "$5 or $6, 1~2 or 3~4, $HOME/$USER,or x2"
    assert page.locator("math").count() == 2

    # The block grows between the press and the release, and under a selection.
    page.get_by_label("Copy code").hover()
    page.mouse.down()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('.hljs-keyword'))")
    backend.feed(pieces[2])
    expect(page.locator("pre")).to_contain_text("pass")
    assert page.evaluate("String(getSelection())") == "if"
    page.mouse.up()
    expect(page.get_by_label("Copy code")).to_have_text("Copied")
    assert pasted(page) == "if a < b:\n    pass"

    backend.feed(pieces[3], DONE)
    page.evaluate("delete Navigator.prototype.clipboard")  # as over plain HTTP from another machine
    page.get_by_label("Copy reply").click()
    assert pasted(page) == "".join(pieces)
    streamed = page.inner_text(".answer").replace("Copied", "Copy")
    page.reload()
    assert page.inner_text(".answer") == streamed
    assert page.text_content("li:last-child del") == "Done"


def test_markup_stays_text_images_are_not_fetched_and_reasoning_is_folded(page, backend):
    elsewhere = f"{backend.url}picture.png"
    links = f"![a cat]({elsewhere}) [run](javascript:alert(1)) [here](v1/models)"
    text = f"{MARKUP}{'w' * 200}\n\n<div>\n\n<script>a</script> {links}\n```{MARKUP}\n{MARKUP * 5}\n```"
    start(page, backend, MARKUP)
    backend.feed(delta(reasoning_content=MARKUP), text, {"error": {"message": MARKUP}})
    expect(page.locator(".stats")).to_contain_text("failed")
    expect(page.locator(".reasoning")).to_be_hidden()
    page.click("summary")
    page.click("#toggle-chats")
    for part in (".prompt", ".reasoning", ".answer", "pre", "#error", "#chat-list a"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert "<div><script>a</script> Image: a cat run here" in page.text_content(".answer")
    assert page.locator("body :is(img, b, script)").count() == 0
    assert page.locator(".answer a[href]").evaluate_all("all => all.map(link => link.href)") == [elsewhere]
    assert page.evaluate("scroller.scrollWidth <= innerWidth && document.body.scrollWidth <= innerWidth")
    assert start(page, backend, "More")["messages"][1] == {"role": "assistant", "content": text}


def test_after_an_outage_the_page_is_refreshed_and_retry_and_edit_keep_each_version(page, backend):
    expect(page.locator("#model")).to_have_text("acme/first")
    start(page, backend, "Hi")
    backend.is_up = False
    backend.feed("Half", HANG_UP)
    expect(page.get_by_role("alert")).to_contain_text("closed before the reply ended")
    page.click(".retry")
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    assert page.text_content(".answer") == "Half"
    backend.model, backend.is_up = "acme/second", True
    expect(page.locator("#model")).to_have_text("acme/second")
    expect(page.get_by_role("alert")).to_be_hidden()

    page.dblclick(".retry")
    assert answer(page, backend, "Whole") == ["Hi"]
    assert chat(page, backend, "More", "Yes") == ["Hi", "Whole", "More"]
    backend.refusal = {"message": str(PromptTooLongError.of("messages", 5000, 4096))}
    page.locator(".edit").first.click()
    editor = page.get_by_label("Edit message").first
    editor.fill("Hello")
    editor.press("Enter")
    backend.next_request()
    expect(page.get_by_role("alert")).to_contain_text(
        "message is too long for the model, which reads up to 4,096"
    )
    expect(editor).to_have_value("Hello")
    backend.refusal = None
    editor.press("Enter")
    assert answer(page, backend, "Edited") == ["Hello"]

    assert page.locator(".position").all_text_contents() == ["3 / 3"]
    page.click(".previous")
    assert page.locator(".prompt, .answer").all_text_contents() == ["Hi", "Whole", "More", "Yes"]


def test_numbers_are_sent_as_typed_or_refused(page, backend):
    page.click("#toggle-settings")
    page.get_by_label("Temperature").fill("0,7")
    page.get_by_label("Seed").fill(str(2**64 - 1))
    page.get_by_label("Thinking").select_option("off")
    for label, wrong in [("Max tokens", "1,000"), ("Top p", "1.5"), ("Min p", "0x0")]:
        page.get_by_label(label).fill(wrong)
        page.fill("#draft", "Hi")
        page.press("#draft", "Enter")
        expect(page.get_by_label(label)).to_be_focused()
        assert page.get_by_label(label).evaluate("field => field.validationMessage").startswith("Enter a")
        page.get_by_label(label).fill("")
    body = start(page, backend, "Hi")
    assert (body["temperature"], body["seed"], "max_tokens" in body) == (0.7, 2**64 - 1, False)
    assert body["chat_template_kwargs"] == {"enable_thinking": False}


def test_the_page_follows_a_reply_until_the_reader_scrolls(page, backend):
    def grow(word):
        backend.feed(f"{word}\n\n" * 30)
        expect(page.locator(".answer p").last).to_have_text(word)

    start(page, backend, "Go on")
    grow("one")
    page.fill("#draft", "a\nb\nc\nd")
    page.click("#toggle-settings")
    grow("two")
    page.wait_for_function(f"() => {AT_END}")
    page.set_viewport_size(LANDSCAPE)
    grow("three")
    page.wait_for_function(f"() => {AT_END}")
    assert page.evaluate("scroller.clientHeight") > LANDSCAPE["height"] * 0.4

    page.hover("#scroller")
    page.mouse.wheel(0, -100_000)
    page.wait_for_function("() => scroller.scrollTop === 0")
    grow("four")
    assert page.evaluate("scroller.scrollTop") == 0
    page.click("#latest")
    grow("five")
    page.wait_for_function(f"() => {AT_END}")


def test_past_chats_are_kept_and_two_tabs_lose_nothing(page, open_page, backend):
    chat(page, backend, "Cats", "Purr")
    other = open_page(page.url)
    start(page, backend, "Dogs")
    backend.feed("Wo")
    page.click("#new-chat")
    expect(page.locator("article")).to_have_count(0)
    expect(other.locator(".answer")).to_have_text(["Purr", "Wo"])  # saved while it streams
    backend.feed("of", DONE)
    other.locator(".retry").last.click()
    assert answer(other, backend, "Bark") == ["Cats", "Purr", "Dogs"]
    chat(page, backend, "Fish", "Blub")
    wait_until(lambda: page.evaluate(SAVED_ANSWERS) == ["Bark", "Blub", "Purr", "Woof"], "every turn")

    page.click("#toggle-chats")
    expect(page.locator("#chat-list a")).to_have_text(["Fish", "Cats"])
    page.fill("#search", "woof")
    page.click("#chat-list a")
    expect(page.locator(".answer")).to_have_text(["Purr", "Woof"])

    start(other, backend, "Birds")
    expect(other.locator("article")).to_have_count(3)
    page.click("#toggle-chats")
    page.get_by_label("Delete Cats").click()
    backend.feed("Tweet", DONE)
    expect(other.locator("[aria-busy=false] .answer")).to_have_text(["Purr", "Bark", "Tweet"])
    wait_until(lambda: page.evaluate(SAVED_ANSWERS) == ["Bark", "Blub", "Purr", "Tweet"], "the thread in use")


def test_a_full_store_and_data_of_other_versions_lose_nothing(page, backend):
    foreign = {"minisgl.v2.turn.a": '{"text": "newer"}', "minisgl.v1.turn.damaged": '{"answer": "?"}'}
    turn = {"prompt": "Old", "reasoning": "", "answer": "o" * 1000, "stats": ""}
    unversioned = {"turns": [turn], "draft": "Typed", "settings": [["system", "Be brief"]]}
    page.evaluate("data => void Object.assign(localStorage, data)", foreign)
    page.evaluate("state => sessionStorage.setItem('minisgl', JSON.stringify(state))", unversioned)
    page.reload()
    assert (page.text_content(".prompt"), page.input_value("#draft")) == ("Old", "Typed")

    page.evaluate("""() => {
        for (let size = 2 ** 23; size >= 1; size /= 2) try { localStorage[size] = "x".repeat(size) } catch {}
    }""")
    page.click("#new-chat")
    assert chat(page, backend, "New", "Unsaved") == ["Be brief", "New"]
    expect(page.locator("#unsaved")).to_be_visible()
    page.click("#toggle-chats")
    expect(page.locator("#newer")).to_be_visible()
    with page.expect_download() as download:
        page.click("#download")
    saved = json.loads(download.value.path().read_text())
    assert (saved["version"], [turn["prompt"] for turn in saved["turns"]]) == (1, ["New", "Old"])

    page.get_by_label("Delete Old").click()
    expect(page.locator("#unsaved")).to_be_hidden()
    assert page.evaluate(SAVED_ANSWERS) == ["?", "Unsaved"]
    assert page.evaluate("keys => keys.map(key => localStorage[key])", [*foreign]) == [*foreign.values()]


def test_a_401_asks_for_the_key_until_it_is_right_or_cancelled(open_page, backend):
    backend.key = "sésame"
    page = open_page(backend.url)
    page.get_by_role("dialog").get_by_text("Cancel").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    say(page, "Hi")
    for reason, key in [("needs its API key", "wrong"), ("refused that key", "sésame")]:
        expect(page.get_by_role("dialog")).to_contain_text(reason)
        page.fill("#key", key)
        page.press("#key", "Enter")
    expect(page.locator("#load")).to_contain_text("0 running")
    page.click("#send")
    assert answer(page, backend, "Welcome") == ["Hi"]
    assert "sésame" not in page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
