"""The one way to cancel a request: `cancel_message` takes its ticket to the orchestrator, which ends it.

A ticket is a request's unique name, as TENANT/CALLER/RANDOM. No client can guess another's.

There are two triggers, because neither can stand in for the other:

- The front door sends the message when its client leaves. It never cancels its call to Triton, which on HTTP would
  not notice before the first response, and on gRPC would never free the responses that were on their way.
- A stock tritonserver has no door, so the models poll Triton's own flag for a request that came without a ticket. An
  ensemble flags only the steps that it starts after the cancel. So postprocessing, which has a step for each chunk,
  polls and sends the message, and a request with nothing to stream has empty chunks as keep-alives.
"""

import hashlib
import secrets
from dataclasses import replace

import msgspec

from triton_ssd.api.envelopes import RequestEnvelope
from triton_ssd.pipeline.request import Request

KEEP_ALIVE_SECONDS = 0.2


def new_ticket(tenant: str = "", caller: str = "") -> str:
    return f"{tenant}/{caller}/{secrets.token_hex(16)}"


def cancel_message(ticket: str) -> bytes:
    """The orchestrator's input. It ignores a ticket that it does not know."""
    return msgspec.json.encode(RequestEnvelope(cancel=ticket))


def with_owner(request: Request, ticket: str) -> Request:
    """The request with the tenant and the caller of its ticket, whatever it said of them itself."""
    tenant, _, caller = ticket.rpartition("/")[0].rpartition("/")
    sampling = request.sampling
    if tenant:  # No salt that another tenant chooses can give the same hash.
        salted = f"{tenant}/{sampling.cache_salt}".encode()
        sampling = replace(sampling, cache_salt=hashlib.sha256(salted).hexdigest())
    return replace(request, sampling=sampling, tenant=tenant, fairness_key=caller)
