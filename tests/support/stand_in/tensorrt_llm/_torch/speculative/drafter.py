from abc import ABC, abstractmethod


class Drafter(ABC):
    def __init__(self, max_draft_len=None, max_total_draft_tokens=None, max_concurrency=None, draft_len_schedule=None):
        self._static_max_total_draft_tokens = max_total_draft_tokens

    @abstractmethod
    def prepare_draft_tokens(self, scheduled_requests, resource_manager=None): ...

    def pad_draft_tokens_for_cuda_graph(self, scheduled_requests):
        for request in scheduled_requests.generation_requests:
            request.py_draft_tokens.extend([0] * (self._static_max_total_draft_tokens - len(request.py_draft_tokens)))
