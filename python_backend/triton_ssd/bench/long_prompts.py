"""What a long prompt costs: in every later round, and at the start of a chat's next turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from triton_ssd.bench.measure import Progress, Row, Run, ServerContender, new_salt, ratio, total
from triton_ssd.bench.prompts import as_prompt, long_text
from triton_ssd.speculation.messages import Mode
from triton_ssd.text.tokenizer import Tokenizer

TURN_ROOM = 160  # tokens for the template, both answers and the follow-up

_REPEATS = 3
_ANSWER_TOKENS = 8
_FOLLOW_UP = "Which task is the hardest?"


@dataclass(frozen=True)
class RoundTime(Row):
    prompt_tokens: int
    rounds: int
    drafted_tokens: int  # few or none if the prompt is beyond the draft's context
    round_seconds: float | None
    overhead_seconds: float | None  # of a round, outside the models' passes


@dataclass(frozen=True)
class SecondTurn(Row):
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    cold_first_token_seconds: float
    equal_output: bool


def measure_rounds(
    contenders: Sequence[ServerContender],
    tokenizer: Tokenizer,
    lengths: Sequence[int],
    max_tokens: int,
    progress: Progress,
) -> list[RoundTime]:
    """No prefill is timed, so both models read each prompt once, beforehand, for all contenders."""
    salt, prompts = new_salt(), [long_text(length, tokenizer) for length in lengths]
    reader = next((each for each in contenders if each.mode != Mode.AR), contenders[0])
    for length, prompt in zip(lengths, prompts, strict=True):
        progress(f"reading {length} tokens")
        reader.run(prompt, max_tokens, salt, ignore_eos=True)
    cases = list(product(contenders, prompts))
    runs: list[list[Run]] = [[] for _ in cases]
    for repeat in range(_REPEATS):
        progress(f"timing rounds, {repeat + 1} of {_REPEATS}")
        for own, (contender, prompt) in zip(runs, cases, strict=True):
            own.append(contender.run(prompt, max_tokens, salt, ignore_eos=True))
    return [round_time(contender, own) for own, (contender, _) in zip(runs, cases, strict=True)]


def round_time(contender: ServerContender, runs: Sequence[Run]) -> RoundTime:
    stats = [run.stats for run in runs if run.stats]
    rounds = sum(each.rounds - 1 for each in stats)  # The first is the prefill.
    whole, overhead = (ratio(total(stats, name), rounds) for name in ("decode_seconds", "overhead_seconds"))
    drafted = sum(each.drafted for each in stats)
    return RoundTime(contender.mode, contender.lookahead, runs[0].prompt_tokens, rounds, drafted, whole, overhead)


def measure_second_turn(
    contenders: Sequence[ServerContender], tokenizer: Tokenizer, length: int, progress: Progress
) -> list[SecondTurn]:
    """The same second turn twice: with the salt of the first turn, and with another."""
    question, rows = long_text(length, tokenizer), []
    for contender in contenders:
        progress(f"a second turn: {contender.mode}")
        salt = new_salt()
        first = contender.run(as_prompt([question], tokenizer), _ANSWER_TOKENS, salt)
        chat = as_prompt([question, first.text, _FOLLOW_UP], tokenizer)
        cached, cold = contender.run(chat, _ANSWER_TOKENS, salt), contender.run(chat, _ANSWER_TOKENS)
        rows.append(
            SecondTurn(
                mode=contender.mode,
                lookahead=contender.lookahead,
                prompt_tokens=cached.prompt_tokens,
                cached_tokens=cached.stats.cached_tokens if cached.stats else 0,
                first_token_seconds=cached.first_token_seconds,
                cold_first_token_seconds=cold.first_token_seconds,
                equal_output=cached.tokens == cold.tokens,
            )
        )
    return rows
