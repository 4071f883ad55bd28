"""A model's own replies, on which to train a drafter for it. The questions are model-written."""

import itertools
import random

from minisgl import LLM, SamplingParams

_QUESTIONS = (
    "Explain {} to a child.",
    "What should everyone know about {}?",
    "Write a short story about {}.",
    "Give three facts about {}.",
    "Why is it useful to learn about {}?",
    "Describe the history of {}.",
    "Write a letter to a friend about {}.",
    "What are common mistakes about {}?",
    "How can I start to learn about {}?",
    "Write a short essay on {}.",
    "What are the benefits of {}?",
    "Summarise {} in one paragraph.",
)
_TOPICS = (
    "rivers, music, cooking, gardening, chess, the moon, computers, sleep, painting, trains, money, "
    "friendship, volcanoes, football, libraries, bees, electricity, photography, the weather, medicine, "
    "bridges, poetry, farming, the ocean, running, languages, forests, films, mathematics, travel, "
    "coffee, dogs, robots, cities, schools, dancing, recycling, astronomy, cycling, bread, mountains, "
    "newspapers, swimming, birds, theatre, maps, clocks, ships, deserts, teamwork"
)
MAX_QUESTIONS = len(_QUESTIONS) * len(_TOPICS.split(", "))


def own_text(model: str, count: int, max_tokens: int) -> list[tuple[list[int], list[int]]]:
    """The token ids of `count` different questions, each with its greedy reply."""
    questions = [
        question.format(topic) for question, topic in itertools.product(_QUESTIONS, _TOPICS.split(", "))
    ]
    random.Random(0).shuffle(questions)
    with LLM(model, "float32") as llm:
        chats = [[{"role": "user", "content": question}] for question in questions[:count]]
        prompts = llm.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        outputs = llm.generate(prompts, SamplingParams(max_tokens=max_tokens))
    return [(prompt, output["token_ids"]) for prompt, output in zip(prompts, outputs, strict=True)]
