"""What the three models of the ensemble share. They are decoupled: each request has a sender for its responses."""

from typing import Any

import triton_python_backend_utils as pb_utils

from triton_ssd.backend.base import TritonModel
from triton_ssd.backend.messages import error_response


class DecoupledModel(TritonModel):
    def start(self, request: Any, sender: Any) -> None:
        """Answer the request, now or later. An exception becomes its only response."""
        raise NotImplementedError

    def execute(self, requests: list[Any]) -> None:
        with self.heartbeat.working():
            for request in requests:
                sender = request.get_response_sender()
                try:
                    self.start(request, sender)
                except Exception as error:
                    send(sender, error_response(error), last=True)


def send(sender: Any, response: Any, last: bool) -> None:
    """The final flag goes with the last data. Sent alone, it can reach the client as an extra, empty message."""
    sender.send(response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0)
