import logging
import math
import re
import subprocess
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import grpc
import httpx
import pytest

from tests.support import wire
from tests.support.commands import wait_until
from tests.support.door import logged
from tests.support.monitoring import alerts, dashboard, needs_prometheus, running_prometheus
from tests.support.serving import HTTP
from triton_ssd.pipeline.telemetry.catalog import METRICS
from triton_ssd.serve.door.limits import MAX_BODY_BYTES
from triton_ssd_client import Client

MODES = ("ssd", "sd", "ar", "auto")
SECRET = "The password is swordfish, and nobody may read it."


def scrape(server):
    return httpx.get(f"http://127.0.0.1:{server.settings.metrics_port}/metrics", trust_env=False, timeout=60).text


def values(server):
    return Counter({name: float(value) for name, value in re.findall(r"^(ssd_\S+) (\S+)$", scrape(server), re.M)})


def send_traffic(server):
    with Client(server.url(), timeout=60) as client:
        return [client.generate(SECRET, max_tokens=40, ignore_eos=True, mode=mode) for mode in MODES]


def test_the_port_has_every_metric_and_they_agree_with_the_answers(server):
    before, answers = values(server), send_traffic(server)

    def total(name):
        return sum(getattr(answer.stats, name) for answer in answers)

    expected = {
        'ssd_requests_total{finish_reason="length"}': len(MODES),
        "ssd_prompt_tokens_total": len(MODES) * len(SECRET),
        "ssd_cached_prompt_tokens_total": total("cached_tokens"),
        "ssd_output_tokens_total": len(MODES) * 40,
        "ssd_drafted_tokens_total": total("drafted"),
        "ssd_accepted_tokens_total": total("accepted"),
        "ssd_cache_hits_total": total("cache_hits"),
        "ssd_cache_misses_total": total("cache_misses"),
        "ssd_time_to_first_token_seconds_count": len(MODES),
        "ssd_inter_token_latency_seconds_count": total("rounds") - len(MODES),
        "ssd_request_seconds_count": len(MODES),
    }
    with suppress(AssertionError):  # The next line tells more.
        wait_until(lambda: values(server) - before >= Counter(expected), timeout=30)
    assert {name: (values(server) - before)[name] for name in expected} == expected
    assert dict(re.findall(r"# TYPE (ssd_\S+) (\S+)", scrape(server))) == {each.name: each.kind for each in METRICS}
    assert values(server)["ssd_draft_up"] == values(server)["ssd_target_up"] == 1
    wait_until(lambda: values(server)['ssd_kv_tokens{model="target",state="in_use"}'] == 0)
    assert values(server)['ssd_kv_tokens{model="target",state="reusable"}'] >= len(SECRET)


def test_a_request_gets_one_log_line_whatever_its_id_and_never_its_text(server):
    label = "order/7 finish_reason=error not found\n[triton-ssd CRITICAL target] é\u2028"
    body = {"id": label, "text_input": SECRET, "max_tokens": 5, "ignore_eos": True}
    httpx.post(f"{server.url('http')}/v2/models/ensemble/generate", json=body, trust_env=False, timeout=60)
    wait_until(lambda: server.log.path.read_text().count("id=order/7") == 2)
    lines = server.log.new_lines()
    access, line = sorted(line for line in lines if "order/7" in line.text)
    assert (access.level, access.model, line.level, line.model) == (logging.INFO, "door", logging.INFO, "orchestrator")
    assert " route=/v2/models/{model}/generate status=200 cause=- field=- client=127.0.0.1 " in access.text
    assert re.findall(r"(?:finish_reason|output_tokens)=(\w+)", line.text) == ["length", "5"]
    assert max(line.level for line in lines) < logging.ERROR
    assert server.log.triton_errors == []
    assert "swordfish" not in server.log.path.read_text()


