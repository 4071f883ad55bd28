"""Translates a schema's regular expression from JavaScript's syntax into Rust's, which llguidance reads."""

import re

_TOKEN = re.compile(
    r"\\k<\w+>|\\[pPux]\{[^{}]*\}|\\.|\[\^?(?:\\.|[^\]\\])*(?:\]|\\?\Z)|\(\?<?[=!]|\{\d+(?:,\d*)?\}|.",
    re.DOTALL,
)
_CLASS_TOKEN = re.compile(r"\\[dwsDWS]-|-\\[dwsDWS]|\[:\w+:|\\.|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\[1-9k].*")
_REPEAT = re.compile(r"[*+?]|\{\d.*")


def portable_pattern(pattern: str) -> tuple[str, bool]:
    """Return the translated pattern, and whether it is exact. If not, it matches a superset."""
    pieces: list[str] = []
    is_exact, skipped_depth, has_skipped = True, 0, False
    for token in _TOKEN.findall(pattern):
        if skipped_depth or token in _LOOK_AROUND:
            skipped_depth += token.startswith("(") - (token == ")")
            is_exact, has_skipped = False, True
        elif token in (r"\b", r"\B"):
            is_exact, has_skipped = False, True
        elif not (has_skipped and _REPEAT.fullmatch(token)):
            is_reference = _BACK_REFERENCE.fullmatch(token)
            pieces.append("(?s:.*)" if is_reference else _translated(token))
            is_exact, has_skipped = is_exact and not is_reference, False
    return (pattern, True) if skipped_depth else ("".join(pieces), is_exact)  # llguidance names the fault


def whole_text_pattern(pattern: str) -> str | None:
    """Return a pattern for any whole text in which `pattern` is found, or None if it has inner anchors."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += token.startswith("(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    wholes = []
    for tokens in branches:
        tokens = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
        if {"^", "$"} & set(tokens):
            return None
        wholes.append(f"({''.join(tokens)})")
    return "|".join(wholes)


def _translated(token: str) -> str:
    if token == "[^]":
        return "(?s:.)"
    if token.startswith("["):
        return "[" + "".join(map(_in_class, _CLASS_TOKEN.findall(token[1:])))
    return {"{": r"\{", r"\<": "<", r"\>": ">", r"\Z": "$", r"\0": r"\x00"}.get(token, token)


def _in_class(token: str) -> str:
    """Rust has nested classes and set operators, and takes no dash beside a class such as \\w."""
    if token in ("[", "&", "~"):
        return "\\" + token
    if len(token) == 3:
        return token.replace("-", r"\-")
    return {r"\<": "<", r"\>": ">", r"\b": r"\x08", r"\0": r"\x00"}.get(token, token)
