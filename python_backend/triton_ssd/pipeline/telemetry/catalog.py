"""Every metric, declared once. They are raw counts and times: rates are left to queries."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 5.0, 7.5, 10.0, 15.0, 30.0, 60.0, 120.0, 300.0, 900.0, 3600.0),
)


class Kind(StrEnum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Kind
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()

    def __call__(self, *values: object) -> "Series":
        return Series(self, tuple(map(str, values)))


class Series(NamedTuple):
    metric: Metric
    values: tuple[str, ...]  # one for each of the metric's labels

    @property
    def labels(self) -> dict[str, str]:
        return dict(zip(self.metric.labels, self.values, strict=True))


METRICS: list[Metric] = []


def _declare(name: str, kind: Kind, text: str, labels: tuple[str, ...] = (), buckets: tuple[float, ...] = ()) -> Metric:
    METRICS.append(Metric(f"ssd_{name}", kind, text, labels, buckets))
    return METRICS[-1]


def _counter(name: str, text: str, *labels: str) -> Metric:
    return _declare(f"{name}_total", Kind.COUNTER, text, labels)


def _gauge(name: str, text: str, *labels: str) -> Metric:
    return _declare(name, Kind.GAUGE, text, labels)


def _times(name: str, text: str) -> Metric:
    return _declare(f"{name}_seconds", Kind.HISTOGRAM, text, buckets=_SECONDS)


API_REQUESTS = _counter("api_requests", "Requests on any port that have ended, refused ones too.", "route", "status")
REQUESTS = _counter("requests", "Generations that have ended. Each choice of an answer is one.", "finish_reason")
RUNNING = _gauge("requests_running", "Requests in the current round.")
WAITING = _gauge("requests_waiting", "Requests in the queue.")
PREEMPTIONS = _counter("preemptions", "Times that a running request gave up its KV, to be recomputed later.")
PROMPT_TOKENS = _counter("prompt_tokens", "Prompt tokens of the ended requests that got a first token.")
CACHED_TOKENS = _counter("cached_prompt_tokens", "Those of them whose KV the target reused.")
OUTPUT_TOKENS = _counter("output_tokens", "Generated tokens.")

QUEUE_TIME = _times("queue", "Time that a request waited before it ran.")
FIRST_TOKEN_TIME = _times("time_to_first_token", "From a request's arrival to its first token, queue included.")
INTER_TOKEN_TIME = _times("inter_token_latency", "The pause before a request's next tokens. A round can give several.")
TOKEN_TIME = _times("time_per_output_token", "A request's decode time over its tokens after the first.")
REQUEST_TIME = _times("request", "From a request's arrival to its end, for those that got a first token.")

PROPOSALS = _counter("proposals", "Verified proposals of at least one token.")
DRAFTED = _counter("drafted_tokens", "Tokens along the deepest path of each of those proposals.")
NODES = _counter("proposed_nodes", "Tokens on all their paths. Each takes a row of a verification.")
ACCEPTED = _counter("accepted_tokens", "Drafted tokens that the target accepted.")
DRAFTED_AT = _counter(
    "drafted_tokens_by_position", "Drafted tokens by their depth in the proposal, from 0.", "position"
)
ACCEPTED_AT = _counter("accepted_tokens_by_position", "Accepted tokens by their depth in the proposal.", "position")
HITS = _counter("cache_hits", "Outcomes in `ssd` whose node the draft had already expanded.")
MISSES = _counter("cache_misses", "Outcomes whose node it had not.")
EVICTIONS = _counter("cache_evictions", "Expanded nodes that were dropped, because the text went another way.")
CROWDED_OUT = _counter("cache_crowded_out", "Nodes that a call's first draft step left out for `--cache-capacity`.")
BRANCHES = _gauge("cache_branches", "Expanded nodes in the trees of the running requests.")
FALLBACKS = _counter("fallbacks", "Times that a request wanted a proposal and its tree was empty.", "kind")
MATCHES = _counter("long_matches", "Proposals that held the token which lookup suggested.")

MODE_ROUNDS = _counter("request_rounds", "Rounds of single requests, by the mode that they ran in.", "mode")
CHOSEN = _gauge("auto_choice", "The latest choice of `auto`, and the batch that it was for.", "control")
FORECAST = _gauge("auto_forecast_tokens_per_second", "What `auto` then expected of each mode. 0: not measured.", "mode")

ROUNDS = _counter("rounds", "Rounds in which some request was decoding.")
ROUND_SECONDS = _counter("round_seconds", "Time in those rounds.")
BUBBLE_SECONDS = _counter("bubble_seconds", "The part of it in which verifier or speculator had no call out.", "part")

KV_TOKENS = _gauge("kv_tokens", "Room for KV, by what it holds.", "model", "state")
KV_RECENT = _gauge("kv_recent_tokens", "Room for the latest tokens in sliding and recurrent layers.", "model", "state")
KV_SEQUENCES = _gauge("kv_sequences", "The most requests whose recurrent states fit. 0: they need none.", "model")
DRAFT_UP = _gauge("draft_up", "0 while the draft is dead or hung and requests go unspeculated, else 1.")
TARGET_UP = _gauge("target_up", "0 while the target is dead or hung and requests fail, else 1.")
