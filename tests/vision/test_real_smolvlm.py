"""SmolVLM-256M on its real weights gives transformers' tokens, through the SDKs and the chat page."""

import importlib
import os
import shutil

import anthropic
import openai
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tests.servers import Server
from tests.vision.checkpoints import data_url, file_of, user

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

MODEL = os.environ.get("MINISGL_SMOLVLM", "HuggingFaceTB/SmolVLM-256M-Instruct")
CIRCLE, WORD = Image.new("RGB", (640, 200), "white"), Image.new("RGB", (600, 140), "white")
ImageDraw.Draw(CIRCLE).ellipse((200, 20, 380, 180), fill="red")
ImageDraw.Draw(WORD).text((90, 10), "HELLO", fill="black", font=ImageFont.load_default(110))
CASES = {
    "red": (CIRCLE, "What is in this picture?"),
    "hello": ("Read this.", WORD),
    "": (WORD, CIRCLE, "Describe both pictures."),
}
MAX_TOKENS = 24


@pytest.fixture(scope="module")
def expected():
    module = importlib.import_module("transformers.models.idefics3.image_processing_pil_idefics3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    images = module.Idefics3ImageProcessorPil.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(images, tokenizer, 64, tokenizer.chat_template)
    model, answers = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32), {}
    for word, parts in CASES.items():
        content = [
            {"type": "text", "text": one} if isinstance(one, str) else {"type": "image", "image": one}
            for one in parts
        ]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)[
            0, len(prompt) :
        ].tolist()
        answers[word] = prompt, output, tokenizer.decode(output, skip_special_tokens=True)
        assert word in answers[word][2].lower()
    return answers


@pytest.fixture(scope="module")
def server():
    flags = "--dtype", "float32", "--num-pages", 8192
    with Server(MODEL, *flags, "--override-generation-config", '{"temperature": 0}') as server:
        yield server


@pytest.mark.parametrize("word", CASES)
def test_the_openai_sdk(server, expected, word):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    reply = client.chat.completions.create(
        model="any",
        messages=[user(*CASES[word])],
        max_tokens=MAX_TOKENS,
        extra_body={"return_token_ids": True},
    )
    assert (reply.prompt_token_ids, reply.choices[0].token_ids) == expected[word][:2]


def test_the_anthropic_sdk(server, expected):
    image, question = CASES["red"]
    source = {"type": "base64", "media_type": "image/png", "data": data_url(image).partition(",")[2]}
    content = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model="any", messages=[{"role": "user", "content": content}], max_tokens=MAX_TOKENS
    )
    assert message.content[0].text == expected["red"][2]


def test_the_chat_page(server, expected):
    image, question = CASES["red"]
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(server.url)
        expect(page.locator("#composer .attach")).to_be_visible()
        page.set_input_files(
            "#composer [type=file]", {"name": "a.png", "mimeType": "image/png", "buffer": file_of(image)}
        )
        page.fill("#draft", question)
        page.press("#draft", "Enter")
        expect(page.locator("[aria-busy=false] .answer")).to_have_text(
            expected["red"][2].strip(), timeout=120_000
        )
