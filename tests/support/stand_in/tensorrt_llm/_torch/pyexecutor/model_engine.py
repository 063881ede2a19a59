import inspect
import threading
from types import SimpleNamespace

import torch

from tests.support.gpu import HAS_GPU

_PADDED_TOKENS = 6
_GRAPH_SIZE = 4

_one_at_a_time = threading.Lock()


class PyTorchModelEngine:
    def __init__(self, args, rank, model):
        self.model, self._rank = model, rank
        self._pads = args.tensor_parallel_size > 1
        self._draft_len = args.speculative_config.max_draft_len if args.speculative_config else 0

    @torch.inference_mode()
    def forward(self, scheduled_requests):
        rows = []
        for request in scheduled_requests.context_requests:
            end = request.context_current_position + request.context_chunk_size
            rows.append(self._rows(request, request.get_tokens(0)[:end], 1))
        for request in scheduled_requests.generation_requests:
            assert len(request.py_draft_tokens) == self._draft_len
            rows.append(self._rows(request, request.get_tokens(0) + request.py_draft_tokens, 1 + self._draft_len))
        if not scheduled_requests.context_requests:  # a CUDA graph, whose dummies are still there for the processors
            dummy = SimpleNamespace(py_logits_post_processors=None, py_draft_tokens=[0] * self._draft_len)
            dummies = [dummy] * (-len(rows) % _GRAPH_SIZE)
            rows += [torch.zeros_like(rows[0])] * len(dummies)
            decodes = scheduled_requests.generation_requests + dummies
            scheduled_requests = scheduled_requests._replace(generation_requests=decodes)
        logits = torch.cat(rows)
        if self._rank:  # Nothing says that the ranks round alike. This makes any disagreement show.
            logits = logits.flip(1)
        if self._pads:
            logits = torch.nn.functional.pad(logits, (0, _PADDED_TOKENS), value=1e4)
        outputs = {"logits": logits.cuda() if HAS_GPU else logits}
        self._execute_logit_post_processors(scheduled_requests, outputs)
        return outputs

    def _rows(self, request, tokens, count):
        with _one_at_a_time:
            rows = self.model.logits(tuple(tokens))[-count:]
        return rows.roll(1, 1) if request.reused_stale_blocks else rows

    def _execute_logit_post_processors(self, scheduled_requests, outputs):
        """A row for each request, by its place in the batch, and for every chunk of a prompt."""
        for place, request in enumerate(scheduled_requests.all_requests()):
            for processor in request.py_logits_post_processors or ():
                assert 4 <= len(inspect.signature(processor).parameters) <= 5
                row = outputs["logits"][place].view(1, 1, -1)
                processor(request.py_request_id, row, [request.get_tokens(0)], None, None)
