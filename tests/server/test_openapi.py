"""Whatever the description allows, and much that it doesn't, gets an answer that is no server error."""

import hypothesis
import pytest
import schemathesis

from minisgl.server.protocols.openai.api import ChatBody
from minisgl.server.updates_api import ROUTES as UPDATE_ROUTES
from tests.server.calls import CHAT, COMPLETIONS, HI
from tests.servers import PATIENCE

# Made-up prompts are nearly all refused, which would keep the other fields from reaching the engine.
PROMPTS = {CHAT: {"messages": HI}, COMPLETIONS: {"prompt": "Hi"}, "/generate": {"text": "Hi"}}
# These share the checks of the routes above, so fewer examples go as far.
MORE_PROMPTS = {
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
    "/v1/messages": {"messages": HI, "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"prompt": "Hi", "messages": None},
    "/detokenize": {"tokens": [5]},
}
# This server refuses them unread. tests/pooling and tests/training have servers for them.
UNREAD = ("embeddings", "rerank", "score", *UPDATE_ROUTES)


def test_the_bodies_are_described_by_their_structs(server):
    description = server.http.get("/openapi.json").json()
    schemathesis.openapi.from_dict(description).validate()
    body = description["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert body == {"$ref": "#/components/schemas/ChatBody"}
    chat = description["components"]["schemas"]["ChatBody"]
    assert (chat["required"], set(chat["properties"])) == (["messages"], set(ChatBody.__struct_fields__))


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
def test_generated_requests_cause_no_server_error(server, mode):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    if mode is schemathesis.GenerationMode.NEGATIVE:
        operations = [operation for operation in operations if operation.path in PROMPTS | MORE_PROMPTS]
    assert {operation.path for operation in operations} >= (PROMPTS | MORE_PROMPTS).keys()

    for operation in operations:

        @hypothesis.seed(1)
        @hypothesis.settings(
            max_examples=3 if operation.path in MORE_PROMPTS or operation.path.endswith(UNREAD) else 8,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def check(case):
            assert_answered(case)
            if isinstance(case.body, dict) and not case.path.endswith(UNREAD):
                # One short choice: 128 that each fill the context would take minutes.
                case.body |= (PROMPTS | MORE_PROMPTS)[case.path] | {"n": 1}
                assert_answered(case)

        def assert_answered(case):
            response = case.call(base_url=server.url, timeout=PATIENCE, proxies={"http": ""})
            assert response.status_code < 500, response.text
            assert '"server_error"' not in response.text
            assert '"api_error"' not in response.text

        check()
