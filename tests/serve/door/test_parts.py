"""Properties of the door's own logic, without a server."""

import asyncio
import json
import random
import sys

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.utils import serialize_byte_tensor

from tests.support import wire
from triton_ssd.api.tensors import ALL_INPUTS
from triton_ssd.serve.door import structure
from triton_ssd.serve.door.bodies import generate_fields
from triton_ssd.serve.door.limits import MAX_VALUES, Budget, Claim, Limits, Refusal
from triton_ssd.serve.door.outbox import Backlog, Outbox
from triton_ssd.serve.door.tensors import check_message

quick = settings(max_examples=200, deadline=None, database=None)
texts = st.text('"\\[]{},aé', max_size=6)
scalars = st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats() | texts
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3))


def refusal(function, *arguments):
    try:
        function(*arguments)
    except Refusal as error:
        return str(error)
    return ""


def children(value):
    return list(value.values() if isinstance(value, dict) else value) if isinstance(value, dict | list) else None


def depth(value):
    return 0 if children(value) is None else 1 + max(map(depth, children(value)), default=0)


def size(value):
    """The values within it. An empty list or object counts as holding one."""
    return 0 if children(value) is None else sum(1 + size(child) for child in children(value)) or 1


@seed(1)
@quick
@given(values, st.booleans())
def test_structure_is_measured_as_a_parser_would_whatever_the_strings_hold(value, ascii_only):
    body = json.dumps(value, ensure_ascii=ascii_only).encode()
    for limit, measured in (("MAX_DEPTH", depth(value)), ("MAX_VALUES", size(value))):
        for allowed in {measured, measured - 1} - {0, -1}:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(structure, limit, allowed)
                assert bool(refusal(structure.check_structure, body)) == (measured > allowed)


@seed(1)
@quick
@given(values)
def test_json_is_read_and_written_as_the_library_would_at_once(value):
    text = json.dumps({"a": value}, ensure_ascii=False)
    assert structure.write_json(structure.read_object(text.encode())) == text


@pytest.mark.parametrize("number", [10**4000, 1.2345678901234567e-300], ids=["long", "tiny"])
def test_other_threads_can_run_between_the_numbers_of_a_body(number):
    """Python hands over the GIL only in its own frames. In one call into C, a body of these took half a second."""
    fields = {"a": [number] * 100}
    for function, argument in ((structure.read_object, json.dumps(fields).encode()), (structure.write_json, fields)):
        events = []
        sys.setprofile(lambda frame, event, _, events=events: events.append(event))
        try:
            function(argument)
        finally:
            sys.setprofile(None)
        assert events.count("call") >= 100


@seed(1)
@quick
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 200)), min_size=1, max_size=4), st.integers(0, 3))
def test_the_fields_of_a_message_are_counted_at_every_depth_and_a_packed_list_is_one(tensors, parameters):
    request = ModelInferRequest(id="\x2a\x00" * 100)  # which would be fields, if a string were looked into
    for strings, numbers in tensors:
        request.inputs.add(contents={"bytes_contents": [b""] * strings, "int_contents": [-1, *range(numbers)]})
    for name in range(parameters):
        request.parameters[str(name)].double_param = 0.5
    count = 1 + sum(3 + strings for strings, _ in tensors) + 4 * parameters
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(structure, "MAX_VALUES", count)
        assert structure.read_message(request.SerializeToString(), ModelInferRequest) == request
        patch.setattr(structure, "MAX_VALUES", count - 1)
        assert "fields" in refusal(structure.read_message, request.SerializeToString(), ModelInferRequest)


@seed(1)
@quick
@given(st.binary(max_size=24))
def test_any_end_of_a_long_message_is_parsed_or_refused(end):
    data = ModelInferRequest(id="a" * 2 * MAX_VALUES).SerializeToString() + end
    assert refusal(structure.read_message, data, ModelInferRequest) in ("", "the message is no ModelInferRequest")


