"""Runs another project's program, in a virtual environment that has nothing of ours."""

import json
import os
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT = "1, 2, 3,"

_OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Environment:
    folder: Path

    def run(self, program, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        path = {"PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
        done = subprocess.run(
            [self.folder / "bin" / program, *map(str, arguments)],
            env=inherited | _OFFLINE | path | variables,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def evaluate(self, source):
        """What the source leaves in `found`."""
        program = f"import json\nfound = {{}}\n{textwrap.dedent(source)}\nprint(json.dumps(found))"
        return json.loads(self.run("python", "-c", program).splitlines()[-1])
