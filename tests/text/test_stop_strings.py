from hypothesis import example, given, settings
from hypothesis import strategies as st

from minisgl.text.stop_strings import StopStrings


def first_stop(text, stops, keep_stop):
    """Read a character at a time, and end as soon as a stop string has been read."""
    for end in range(len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.text("ab猫", max_size=5)),
    st.lists(st.text("ab猫", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
@example(["xabc"], ["abc", "b"], False)
@example(["one E", "N", "D two"], ["END"], False)
def test_the_result_does_not_depend_on_the_split(pieces, stops, keep_stop):
    finder, seen, sent, stop = StopStrings(stops, keep_stop), "", "", None
    for piece in pieces:
        text, stop = finder.feed(piece)
        seen, sent = seen + piece, sent + text
        if stop:
            break
        # Exactly the longest tail that could become a stop string is held.
        tails = (seen[start:] for start in range(len(seen) + 1))
        assert finder.held == next(tail for tail in tails if any(one.startswith(tail) for one in stops))
    assert (sent + finder.held, stop) == first_stop("".join(pieces), stops, keep_stop)
