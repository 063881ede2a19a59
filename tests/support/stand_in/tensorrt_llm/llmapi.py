import json
import os
import pickle
import threading
from dataclasses import dataclass, field, fields
from enum import StrEnum
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

from tensorrt_llm._utils import Communicator, spawn_workers
from tensorrt_llm.executor import SHUTDOWN, Submission


class RequestError(RuntimeError):
    pass


class _Strict:
    def __new__(cls, **given):
        for key in given.keys() - {each.name for each in fields(cls)}:
            raise ValueError(f"{cls.__name__} got invalid argument: {key}")
        return super().__new__(cls)


@dataclass(kw_only=True)
class KvCacheConfig(_Strict):
    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float = 0.9
    tokens_per_block: int = 32
    dtype: str = "auto"


class ContextChunkingPolicy(StrEnum):
    FIRST_COME_FIRST_SERVED = "FIRST_COME_FIRST_SERVED"
    EQUAL_PROGRESS = "EQUAL_PROGRESS"


@dataclass(kw_only=True)
class SchedulerConfig(_Strict):
    context_chunking_policy: ContextChunkingPolicy | None = None


@dataclass(kw_only=True)
class UserProvidedDecodingConfig(_Strict):
    max_draft_len: int
    drafter: object


@dataclass(kw_only=True)
class TorchLlmArgs(_Strict):
    model: str
    dtype: str = "auto"
    trust_remote_code: bool = False
    skip_tokenizer_init: bool = False
    tensor_parallel_size: int = 1
    gpus_per_node: int | None = None
    max_seq_len: int | None = None
    max_batch_size: int = 2048
    max_num_tokens: int = 8192
    enable_chunked_prefill: bool = False
    disable_overlap_scheduler: bool = False
    kv_cache_config: KvCacheConfig = field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = field(default_factory=SchedulerConfig)
    speculative_config: UserProvidedDecodingConfig | None = None
    cuda_graph_config: dict | None = None


class RequestOutput:
    def __init__(self, llm, number, streaming):
        self._llm, self._number, self._streaming = llm, number, streaming
        self.responses, self.finished, self.outputs = SimpleQueue(), False, [SimpleNamespace(token_ids=[])]

    def abort(self):
        self._llm.requests.put(self._number)

    def result(self, timeout=None):
        """The timeout is ignored."""
        for _ in self:
            pass
        return self

    def __iter__(self):
        while not self.finished:
            tokens, self.finished, error = self.responses.get()
            if error:
                raise RequestError(error)
            self.outputs[0].token_ids = tokens
            if self._streaming or self.finished:
                yield self


class LLM:
    """Tests may read `args`, `dtype`, `steps` and `submitted`."""

    def __init__(self, model, **arguments):
        self.args = args = TorchLlmArgs(model=model, **arguments)
        gpus = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
        if args.tensor_parallel_size > gpus:
            raise RuntimeError(f"Only {gpus} GPUs are available, but {args.tensor_parallel_size} are required.")
        assert args.skip_tokenizer_init
        args.max_seq_len = (
            args.max_seq_len or json.loads(Path(model, "config.json").read_text())["max_position_embeddings"]
        )
        self.requests, self.submitted, self._results, self._numbers = SimpleQueue(), [], {}, count(1)
        self._pool = spawn_workers(args.tensor_parallel_size)
        try:
            self._ranks = ranks = self._start_workers()
        except Exception as error:
            raise RuntimeError("Executor worker returned error") from error
        self.steps, self.dtype = ranks[0].steps, ranks[0].engine.model.dtype
        self._threads = [threading.Thread(target=rank.loop, daemon=True) for rank in ranks]
        for thread in self._threads:
            thread.start()

    def generate_async(self, inputs, sampling_params, *, streaming=False, cache_salt=None):
        if not self._threads:
            raise RuntimeError("LLM is shutting down")
        if not (isinstance(inputs, list) and inputs and all(type(token) is int for token in inputs)):
            raise TypeError(f"The inputs must be type str or list of int, but got {type(inputs)}")
        if sampling_params.end_id is None:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if not self.args.enable_chunked_prefill and len(inputs) > self.args.max_num_tokens:
            raise ValueError(f"The prompt should not exceed max_num_tokens ({self.args.max_num_tokens})")
        number = next(self._numbers)
        self._results[number] = result = RequestOutput(self, number, streaming)
        self.submitted.append(Submission(number, inputs, sampling_params, cache_salt))
        self.requests.put(pickle.loads(pickle.dumps(self.submitted[-1])))
        return result

    def shutdown(self):
        """It waits for the requests that are left."""
        self.requests.put(SHUTDOWN)
        while self._threads:
            self._threads[-1].join(30)
            assert not self._threads.pop().is_alive()
        if self._pool:
            self._pool.shutdown()
        assert not any(rank.diverged for rank in self._ranks)

    def _start_workers(self):
        from tensorrt_llm._torch.pyexecutor.py_executor_creator import create_py_executor

        inboxes, args = [SimpleQueue() for _ in range(self.args.tensor_parallel_size)], pickle.dumps(self.args)
        return [
            create_py_executor(pickle.loads(args), Communicator(rank, inboxes), self.requests, self._respond)
            for rank in range(len(inboxes))
        ]

    def _respond(self, number, tokens, finished, error=""):
        self._results[number].responses.put((tokens, finished, error))
