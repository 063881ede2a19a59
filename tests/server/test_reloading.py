"""Under explicit model control, as Model Analyzer uses it."""

from tests.support.commands import wait_until
from tests.support.serving import ENDLESS, HTTP, LONG_CONTEXT, ROOM
from triton_ssd.serve.triton.process import is_alive


def test_a_replaced_orchestrator_ends_while_the_new_one_serves(serve, tiny):
    flags = ("--", "--model-control-mode=explicit", "--load-model=*")
    server = serve(*flags, target=tiny(**LONG_CONTEXT), mode="ar", drain_timeout=0, **ROOM).wait_for("Ready")
    old, config = server.stub("orchestrator"), HTTP.get(f"{server.url('http')}/v2/models/orchestrator/config")
    with server.paused("target"):
        early = server.start_request(max_tokens=30, ignore_eos=True)  # Triton keeps the old one until this ends.
        server.wait_for_requests(1)
        changed = {"parameters": {"config": config.text.replace('"ar"', '"sd"')}}
        HTTP.post(f"{server.url('http')}/v2/repository/models/orchestrator/load", json=changed).raise_for_status()
        late = server.start_request(**ENDLESS)
    assert len(early.result(60).token_ids) == 30
    wait_until(lambda: not is_alive(old), timeout=30)
    assert server.generate().stats.drafted > 0
    assert (late.done(), server.health()[:2]) == (False, (200, "ready"))
