"""The one way to cut a run of tokens."""

from hypothesis import given, settings
from hypothesis import strategies as st

from triton_ssd.engines.chunks import chunks


@settings(derandomize=True)
@given(start=st.integers(0, 40), stop=st.integers(0, 40), size=st.none() | st.integers(1, 50))
def test_chunks_cover_the_tokens_in_order_and_only_the_last_is_short(start, stop, size):
    parts = [range(stop)[chunk] for chunk in chunks(start, stop, size)]
    assert [token for part in parts for token in part] == list(range(start, stop))
    assert all(len(part) == size for part in parts[:-1])
    assert all(0 < len(part) <= (size or stop) for part in parts)
