"""The log's line for each request."""

from datetime import UTC, datetime
from urllib.parse import quote

from triton_ssd.pipeline.observer import Summary


def request_line(ended_at: float, summary: Summary) -> str:
    stats = summary.stats
    fields = {
        "time": datetime.fromtimestamp(ended_at, UTC).isoformat(timespec="milliseconds"),
        # The client chooses it. Without spaces, brackets or line breaks it can pass for no field, mark or error.
        "id": quote(summary.label, safe="/:", errors="replace") or "-",
        "finish_reason": summary.ending,
        "mode": summary.mode,
        "prompt_tokens": summary.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        "output_tokens": summary.output_tokens,
        "rounds": stats.rounds,
        "drafted": stats.drafted,
        "accepted": stats.accepted,
        "cache_hits": stats.cache_hits,
        "cache_misses": stats.cache_misses,
        "preemptions": stats.preemptions,
        "queue_seconds": f"{stats.queue_seconds:.3f}",
        "prefill_seconds": f"{stats.prefill_seconds:.3f}",
        "decode_seconds": f"{stats.decode_seconds:.3f}",
        "total_seconds": f"{summary.seconds:.3f}",
    }
    return "request " + " ".join(f"{name}={value}" for name, value in fields.items())
