"""Ways to steer an `LLM`'s speculation, whose tiny drafters would never seem worth their cost."""

from msgspec.structs import replace


def tune(llm, **changes):
    """Changes the `Capacity` by which draft tokens are chosen."""
    speculation = llm._engine.speculation
    speculation.capacity = replace(speculation.capacity, **changes)