def test_what_is_refused_behind_the_door_is_logged_and_counted_and_tokenizing_is_no_generation(server):
    def post(port, path, label, **body):
        return HTTP.post(server.url(port) + path, json=body, headers={"x-request-id": label}).status_code

    before, generate = values(server), "/v2/models/ensemble/generate"
    assert post("openai", "/tokenize", "tokenized", prompt=SECRET) == 200
    assert post("openai", "/v1/completions", "mistyped", prompt="a", n=SECRET) == 400
    assert post("openai", "/v1/completions", "long", prompt=SECRET * 2000) == 400
    assert post("http", generate, "unknown", text_input="a", mode=SECRET) == 400
    post("http", f"{generate}_stream", "streamed", text_input="a", mode=SECRET)
    with wire.channel(SimpleNamespace(ports={"grpc": server.settings.grpc_port})) as channel:
        list(wire.stream(channel, [wire.message(label="bad", mode=SECRET), wire.message(label="good", max_tokens=1)]))
        with pytest.raises(grpc.RpcError):
            list(wire.stream(channel, [bytes(2 * MAX_BODY_BYTES)], metadata=[("x-request-id", "huge")]))
    expected = {
        **dict.fromkeys(("tokenized", "good"), (200, "-", "-")),
        **dict.fromkeys(("unknown", "streamed", "bad"), (400, "invalid", "mode")),
        "mistyped": (400, "invalid", "n"),
        "long": (400, "too_long", "prompt"),
        "huge": (499, "client_left", "-"),  # gRPC ends the call, and does not tell the server why.
    }
    assert {label: logged(server.log.path, label) for label in expected} == expected
    assert "swordfish" not in server.log.path.read_text()
    wait_until(lambda: (values(server) - before)["ssd_request_seconds_count"])
    risen = values(server) - before
    assert sum(count for name, count in risen.items() if name.startswith("ssd_requests_total")) == 1
    assert risen['ssd_api_requests_total{route="/v1/completions",status="400"}'] == 2
    assert risen['ssd_api_requests_total{route="/tokenize",status="200"}'] == 1


@needs_prometheus
def test_promtool_finds_no_fault_in_our_metrics(server):
    ours = "".join(line for line in scrape(server).splitlines(keepends=True) if re.match(r"(# \w+ )?ssd_", line))
    assert ours
    subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, check=True, timeout=60)


@needs_prometheus
def test_every_query_of_the_dashboard_and_the_alerts_finds_data(server, tmp_path):
    panels = [target["expr"] for panel in dashboard()["panels"] for target in panel.get("targets", ())]
    instance = f"127.0.0.1:{server.settings.metrics_port}"
    queries = [query.replace("$instance", instance).replace("$__rate_interval", "5m") for query in panels]
    # No alert fires on a healthy server, so each is tried without its threshold.
    queries += [re.fullmatch(r"(.+)\s(?:==|<|>) [\d.]+", rule["expr"], re.S)[1] for rule in alerts()]
    queries.append(re.fullmatch(r"label_values\((.+), instance\)", dashboard()["templating"]["list"][1]["query"])[1])

    with running_prometheus(tmp_path, server.settings.metrics_port) as api:

        def finds_data(query):
            with suppress(httpx.ConnectError):  # while it starts
                reply = api.get("/query", params={"query": query})
                if reply.status_code == 400:
                    pytest.fail(f"{query}: {reply.text}")
                found = reply.json()["data"]["result"] if reply.is_success else []
                return any(math.isfinite(float(series["value"][1])) for series in found)

        def all_find_data():
            send_traffic(server)  # A rate needs a rise between two scrapes.
            queries[:] = [query for query in queries if not finds_data(query)]
            return not queries

        wait_until(lambda: finds_data("up == 1"))
        with suppress(AssertionError):
            wait_until(all_find_data, timeout=60)
        assert queries == []

        def health():
            return [rule["health"] for rule in api.get("/rules").json()["data"]["groups"][0]["rules"]]

        wait_until(lambda: "unknown" not in health())
        assert health() == ["ok"] * len(alerts())
