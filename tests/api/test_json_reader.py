"""The rules of the one JSON reader, and its two exceptions."""

import json

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from triton_ssd.api.json_reader import read_json

RULES = [{}, {"last_key_wins": True}, {"checked_later": True}]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@seed(1)
@given(VALUES, st.sampled_from(RULES), st.sampled_from(["utf-8", "utf-8-sig"]), st.booleans())
def test_sound_json_is_read_alike_under_all_rules(value, rules, encoding, escaped):
    sent = json.dumps(value, ensure_ascii=escaped).encode(encoding)
    assert read_json(sent, **rules) == read_json(sent.decode(), **rules) == value


@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.parametrize(
    ("sent", "allowed_by"),
    [
        ('{"a": 1, "a": 2}', "last_key_wins"),
        ("[NaN, -Infinity]", "checked_later"),
        ('"\\ud800"', "checked_later"),
        ("[" * 300 + "]" * 300, "checked_later"),
        ("[" * 10**5, None),
        ("9" * 5000, None),
        (b'"\xed\xa0\x80"', None),
        ("{}".encode("utf-16"), None),
    ],
    ids=range(8),
)
def test_each_exception_lets_through_only_its_own(sent, allowed_by, rules):
    if allowed_by in rules:
        assert json.dumps(read_json(sent, **rules)) == json.dumps(json.loads(sent))
    else:
        with pytest.raises(ValueError):
            read_json(sent, **rules)
