"""What a long prompt costs: in every later round, and at the start of a chat's next turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from triton_ssd.bench.input_files import from_user
from triton_ssd.bench.measure import Contender, Job, Label, Progress, Run, measure, new_salt, prefill_beforehand
from triton_ssd.bench.prompts import as_prompt, long_text
from triton_ssd.bench.results import ratio
from triton_ssd.text.chat.tokenizer import Tokenizer
from triton_ssd_client import Message

TURN_ROOM = 160  # tokens for the template, both answers and the follow-up

_ANSWER_TOKENS = 8
_FOLLOW_UP = "Which task is the hardest?"


@dataclass(frozen=True)
class RoundTime:
    label: Label
    prompt_tokens: int
    rounds: int
    drafted_tokens: int  # few or none if the prompt is beyond the draft's context
    round_seconds: float | None
    overhead_seconds: float | None  # of a round, outside the models' passes


@dataclass(frozen=True)
class SecondTurn:
    label: Label
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    cold_first_token_seconds: float
    equal_output: bool


def measure_rounds(
    contenders: Sequence[Contender],
    tokenizer: Tokenizer,
    lengths: Sequence[int],
    max_tokens: int,
    repeats: int,
    progress: Progress,
) -> list[RoundTime]:
    """No prefill is timed, so both models prefill each prompt once, beforehand, for all contenders."""
    progress("reading the long prompts")
    jobs = [Job(long_text(length, tokenizer), max_tokens, ignore_eos=True) for length in lengths]
    jobs = prefill_beforehand(contenders, jobs)
    waves = list(measure(contenders, [[job] for job in jobs], repeats, lambda text: progress(f"long prompts, {text}")))
    return [
        _round_time(each.label, [wave.runs[each.label][0] for wave in waves[number :: len(jobs)]])
        for each in contenders
        for number in range(len(jobs))
    ]


def _round_time(label: Label, runs: Sequence[Run]) -> RoundTime:
    stats = [run.stats for run in runs if run.stats]
    rounds = sum(each.rounds - 1 for each in stats)  # The first is the prefill.
    whole = ratio(sum(each.decode_seconds for each in stats), rounds)
    overhead = ratio(sum(each.overhead_seconds for each in stats), rounds)
    return RoundTime(label, runs[0].prompt_tokens, rounds, sum(each.drafted for each in stats), whole, overhead)


def measure_second_turn(contender: Contender, tokenizer: Tokenizer, length: int, progress: Progress) -> SecondTurn:
    """Asks the same second turn twice: with the salt of the first turn, and with another."""
    progress(f"a second turn: {contender.label.name}")
    question = from_user(long_text(length, tokenizer))
    first = Job(as_prompt(question, tokenizer), _ANSWER_TOKENS, salt=new_salt())
    answer: Message = {"role": "assistant", "content": contender.run(first).text}
    second = replace(first, prompt=as_prompt([*question, answer, *from_user(_FOLLOW_UP)], tokenizer))
    cached, cold = contender.run(second), contender.run(replace(second, salt=""))
    return SecondTurn(
        label=contender.label,
        prompt_tokens=cached.prompt_tokens,
        cached_tokens=cached.cached_tokens,
        first_token_seconds=cached.first_token_seconds,
        cold_first_token_seconds=cold.first_token_seconds,
        equal_output=cached.says_the_same(cold),
    )
