"""Runs the manual's recipes for coding agents against a parrot, and reports what each came to.

It is a program of its own, so that the server and the clients can share a network namespace that has only loopback.
"""

import base64
import json
import re
import shutil
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.docs.markdown import ROOT, examples
from tests.support.commands import wait_until
from tests.support.parrot import write_parrot
from tests.support.serving import HTTP, Serve, log_fields

SECRET = "Ngerulmud"  # what notes.txt says
FINAL = "The notes name a capital."
_PICTURE = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="

_SHOW_NOTES = ("exec_command", {"cmd": "cat notes.txt"})
# The calls that the parrot makes, by the first of these tools that a client offers. The last call reads the notes.
SCRIPTS = {
    "exec": [
        ("clock.sleep", {"duration_ms": 1}),
        ("exec", {"input": 'text(await tools.exec_command({cmd: "cat notes.txt"}))'}),
    ],
    "apply_patch": [
        ("tool_search", {"query": "goal"}),
        ("goals.get_goal", {}),
        ("apply_patch", {"input": "*** Begin Patch\n*** Add File: new.txt\n+Hello\n*** End Patch\n"}),
        _SHOW_NOTES,
    ],
    "view_image": [("goals.get_goal", {}), ("view_image", {"path": "dot.png"}), _SHOW_NOTES],
    "Read": [
        ("Read", {"file_path": "dot.png"}),
        ("ToolSearch", {"max_results": 1, "query": "select:NotebookEdit"}),
        ("NotebookEdit", {"notebook_path": "none.ipynb", "new_source": "1"}),
        ("Bash", {"command": "cat notes.txt"}),
    ],
    "read": [("read", {"filePath": "dot.png"}), ("bash", {"command": "cat notes.txt"})],
    "readNotes": [("readNotes", {})],
}

# Each of the assistant's turns starts with a cue: its script and its step, or `end` once a result has the secret.
_TEMPLATE = """
{%- set offered = (tools or []) | map(attribute='function.name') | list %}
{%- set script = SCRIPTS | select('in', offered) | first | default('') %}
{%- set state = namespace(step=0, found=false) %}
{{- tools | tojson if tools }}
{%- for message in messages %}<|start|>{{ message.role }}
{%- if message.role == 'assistant' %} {{ script }} {{ state.step }}:{% set state.step = state.step + 1 %}
{{- '<think>' ~ message.reasoning_content ~ '</think>' if message.reasoning_content }}
{%- else %}:{% endif %}
{%- set state.found = state.found or (message.role == 'tool' and SECRET in message.content) %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
{%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant {{ 'end' if state.found else script ~ ' ' ~ state.step }}:{% endif %}
""".strip()

# Beside these, the clients get only a home and a PATH.
_QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_PURE": "1",
    "npm_config_offline": "true",
}
_QUIET_CODEX = "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"


def _recipe(language, word):
    (block,) = (each for each in examples(ROOT / "docs/clients.md", language) if word in each)
    return block


def _changed(recipe, changes):
    for old, new in changes.items():
        assert old in recipe
        recipe = recipe.replace(old, new)
    return recipe


def _sdk_runs():
    providers = {
        "openai": {},
        "anthropic": {"createOpenAI": "createAnthropic", "/openai": "/anthropic"},
        "compatible": {"createOpenAI": "createOpenAICompatible", "/openai": "/openai-compatible"},
    }
    providers["compatible"]["apiKey:"] = 'name: "ssd", includeUsage: true, apiKey:'
    thinking = 'providerOptions: { anthropic: { thinking: { type: "enabled", budgetTokens: 1024 } } },'
    providers["anthropic"]["prompt:"] = f"{thinking} prompt:"
    for name, changes in providers.items():
        for way in ("generateText", "streamText"):
            program = _changed(_recipe("js", "generateText"), changes | {"generateText": way})
            yield f"ai-sdk {name} {way}", ("readNotes", "node agent.mjs", {"agent.mjs": program})


_CODEX = _recipe("sh", "codex exec")
_OPENCODE = _recipe("json", "baseURL")
_IMAGES = {'"limit"': '"modalities": {"input": ["text", "image"], "output": ["text"]}, "limit"'}
# By name: the parrot's script, the command, and the files that it needs.
RUNS = {
    "codex": ("view_image", _CODEX, {}),
    "codex with its default model": ("exec", _changed(_CODEX, {"--model any": ""}), {}),
    "codex as for gpt-5.5": ("apply_patch", _changed(_CODEX, {"--model any": "--model gpt-5.5"}), {}),
    "claude": ("Read", _recipe("sh", "claude -p"), {}),
    "opencode": ("read", _recipe("sh", "opencode run"), {"opencode.json": _OPENCODE}),
    "opencode as for images": ("read", _recipe("sh", "opencode run"), {"opencode.json": _changed(_OPENCODE, _IMAGES)}),
    **dict(_sdk_runs()),
}


def _write_model(folder):
    answers = {"assistant end:": FINAL}
    for script, calls in SCRIPTS.items():
        for step, (name, arguments) in enumerate(calls):
            call = json.dumps({"name": name, "arguments": arguments})
            # The parrot sees only 32 tokens, and the call's name must not be further than that from what tells it.
            answers[f" {script} {step}:"] = f"<think>Hm.</think>Now {name}.<tool_call>\n{call}\n</tool_call>"
    template = _changed(_TEMPLATE, {"SCRIPTS": repr(list(SCRIPTS)), "SECRET": repr(SECRET)})
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return write_parrot(folder, template, answers, ["<|end|>", "<|start|>"], markers)


def _run(server, modules, home, command, files):
    (work := home / "work").mkdir(parents=True)
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(_QUIET_CODEX)
    (home / "node_modules").symlink_to(modules)
    (work / "dot.png").write_bytes(base64.b64decode(_PICTURE))
    for name, text in (files | {"notes.txt": SECRET}).items():
        (work / name).write_text(text)
    path = f"{modules / '.bin'}:{Path(shutil.which('node')).parent}:/usr/bin:/bin"
    known = len(server.log.read_text())
    done = subprocess.run(
        ["timeout", "--kill-after=5", "240", "bash", "-ec", f"git init -q\n{command}"],
        env=_QUIET | {"HOME": str(home), "PATH": path},
        cwd=work,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    _wait_for_the_log(server, home.name)
    log = server.log.read_text()[known:]
    lines = {kind: [log_fields(line) for line in re.findall(rf"\] {kind} (.*)", log)] for kind in ("request", "access")}
    return {"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr, **lines}


def _wait_for_the_log(server, label):
    """Requests are logged a moment after they end, and in that order. So this waits for the line of one more."""
    body, headers = {"prompt": "a", "max_tokens": 1}, {"x-request-id": label}
    HTTP.post(f"{server.url('openai')}/v1/completions", json=body, headers=headers).raise_for_status()
    wait_until(lambda: server.endings(label))


def main(modules, scratch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    settings = {"target": _write_model(scratch / "parrot"), "draft": "ngram", "mode": "sd", "openai_port": 9000}
    with closing(Serve(scratch, **settings)) as server:
        server.wait_for("Ready")
        report = {
            name: _run(server, modules, scratch / f"home-{index}", command, files)
            for index, (name, (_, command, files)) in enumerate(RUNS.items())
        }
    (scratch / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
