"""Harmony's control tokens and headers. A message is `<|start|>header<|message|>body<|end|>`."""

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"  # only the last two end a reply
CONTROL_TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)

NAMESPACE = "functions."  # of a request's tools, as recipients
ASSISTANT = f"{START}assistant"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}{MESSAGE}" for name in ("analysis", "commentary", "final"))
NO_REASONING = f"{ANALYSIS}{END}{ASSISTANT}"  # an empty thought, and the start of the next message


def open_message(prompt: str) -> str:
    """Return the message that a prompt ends in, from its `<|start|>` on, or "" if it ends between two."""
    _, start, rest = prompt.rpartition(START)
    return "" if not start or any(end in rest for end in (END, RETURN, CALL)) else start + rest


def open_channel(prompt: str) -> str:
    """Return "analysis" or "final" if a prompt ends in the body of reasoning or of other text, else ""."""
    header, has_body, _ = open_message(prompt).partition(MESSAGE)
    return has_body and ("analysis" if f"{CHANNEL}analysis" in header else "final")
