"""Many prompts, with as many under way as keep the server full."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from tqdm.auto import tqdm

from triton_ssd_client.errors import ClientError
from triton_ssd_client.values import Completion, Prompt

Result = Completion | ClientError

_USUAL_SEQUENCES, _USUAL_QUEUE = 8, 1024


def concurrency_for(parameters: Mapping[str, str]) -> int:
    """Takes the orchestrator's parameters. One request waits for each that runs, so a free place is filled at once."""
    sequences = int(parameters.get("max-sequences", _USUAL_SEQUENCES))
    return sequences + min(sequences, int(parameters.get("max-queue", _USUAL_QUEUE)))


def run_batch(
    generate: Callable[[Prompt], Completion], prompts: Sequence[Prompt], width: int, progress: bool, keep_errors: bool
) -> list[Result]:
    def one(index: int) -> Result:
        try:
            return generate(prompts[index])
        except ClientError as error:
            return _kept(error, index, keep_errors)

    pool = ThreadPoolExecutor(width, "batch")
    try:
        futures = [pool.submit(one, index) for index in range(len(prompts))]
        with _bar(prompts, progress) as bar:
            for future in as_completed(futures):
                future.result()
                bar.update()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


async def run_async_batch(
    generate: Callable[[Prompt], Awaitable[Completion]],
    prompts: Sequence[Prompt],
    width: int,
    progress: bool,
    keep_errors: bool,
) -> list[Result]:
    results: dict[int, Result] = {}
    unsent = enumerate(prompts)

    async def work() -> None:
        for index, prompt in unsent:
            try:
                results[index] = await generate(prompt)
            except ClientError as error:
                results[index] = _kept(error, index, keep_errors)
            bar.update()

    with _bar(prompts, progress) as bar:
        workers = [asyncio.create_task(work()) for _ in range(width)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
    return [results[index] for index in range(len(prompts))]


def _kept(error: ClientError, index: int, keep: bool) -> ClientError:
    error.add_note(f"This was prompt {index} of the batch.")
    if not keep:
        raise error
    return error


def _bar(prompts: Sequence[Prompt], progress: bool) -> tqdm:
    return tqdm(total=len(prompts), unit="prompt", disable=not progress)
