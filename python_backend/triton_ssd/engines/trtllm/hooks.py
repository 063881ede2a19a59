"""All that uses private or deprecated names of TensorRT-LLM. Importing this fails if they are not as in 1.2.

A step there is: schedule, call the drafter, run the model, process the logits, sample. The stock processing hands each
request one row, the wrong one behind any request that has several. So we replace it, and get the whole batch.
"""

import inspect
from functools import partial
from itertools import takewhile
from typing import Any

import tensorrt_llm
from tensorrt_llm._torch.pyexecutor.model_engine import PyTorchModelEngine
from tensorrt_llm._torch.speculative.drafter import Drafter
from tensorrt_llm.llmapi import UserProvidedDecodingConfig

from triton_ssd.engines.external.worker import PLACEHOLDER_TOKEN, BatchEntry
from triton_ssd.engines.trtllm.worker import RequestProcessor, propose, settle


def _require(function: Any, *parameters: str) -> None:
    found = tuple(inspect.signature(function).parameters)[1 : 1 + len(parameters)]
    if found != parameters:
        raise ImportError(f"{function.__qualname__} takes {found}, not {parameters}")


if not tensorrt_llm.__version__.startswith("1.2."):  # Names can stay while the order of a step changes.
    raise ImportError(f"its version is {tensorrt_llm.__version__}, not 1.2")
_stock_processing = PyTorchModelEngine._execute_logit_post_processors
_require(_stock_processing, "scheduled_requests", "outputs")
_require(Drafter.__init__, "max_draft_len", "max_total_draft_tokens")
_require(Drafter.prepare_draft_tokens, "scheduled_requests", "resource_manager")


def speculative_config(lookahead: int) -> Any:
    drafter = _SocketDrafter(max_draft_len=lookahead, max_total_draft_tokens=lookahead)
    return UserProvidedDecodingConfig(max_draft_len=lookahead, drafter=drafter)


def take_over() -> None:
    PyTorchModelEngine._execute_logit_post_processors = _process_logits


class _SocketDrafter(Drafter):  # type: ignore[misc]
    def prepare_draft_tokens(self, scheduled_requests: Any, resource_manager: Any = None) -> None:
        take_over()
        if not (any_state := _any_state(scheduled_requests)):
            return
        decodes = {_state(request): request for request in scheduled_requests.generation_requests}
        proposals = propose(any_state, {state.tag: request.get_num_tokens(0) for state, request in decodes.items()})
        for state, request in decodes.items():
            state.proposal = proposals[state.tag]
            request.py_draft_tokens = list(state.proposal)  # TensorRT-LLM then pads these with token 0.


def _process_logits(engine: Any, scheduled_requests: Any, outputs: dict[str, Any]) -> None:
    """The logits have a row for each prefill, and then for each decode one more than its padded draft has tokens."""
    if not (any_state := _any_state(scheduled_requests)) or not any_state.take_over:
        _stock_processing(engine, scheduled_requests, outputs)
        return
    prefills = scheduled_requests.context_requests
    decodes = list(takewhile(_is_ours, scheduled_requests.generation_requests))  # Dummies pad a CUDA graph's batch.
    entries = [_prefill(request, row) for row, request in enumerate(prefills)]
    row = len(prefills)
    for request in decodes:
        entries.append(_entry(request, row))
        row += 1 + len(request.py_draft_tokens or ())
    added = settle(any_state, entries, outputs["logits"])
    for request, tokens in zip(decodes, added[len(prefills) :], strict=True):
        # Its sampler keeps drafted tokens while they match, and could go on to match the padding.
        if drafted := request.py_draft_tokens:
            kept = drafted[: len(tokens[:-1])]  # as the model saw them, so that `proof` notices if they are not ours
            request.py_draft_tokens = kept + [PLACEHOLDER_TOKEN] * (len(drafted) - len(kept))


def _prefill(request: Any, row: int) -> BatchEntry:
    entry = _entry(request, row)
    start = request.context_current_position
    if entry.state.cached is None:
        entry.state.cached = start
    return entry._replace(is_prefill_chunk=start + request.context_chunk_size < entry.length)


def _entry(request: Any, row: int) -> BatchEntry:
    return BatchEntry(_state(request), row, request.get_num_tokens(0), partial(request.get_tokens, 0))


def _state(request: Any) -> RequestProcessor:
    state: RequestProcessor = request.py_logits_post_processors[0]
    return state


def _is_ours(request: Any) -> bool:
    return any(isinstance(each, RequestProcessor) for each in getattr(request, "py_logits_post_processors", None) or ())


def _any_state(scheduled_requests: Any) -> RequestProcessor | None:
    """It is None for the batches of dummies that TensorRT-LLM runs as it starts."""
    return next((_state(each) for each in scheduled_requests.all_requests() if _is_ours(each)), None)
