"""Images on each protocol, through the SDKs."""

import json

import anthropic
import openai
import pytest

from benchmarks.features import images
from tests.servers import Server
from tests.vision.checkpoints import IMAGE_TOKEN, data_url, file_of, picture, user

A, B = picture(1), picture(2)
GREEDY = {"model": "any", "temperature": 0}
BLOCK = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": data_url(A).partition(",")[2]},
}


@pytest.fixture(scope="module")
def server(vision_checkpoint, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("media")).joinpath("a.png").write_bytes(file_of(A))
    flags = ["--dtype", "float32", "--num-pages", 1024, "--max-prefill-length", 16, "--graph", 4]
    flags += ["--limit-mm-per-prompt", '{"image": 3, "video": 0}', "--allowed-local-media-path", folder]
    with Server(vision_checkpoint("qwen3_vl"), *flags) as server:
        server.file_url = (folder / "a.png").as_uri()
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        yield server


def chat(server, *messages, **fields):
    return server.openai.chat.completions.create(messages=messages, **GREEDY | {"max_tokens": 12} | fields)


def test_all_protocols_give_one_answer_from_one_cached_prompt(server):
    first = chat(server, user(A, "What is it?"))
    text, count = first.choices[0].message.content, first.usage.prompt_tokens
    assert chat(server, user(B, "What is it?")).choices[0].message.content != text

    turns = [{"role": "user", "content": [BLOCK, {"type": "text", "text": "What is it?"}]}]
    message = server.anthropic.messages.create(messages=turns, max_tokens=12, model="any", extra_body=GREEDY)
    assert message.content[0].text == text and message.usage.cache_read_input_tokens >= count - 16
    assert server.anthropic.messages.count_tokens(model="any", messages=turns).input_tokens == count

    parts = [
        {"type": "input_image", "image_url": server.file_url},
        {"type": "input_text", "text": "What is it?"},
    ]
    response = server.openai.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=12, truncation="auto", **GREEDY
    )
    assert response.output_text == text
    later = server.openai.responses.create(
        input="Why?", previous_response_id=response.id, max_output_tokens=1, **GREEDY
    )
    assert later.usage.input_tokens_details.cached_tokens >= count - 16
    assert server.http.get("/v1/models").json()["data"][0]["image_limits"]["count"] == 3


def test_images_in_tool_results(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    recording = {"type": "input_audio", "input_audio": {}}
    result = {"role": "tool", "tool_call_id": "1", "content": user("Here:", A)["content"]}
    messages = [user("Look"), {"role": "assistant", "tool_calls": [call]}, result]
    ids = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert bytes(ids[ids.index(259) - 5 : ids.index(259)]) == b"Here:" and ids.count(IMAGE_TOKEN) > 20
    expected = chat(server, *messages)
    assert chat(server, *messages[:2], result | {"content": [recording]}).usage.prompt_tokens

    blocks = [
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Here:"}, BLOCK]}
    ]
    used = [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]
    turns = [user("Look"), {"role": "assistant", "content": used}, {"role": "user", "content": blocks}]
    message = server.anthropic.messages.create(messages=turns, max_tokens=12, model="any", extra_body=GREEDY)
    output = [{"type": "input_text", "text": "Here:"}, {"type": "input_image", "image_url": data_url(A)}]
    items = [
        {"role": "user", "content": "Look"},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    response = server.openai.responses.create(input=items, max_output_tokens=12, **GREEDY)
    assert message.content[0].text == response.output_text == expected.choices[0].message.content


def image_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([image_part(data_url(b"no image"))], "not a PNG"),
        ([image_part(data_url(file_of(A)[:200]))], "broken image"),
        ([image_part("data:image/png;base64,é!")], "not valid base64"),
        ([image_part("data:text/plain,hi")], "data URL in base64"),
        ([image_part(data_url(A), detail="fine")], "detail"),
        ([image_part("http://127.0.0.1:1/a.png")], "--allowed-media-domains"),
        ([image_part(data_url(A))] * 4, "beyond the 3"),
        ([image_part(data_url(A), max_pixels=100)], "has max_pixels"),
        ([{"type": "image_url"}], "needs an image"),
        ([{"type": "input_image", "file_id": "file-1"}], "stores no files"),
        ([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}], "only text and images"),
        ([{"type": "video_url", "video_url": {"url": "data:,"}}], "only text and images"),
    ],
)
def test_bad_media_gets_a_400_that_names_its_place(server, parts, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        chat(server, {"role": "user", "content": parts})
    assert refusal.value.param == f"messages[0].content[{len(parts) - 1}]"


def test_settings_for_one_request_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="--mm-processor-kwargs"):
        chat(server, user(A), extra_body={"mm_processor_kwargs": {"max_pixels": 100}})


def test_a_stream_with_images_outlives_its_worker(server):
    asked = user(picture(5), picture(6, (30, 70)), "Compare")
    options = {"max_tokens": 300, "extra_body": {"ignore_eos": True}}
    expected = chat(server, asked, **options).choices[0].message.content
    (worker,) = server.children("worker")
    pieces = []
    for chunk in chat(server, asked, stream=True, **options):
        pieces.append(chunk.choices[0].delta.content or "")
        if len(pieces) == 3:
            worker.kill()
    assert "".join(pieces) == expected
    server.wait_for_log("The workers are back")


@pytest.mark.slow
def test_the_benchmark(vision_checkpoint, capsys):
    images.main([str(vision_checkpoint("qwen3_vl")), "--size", "64", "48", "--rounds", "1"])
    new, _, turn = map(json.loads, capsys.readouterr().out.splitlines())
    assert new["cached_tokens"] == 0 and turn["cached_tokens"] > new["prompt_tokens"] - 16
