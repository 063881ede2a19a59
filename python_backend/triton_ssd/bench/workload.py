"""What every contender is asked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

from triton_ssd.bench.input_files import Question
from triton_ssd.bench.measure import Job
from triton_ssd.bench.prompts import as_prompt
from triton_ssd.errors import RequestError, StartupError
from triton_ssd.text.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class Workload:
    questions: Sequence[Question]  # at least as many as the most clients
    num_prompts: int  # how many of them to ask, unless a wave of clients needs more
    max_tokens: int
    temperatures: Sequence[float] = (0.0,)
    clients: Sequence[int] = (1,)
    repeats: int = 1
    schema: str = ""
    tools: str = ""

    def jobs(self, tokenizer: Tokenizer, temperature: float) -> list[Job]:
        common = Job("", self.max_tokens, temperature, schema=self.schema, tools=self.tools)
        return [
            replace(common, prompt=as_prompt(question.chat, tokenizer), seed=number, task=question.task)
            for number, question in enumerate(self.questions)
        ]

    def waves(self, tokenizer: Tokenizer) -> list[list[Job]]:
        """The waves of one repeat. The last is as full as the others, even if it takes the first prompts again."""
        waves = []
        for clients, temperature in product(self.clients, self.temperatures):
            jobs = self.jobs(tokenizer, temperature)
            for first in range(0, min(self.num_prompts, len(jobs)), clients):
                waves.append([jobs[number % len(jobs)] for number in range(first, first + clients)])
        return waves

    def split(self) -> tuple[Self, Self]:
        """A third of the questions and the rest. They overlap only where a wave of clients needs that."""
        count, least = len(self.questions), max(self.clients)
        first = self.questions[: max(least, count // 3)]
        rest = self.questions[-max(least, count - count // 3) :]
        return (
            replace(self, questions=first, num_prompts=len(first)),
            replace(self, questions=rest, num_prompts=len(rest)),
        )

    def check(self, tokenizer: Tokenizer, context: int) -> None:
        """Refuses a prompt that does not fit now, and not after minutes of measuring."""
        remedy = "Leave that prompt out, lower --max-tokens, or raise --max-context if the target allows it."
        for question in self.questions:
            try:
                tokens = tokenizer.encode_prompt(as_prompt(question.chat, tokenizer), context)
            except RequestError as error:
                raise StartupError(f"Cannot use {question.place}: {error}.", remedy) from error
            if len(tokens) + self.max_tokens > context:
                cause = f"{question.place} has {len(tokens)} tokens and its answer up to {self.max_tokens}"
                raise StartupError(f"{cause}, but the context holds {context}.", remedy)
