import json
from xml.etree import ElementTree

from triton_ssd.bench.timeline import write_timelines
from triton_ssd_client import Event

EVENTS = [
    Event("target", "prefill", 0.001, 0.010, {"tokens": 1}),
    Event("draft", "draft", 0.010, 0.014, {}),
    Event("target", "verify", 0.015, 0.030, {"drafted": 4, "accepted": 2, "tokens": 3}),
    Event("draft", "branches", 0.016, 0.020, {"nodes": 8}),
    Event("cache", "hit", 0.0305, None, {}),
    Event("target", "verify", 0.031, 0.046, {"tokens": 5}),
    Event("draft", "branches", 0.032, None, {}),
]


def test_a_trace_has_the_draft_above_the_target_with_hits_and_bubbles(tmp_path):
    write_timelines(tmp_path / "trace.json", {"ssd": EVENTS, "cancelled in the queue": []})
    events = [each for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if each["pid"] == 1]
    threads = {each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"}
    lanes = {
        lane: [(each["name"], each["ts"], each.get("dur")) for each in events if "ts" in each and each["tid"] == thread]
        for lane, thread in threads.items()
    }
    assert sorted(threads, key=threads.get) == ["draft", "cache", "target"]
    assert lanes == {
        "draft": [("draft", 10_000, 4000), ("branches", 16_000, 4000), ("branches", 32_000, 14_000)],
        "cache": [("hit", 30_500, None)],
        "target": [
            *[("prefill", 1000, 9000), ("bubble", 10_000, 5000), ("verify", 15_000, 15_000)],
            *[("bubble", 30_000, 1000), ("verify", 31_000, 15_000)],
        ],
    }


def test_a_picture_counts_the_tokens_and_keeps_a_title_as_text(tmp_path):
    title = r"<b>$\x$ & co"
    write_timelines(tmp_path / "picture.SVG", {title: EVENTS, "one token": EVENTS[:1]})
    texts = {each.text for each in ElementTree.parse(tmp_path / "picture.SVG").findall(".//{*}text")}
    assert texts >= {title, "+3", "+5", "8 tokens", "0 tokens", "hit", "bubble"}
    assert "miss" not in texts
