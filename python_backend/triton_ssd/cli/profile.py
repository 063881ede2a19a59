"""`triton-ssd profile`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from triton_ssd.cli import measuring
from triton_ssd.cli.console import Progress, console, resolved, started_server
from triton_ssd.cli.measuring import NumPrompts, PromptFiles, whole_numbers
from triton_ssd.cli.options import Verbose, with_settings
from triton_ssd.config.settings import SERVE_ONLY, Settings
from triton_ssd.errors import StartupError

_Text = str | None


def _numbers(text: str) -> object:
    return typer.Option(metavar="LIST", help=text)


@with_settings(*SERVE_ONLY)
def profile(
    settings: Settings,
    clients: Annotated[
        _Text, _numbers("The loads to measure, up to --max-sequences. The sweep has the lowest. [default: 1,2,4,8]")
    ] = None,
    lookaheads: Annotated[_Text, _numbers("The lookaheads to sweep. [default: 3,5,7]")] = None,
    branch_counts: Annotated[
        _Text, _numbers("In ssd, the branches to try with each, up to --cache-capacity. [default: 4,16]")
    ] = None,
    prompts: PromptFiles = None,
    num_prompts: NumPrompts = 4,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=2, max=2**31 - 1, help="Every answer's length.")] = 64,
    temperature: Annotated[str, typer.Option(metavar="NUMBER", help="That of the requests. 0 is greedy.")] = "0",
    output: Annotated[Path, typer.Option(file_okay=False, help="The folder for files and reports.")] = Path("profile"),
    force: Annotated[bool, typer.Option("--force", help="Replace `load` and `sweep` in that folder.")] = False,
    files_only: Annotated[
        bool, typer.Option("--files-only", help="Only write the tools' files. Each config.yaml says how to run it.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Triton's Model Analyzer measures that on a private server, and then sweeps the lookahead and the branches.

    The mode is ssd, or sd with `--mode sd` or `--draft ngram`. Prompts are cached, and a latency runs to the last
    token. Each row is measured once, over at least three passes through the prompts, so a default run sends 180
    requests or more. `tune` gives standard errors. On `vllm` and `trtllm`, each row pays for the longest lookahead.

    It takes model-analyzer and perf_analyzer from the PATH, or else installs them once from PyPI into
    ~/.cache/triton-ssd/profiling (0.5 GB). Their reports are HTML, or PDF if wkhtmltopdf is installed. To serve the
    winner, use the printed flags and not Model Analyzer's configurations.
    """
    from triton_ssd.bench.profiling.measure import TRITON_FLAGS, measure, server_settings, set_variant
    from triton_ssd.bench.profiling.plan import ProfilePlan
    from triton_ssd.bench.profiling.studies import Inputs, earlier_studies, write_studies
    from triton_ssd.bench.profiling.tables import show
    from triton_ssd.bench.profiling.tools import find_tools
    from triton_ssd.bench.workload import Workload
    from triton_ssd.serve.triton.runtime import find_runtime

    lists = {"--clients": clients, "--lookaheads": lookaheads, "--branch-counts": branch_counts}
    numbers = [whole_numbers(flag, text) for flag, text in lists.items()]
    if not force and (earlier := earlier_studies(output)):
        raise StartupError(f"{earlier[0]} exists.", "Add --force to replace it, or name another folder with --output.")
    measuring.check_writable("--output", output)
    settings = resolved(settings, elsewhere=files_only)
    plan = ProfilePlan.of(settings, *numbers)
    questions = measuring.enough_questions(prompts, num_prompts, max(plan.clients))
    temperatures = [measuring.one_temperature(temperature)]
    inputs = Inputs.of(settings, Workload(questions, num_prompts, max_tokens, temperatures, plan.clients))
    if files_only:
        write_studies(output, plan, inputs, settings.grpc_port)
        console.print(f"Wrote {output}.")
        return
    find_runtime()  # It explains a system that will not do, which a failed install would not.
    tools = find_tools(console.print)
    console.print(f"Tools:  {tools.model_analyzer}, {tools.perf_analyzer}", style="dim")
    starting = started_server(server_settings(settings, plan), verbose, TRITON_FLAGS, partial(set_variant, plan.served))
    with starting as server, Progress() as progress:
        measured = measure(server, tools, plan, inputs, output, progress.show)
    show(measuring.output, measured, plan, max_tokens, output)
