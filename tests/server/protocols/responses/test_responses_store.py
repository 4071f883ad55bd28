"""Stored responses, and conversations that outgrow the context."""

import pytest

from minisgl.core.messages import Failed
from tests.server.calls import HI, post, refusal
from tests.server.played import THINKS_AND_CALLS, text_output
from tests.server.protocols.responses.turns import ROUTE, in_turns

DONE = {"role": "assistant", "content": "Done."}


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_a_response_can_be_fetched_until_it_is_deleted(streamed):
    async def scenario(turns):
        turns.script.append(THINKS_AND_CALLS)
        response = (await turns.events())[-1].response if streamed else await turns.create()
        assert response.store
        assert await turns.responses.retrieve(response.id) == response
        assert refusal(await turns.http.get(f"{ROUTE}/{response.id}?stream=true"))["param"] == "stream"
        await turns.responses.delete(response.id)
        for gone in (
            turns.http.get(f"{ROUTE}/{response.id}"),
            turns.http.delete(f"{ROUTE}/{response.id}"),
            turns.post(previous_response_id=response.id, stream=True),
            turns.post(input=[{"type": "item_reference", "id": response.output[0].id}]),
        ):
            assert "was not found" in refusal(await gone, 404)["message"]

    in_turns(scenario)


def test_a_chain_keeps_its_items_but_not_its_instructions_and_outlives_its_start():
    async def scenario(turns):
        first = await turns.create(instructions="Be brief")
        second = await turns.create(input="More", previous_response_id=first.id)
        await turns.responses.delete(first.id)
        third = await turns.create(input="Last", previous_response_id=second.id, instructions="Be kind")
        kind = {"role": "system", "content": "Be kind"}
        assert turns.chats[-1].messages == [kind, *HI, DONE, user("More"), DONE, user("Last")]
        assert third.previous_response_id == second.id
        await turns.create(input="Fork", previous_response_id=second.id)
        assert turns.chats[-1].messages == [*HI, DONE, user("More"), DONE, user("Fork")]

    in_turns(scenario)


def test_references_a_previous_id_and_the_items_themselves_give_one_prompt():
    """The second turns of Vercel's AI SDK, of OpenAI's Agents SDK and of Codex."""

    async def scenario(turns):
        turns.script.append(THINKS_AND_CALLS)
        first = await turns.create()
        result = {"type": "function_call_output", "call_id": "call_a", "output": "Snow"}
        references = [{"type": "item_reference", "id": item.id} for item in first.output]
        await turns.create(input=[*HI, *references, result])
        await turns.create(input=[*HI, *({"id": item.id} for item in first.output), result])
        await turns.create(input=[result], previous_response_id=first.id)
        await turns.create(input=[*HI, *first.output, result], store=False)
        assert turns.chats[1:] == [turns.chats[-1]] * 4
        assert [message["role"] for message in turns.chats[-1].messages] == ["user", "assistant", "tool"]

    in_turns(scenario)


def test_the_oldest_go_first_and_one_beyond_the_budget_pushes_none_out():
    async def scenario(turns):
        stored = [await turns.create(input="a" * 400_000) for _ in range(3)]
        huge, private = await turns.create(input="a" * 2**20), await turns.create(store=False)
        assert (huge.store, private.store) == (False, False)
        found = [await turns.http.get(f"{ROUTE}/{one.id}") for one in (*stored, huge, private)]
        assert [one.status_code for one in found] == [404, 200, 200, 404, 404]
        await turns.responses.delete(stored[2].id)
        await turns.create(input="a" * 400_000)
        assert await turns.responses.retrieve(stored[1].id)

    in_turns(scenario, response_store_mib=1)


def test_a_budget_of_zero_stores_nothing():
    async def scenario(turns):
        events = await turns.events()
        assert (events[0].response.store, events[-1].response.store) == (False, False)
        gone = await turns.post(previous_response_id=events[0].response.id)
        assert "stores none" in refusal(gone, 404)["message"]

    in_turns(scenario, response_store_mib=0)


def test_a_failed_response_is_not_stored():
    async def scenario(turns):
        turns.script.append([text_output("{"), Failed(0, "too complex", "text.format")])
        stream = await turns.create(stream=True)
        refusal(await turns.http.get(f"{ROUTE}/{(await anext(stream)).response.id}"), 404)

    in_turns(scenario)


def test_references_cannot_make_a_short_body_huge():
    async def scenario(turns):
        turns.script.append([text_output("a" * 2**20, "stop")])
        reference = {"id": (await turns.create()).output[0].id}
        assert refusal(await turns.post(input=[reference] * 10_000))["param"] == "input[31]"

    in_turns(scenario)


def test_truncation_drops_the_fewest_turns_that_leave_the_output_room(server):
    def prompt_tokens(items, **fields):
        reply = post(server, ROUTE, input=items, instructions="Be brief", max_output_tokens=1, **fields)
        return reply["usage"]["input_tokens"]

    # Each of a length of its own, so that a count tells which are left. The first is too long to be counted.
    turns = [[user("a" * length), DONE] for length in (300_000, 200, 120, 100, 7)]
    items = [*(item for turn in turns for item in turn), user("So?")]
    assert "maximum context length" in refusal(server.http.post(ROUTE, json={"input": items}))["message"]
    start = next(start for start in range(2, 10, 2) if _fits(server, items[start:]))
    assert 2 < start < 10
    assert prompt_tokens(items, truncation="auto") == prompt_tokens(items[start:])
    assert prompt_tokens(items[8:], truncation="auto") == prompt_tokens(items[8:])
    alone = server.http.post(ROUTE, json={"input": [*items, DONE, user("a" * 300)], "truncation": "auto"})
    assert "maximum context length" in refusal(alone)["message"]


def test_truncation_keeps_an_agents_task_and_drops_a_call_with_its_result(custom_server):
    def step(result):
        call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": result}]

    def prompt_tokens(*items, **fields):
        reply = post(custom_server, ROUTE, input=[*HI, *items], max_output_tokens=1, **fields)
        return reply["usage"]["input_tokens"]

    assert prompt_tokens(*step("a" * 600), *step("bb"), *step("c"), truncation="auto") == prompt_tokens(
        *step("bb"), *step("c")
    )


def _fits(server, items):
    body = {"input": items, "instructions": "Be brief", "max_output_tokens": 1}
    return server.http.post(ROUTE, json=body).is_success
