from triton_ssd.serve.gateway.completions.choices import TextChoice
from triton_ssd_client import Completion, Logprob


def test_offsets_lead_into_the_echoed_text_past_a_bos_and_a_character_of_two_tokens():
    pieces = b"<s>", b" a", b" \xc3", b"\xa9", b"b", b"c"
    *prompt, new = (Logprob(0, piece.decode(errors="replace"), piece, -1.0) for piece in pieces)
    answer = Completion("a \u00e9bc", (0,), 5, "length", None, (new,), prompt_logprobs=tuple(prompt))
    assert TextChoice(0, with_logprobs=True, echo=True).whole(answer)["logprobs"]["text_offset"] == [0, 0, 1, 3, 3, 4]
