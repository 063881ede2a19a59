"""Agent frameworks and lm-evaluation-harness, each with its default settings and only the base URL changed."""

import json
from contextlib import closing

import pytest

from tests.support.outside import MODEL
from tests.support.serving import Serve

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(900)]

AGENT_MODEL = "ibm-granite/granite-4.0-350m"  # SmolLM2 often repeats a call instead of answering.
TASK = """
from pydantic import BaseModel

found["cities"], found["results"] = [], []

def get_temperature(city: str) -> str:
    "Get the current temperature in a city."
    found["cities"].append(city)
    return f"It is 17 degrees in {city}."

class Weather(BaseModel):
    city: str
    degrees: int

QUESTION = "Use get_temperature to find the temperature in Lima, then tell me."
FACT = "It is 17 degrees in Lima. Give the city and the degrees."
"""
AGENTS_SDK = """
import asyncio
from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)  # which would send traces to OpenAI
agent = Agent(name="Weather", tools=[function_tool(get_temperature)])

async def main():
    found["text"] = (await Runner.run(agent, QUESTION)).final_output
    streamed = Runner.run_streamed(Agent(name="Typed", output_type=Weather), FACT)
    found["events"] = len([event async for event in streamed.stream_events()])
    found["results"].append(streamed.final_output.model_dump())

asyncio.run(main())
"""
PYDANTIC_AI = """
from pydantic_ai import Agent

found["text"] = Agent("openai:any", tools=[get_temperature]).run_sync(QUESTION).output
found["results"].append(Agent("openai:any", output_type=Weather).run_sync(FACT).output.model_dump())
"""
PYDANTIC_AI_PACKAGE = "pydantic-ai-slim[openai,anthropic]==2.85.0"
PROGRAMS = {"openai-agents==0.30.0": AGENTS_SDK, PYDANTIC_AI_PACKAGE: PYDANTIC_AI}


@pytest.fixture(scope="module")
def agent_server(tmp_path_factory, real):
    """Greedy by its own default, so that the frameworks need no setting and the test no luck."""
    folder = tmp_path_factory.mktemp("greedy")
    for file in real(AGENT_MODEL).folder.iterdir():
        (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    with closing(
        Serve(tmp_path_factory.mktemp("serve"), "--generation-config", target=folder, dtype="int8", mode="auto")
    ) as serve:
        yield serve.wait_for("Ready")


@pytest.fixture
def run(environment, agent_server):
    url = agent_server.url("openai")
    variables = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
        "OPENAI_API_KEY": "a",
        "ANTHROPIC_API_KEY": "a",
    }
    return lambda package, code: environment(package).evaluate(
        f"import os\nos.environ.update({variables})\n{TASK}{code}"
    )


@pytest.mark.parametrize("package", PROGRAMS)
def test_an_agent_calls_a_tool_and_gives_a_typed_result(run, package):
    found = run(package, PROGRAMS[package])
    assert (found["cities"], found["results"]) == (["Lima"], [{"city": "Lima", "degrees": 17}])
    assert "17" in found["text"]


def test_pydantic_ai_gets_a_typed_result_by_a_tool_of_anthropics_api_too(run):
    code = 'from pydantic_ai import Agent\nfound = Agent("anthropic:any", output_type=Weather).run_sync(FACT).output'
    assert run(PYDANTIC_AI_PACKAGE, f"{code}.model_dump()") == {"city": "Lima", "degrees": 17}


CAPITALS = {
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Japan": "Tokyo",
    "Norway": "Oslo",
    "Bhutan": "Thimphu",
    "Belize": "Belmopan",
    "Palau": "Ngerulmud",
    "Turkey": "Ankara",
}
EVALUATE = """
import lm_eval
from lm_eval.tasks import TaskManager

common = dict(dataset_path="json", dataset_kwargs={"data_files": {"test": DATA}}, test_split="test")
common["doc_to_text"] = "The capital of {{country}} is"
choice = dict(task="choice", output_type="multiple_choice", doc_to_choice="choices", doc_to_target="label")
choice["metric_list"] = [{"metric": "acc"}, {"metric": "acc_norm"}]
writing = dict(task="writing", output_type="generate_until", doc_to_target=" {{choices[label]}}")
writing |= dict(generation_kwargs={"until": [".", ","], "max_gen_toks": 12}, metric_list=[{"metric": "exact_match"}])
tasks, manager = [common | choice, common | writing], TaskManager(include_defaults=False)
done = lm_eval.simple_evaluate(*MODEL, tasks=tasks, device="cpu", task_manager=manager, bootstrap_iters=0)
found["scores"] = done["results"]
found |= {task: [each["filtered_resps"] for each in samples] for task, samples in done["samples"].items()}
"""


def test_lm_eval_scores_as_with_its_own_transformers_back_end_in_every_mode(environment, real, tmp_path):
    choices, folder = list(CAPITALS.values()), str(real(MODEL).folder)
    rows = ({"country": country, "choices": choices, "label": index} for index, country in enumerate(CAPITALS))
    (data := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    harness = environment("lm-eval[api,hf]==0.4.13", "torch==2.13.0")

    def evaluate(model, arguments):
        return harness.evaluate(f"DATA, MODEL = {str(data)!r}, {model, arguments}\n{EVALUATE}")

    own = evaluate("hf", {"pretrained": folder, "dtype": "float32"})
    assert 0 < own["scores"]["writing"]["exact_match,none"] < 1
    for mode in ("ar", "sd", "ssd", "auto"):
        (scratch := tmp_path / mode).mkdir()
        with closing(Serve(scratch, target=folder, draft=folder, mode=mode)) as serve:
            ours = evaluate(
                "local-completions",
                {"model": folder, "base_url": f"{serve.wait_for('Ready').url('openai')}/v1/completions"},
            )
        assert (ours["scores"], ours["writing"]) == (own["scores"], own["writing"])
        for (score, is_greedy), (expected, should_be) in zip(
            *([pair for row in each["choice"] for pair in row] for each in (ours, own)), strict=True
        ):
            assert (score, is_greedy) == (pytest.approx(expected, abs=1e-3), should_be)