@seed(1)
@settings(quick, max_examples=1000)
@given(st.sampled_from(list(ALL_INPUTS)), values.filter(lambda value: value is not None))
def test_a_field_is_refused_by_name_or_reaches_triton_as_it_was_meant(name, value):
    if message := refusal(generate_fields, {name: value}, ALL_INPUTS):
        assert message.startswith(f"{name}: ")
        return
    fields, tensor = generate_fields({name: value}, ALL_INPUTS), ALL_INPUTS[name]
    elements = fields[name]
    assert tensor.is_list or len(elements) == 1
    kind = {"BYTES": str, "BOOL": bool, "FP32": float}.get(tensor.datatype, int)
    assert {type(element) for element in elements} <= {kind}
    if ALL_INPUTS[name].json and elements == [json.dumps(value, ensure_ascii=False)]:
        return
    assert elements == [kind(each) for each in np.array(value, object).ravel()]
    if kind is int:
        limits = np.iinfo(tensor.datatype.lower())
        assert all(limits.min <= element <= limits.max for element in elements)


@seed(1)
@quick
@given(st.lists(st.binary(max_size=9), min_size=1, max_size=4), st.integers(-3, 3), st.integers(-1, 1))
def test_raw_strings_pass_only_if_they_fill_their_shape_exactly(strings, more_bytes, more_strings):
    raw, request = serialize_byte_tensor(np.array(strings, object)).item(), wire.message()
    del request.inputs[:]
    request.inputs.add(name="stop_words", datatype="BYTES", shape=[1, len(strings) + more_strings])
    request.raw_input_contents.append(raw + bytes(more_bytes) if more_bytes > 0 else raw[: len(raw) + more_bytes])
    assert bool(refusal(check_message, request, ALL_INPUTS)) == bool(more_bytes or more_strings)


def test_a_budget_is_never_exceeded_and_all_of_it_comes_back():
    budget, draw = Budget(10**6), random.Random(1)
    sizes = {Claim(budget): 0 for _ in range(5)}
    for _ in range(1000):
        claim, more = draw.choice(list(sizes)), draw.choice([100, 2**16, 3 * 10**5])
        fits = sum(max(0, size + more * (each is claim) - 2**16) for each, size in sizes.items()) <= 10**6
        assert bool(refusal(claim.grow, more)) != fits
        sizes[claim] += more * fits
        if draw.random() < 0.3:
            claim.close()
            del sizes[claim]
            sizes[Claim(budget)] = 0


@seed(1)
@settings(quick, max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 3000), max_size=12)), min_size=1, max_size=8))
def test_a_reader_gets_everything_in_order_whatever_the_others_leave_unread(clients):
    limits = Limits(1, unread_bytes=8000, all_unread_bytes=30_000)
    backlog, done = Backlog(limits), asyncio.Event()

    async def serve(reads, sizes):
        outbox, got = Outbox(backlog), []

        async def work():
            for item, each in enumerate(sizes):
                outbox.put(item, each)
                assert backlog.size <= limits.all_unread_bytes
                assert outbox.size <= limits.unread_bytes + 3256 + 256 * sizes.count(0)
                await asyncio.sleep(0)
                await asyncio.sleep(0)

        async def write(item):
            got.append(item)
            await (asyncio.sleep(0) if reads else asyncio.Event().wait())

        try:
            await outbox.relay(work(), write, done.wait())
        except Refusal:
            assert not reads
        assert got == list(range(len(sizes) if reads else len(got)))

    async def main():
        serving = asyncio.gather(*(serve(*client) for client in clients))
        for _ in range(100):
            await asyncio.sleep(0)
        done.set()
        await serving

    asyncio.run(main())
    assert (backlog.size, backlog.outboxes) == (0, set())


def test_an_answer_over_the_limit_may_end_before_the_client_has_read_it():
    got = []

    async def write(item):
        got.append(item)

    async def main():
        outbox = Outbox(Backlog(Limits(1, unread_bytes=8000, all_unread_bytes=30_000)))

        async def work():
            outbox.put("answer", 20_000)
            outbox.put("end", 0)

        await outbox.relay(work(), write)

    asyncio.run(main())
    assert got == ["answer", "end"]
