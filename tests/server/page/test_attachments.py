"""Images in the chat page, in a real browser."""

import base64
import io
import json
import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server.page.test_chat_page import chat
from tests.vision.checkpoints import data_url, file_of, picture, user

A, B = picture(1), picture(2)
PASTE = """(bytes) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png", { type: "image/png" }));
    draft.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true, cancelable: true }));
}"""
STORED_IMAGES = """new Promise((resolve) => (indexedDB.open("minisgl.v1.images").onsuccess = ({ target }) => {
    const request = target.result.transaction("images").objectStore("images").getAll();
    request.onsuccess = () => resolve(request.result);
}))"""


@pytest.fixture
def page(open_page, backend):
    backend.image_limits = {"count": 2, "bytes": 2**24}
    page = open_page(backend.url)
    expect(page.locator("#composer .attach")).to_be_visible()
    return page


def attach(page, data, type="image/png"):
    page.set_input_files("#composer [type=file]", {"name": "a file", "mimeType": type, "buffer": data})


def test_images_are_sent_with_every_turn_and_survive_a_reload(page, backend):
    attach(page, file_of(A))
    page.evaluate(PASTE, [*file_of(B)])
    asked = user(A, B, "Compare")["content"]
    assert chat(page, backend, "Compare", "Alike") == [asked]
    page.reload()
    expect(page.locator(".question img").last).to_have_attribute("src", data_url(B))
    assert chat(page, backend, "Why?", "Dots") == [asked, "Alike", "Why?"]

    page.get_by_role("button", name="Chats").click()
    with page.expect_download() as download:
        page.get_by_text("Download all").click()
    saved = json.loads(download.value.path().read_text())
    assert [saved["images"][id] for id in saved["turns"][0]["images"]] == [data_url(A), data_url(B)]


def test_what_cannot_be_attached_says_why_and_a_removed_image_is_deleted(page, backend):
    attach(page, b"text", "text/plain")
    expect(page.locator("#error")).to_contain_text("is not an image")
    for seed in 3, 4, 5:
        attach(page, file_of(picture(seed)))
    expect(page.locator("#error")).to_contain_text("at most 2")
    page.get_by_label("Remove image 1").click()
    assert chat(page, backend, "", "A picture") == [user(picture(4))["content"]]
    stored = page.evaluate(STORED_IMAGES)
    assert data_url(picture(4)) in stored and data_url(picture(3)) not in stored


def test_a_large_photo_is_scaled_down(page, backend):
    noise = Image.frombytes("L", (3000, 2000), random.Random(0).randbytes(6_000_000))
    attach(page, file_of(noise, "JPEG"), "image/jpeg")
    ((part, _),) = chat(page, backend, "What?", "Noise")
    sent = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
    assert sent.size == (2449, 1632)


def test_a_turn_that_was_saved_without_images_opens_and_a_text_model_takes_none(open_page, backend):
    page = open_page(backend.url)
    turn = dict.fromkeys(["reasoning", "model", "stats", "ending"], "")
    turn |= {"id": "a", "chat": "a", "parent": None, "time": 1, "prompt": "Old", "answer": "Reply"}
    page.evaluate("(turn) => localStorage.setItem('minisgl.v1.turn.a', turn)", json.dumps(turn))
    page.goto(f"{backend.url}#a")
    page.reload()
    assert chat(page, backend, "More", "Yes") == ["Old", "Reply", "More"]
    page.evaluate(PASTE, [*file_of(A)])
    expect(page.locator("#error")).to_contain_text("no model that reads images")
    expect(page.locator("#composer .attach")).to_be_hidden()
