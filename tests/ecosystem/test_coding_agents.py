"""Codex CLI, Claude Code, opencode and the Vercel AI SDK, each by its recipe in the manual."""

import json
import subprocess
import sys
from itertools import pairwise

import pytest

from tests.docs.markdown import ROOT
from tests.ecosystem.coding_agents import FINAL, RUNS, SCRIPTS

pytestmark = [pytest.mark.ecosystem, pytest.mark.timeout(1800)]

PACKAGES = [
    *("@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358", "opencode-ai@1.19.5"),
    *("ai@7.1.5", "@ai-sdk/openai@4.0.133", "@ai-sdk/anthropic@4.0.119", "@ai-sdk/openai-compatible@3.0.103"),
    "zod@4.6.7",
]
BLOCK = 16  # KV is reused in whole blocks of this many tokens.


@pytest.fixture(scope="module")
def report(tmp_path_factory, pytestconfig):
    packages, scratch = pytestconfig.cache.mkdir("npm"), tmp_path_factory.mktemp("agents")
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
    subprocess.run(["npm", "install", "--prefix", packages, *quiet, *PACKAGES], check=True, timeout=600)
    program = [sys.executable, "-m", "tests.ecosystem.coding_agents", packages / "node_modules", scratch]
    subprocess.run(["unshare", "--map-root-user", "--net", *program], cwd=ROOT, check=True)
    return json.loads((scratch / "report.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_an_agent_finishes_its_loop_and_each_turn_reuses_the_one_before(report, name):
    run, calls = report[name], SCRIPTS[RUNS[name][0]]
    assert (run["status"], FINAL in run["stdout"]) == (0, True), run["stderr"]
    assert {line["status"] for line in run["access"] if line["route"].startswith("/v1/")} == {"200"}
    # A request without tools, as for a title, gets nothing but the end token.
    turns = [line for line in run["request"] if int(line["output_tokens"]) > 1]
    assert len(turns) == len(calls) + 1
    for before, after in pairwise(turns):
        assert int(after["cached_tokens"]) >= int(before["prompt_tokens"]) + int(before["output_tokens"]) - BLOCK
