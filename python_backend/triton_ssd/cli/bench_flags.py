"""The flags of `bench` that say who is timed and on what, and the combinations that it refuses."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from triton_ssd.bench.peers import FLOAT_DTYPES, PEERS, PeerConfig
from triton_ssd.cli import measuring
from triton_ssd.cli.measuring import MaxTokens, NumPrompts, PromptFiles, Repeats, whole_numbers
from triton_ssd.config.settings import Settings
from triton_ssd.engines.choices import Dtype, EngineName
from triton_ssd.engines.vllm.installation import check_installation, find_python
from triton_ssd.errors import StartupError

if TYPE_CHECKING:
    from triton_ssd.bench.benchmark import Benchmark
    from triton_ssd.bench.lineup import Lineup

_ADD_A_MODE = "Add ar, sd or ssd to --modes."
_Text = str | None


def lineup_flags(
    modes: Annotated[
        str,
        typer.Option(
            metavar="LIST",
            help="The contenders: ar, sd, ssd, auto and the peers above. Speedups are over the first. A mode may have "
            "its own settings, as in ssd:lookahead=4:fallback=ngram, and is then left out of sweeps.",
        ),
    ] = "ar,sd,ssd,auto",
    lookaheads: Annotated[
        _Text, typer.Option(metavar="LIST", help="Time sd, ssd and vllm-draft at each, such as 3,5,default.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SETTING=A,B",
            help="Time sd and ssd at each value of proposal, confidence, long-match, fast-forward or guesses, or ssd "
            "at each of branches, spread or fallback. Repeat it for every combination. Any other setting needs a run "
            "for each value, which you compare by their speedups over ar.",
        ),
    ] = None,
    peer_dtypes: Annotated[
        _Text,
        typer.Option(
            metavar="LIST",
            help="Time Transformers in each, such as bfloat16,float32. Left out: the server's dtype, or bfloat16 in "
            "place of int8 and int4.",
        ),
    ] = None,
    openai: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=URL",
            help="Also time this running OpenAI-compatible server, such as llama=http://127.0.0.1:8080/v1. Add #MODEL "
            "if it has several. Requests ask it to use no cached prefix and no cut of the distribution. May be "
            "repeated.",
        ),
    ] = None,
    openai_key: Annotated[
        _Text, typer.Option(metavar="KEY", envvar="TRITON_SSD_OPENAI_KEY", help="It is sent to all of those servers.")
    ] = None,
) -> "Lineup":
    from triton_ssd.bench.lineup import Lineup, parse_lineup

    sweeps = list(vary or ())
    if lookaheads is not None:
        sweeps.insert(0, f"lookahead={lookaheads}")
    served, peers = parse_lineup(modes, sweeps, list(PEERS))
    dtypes = list(dict.fromkeys(part.strip() for part in peer_dtypes.lower().split(","))) if peer_dtypes else []
    if not set(dtypes) <= set(FLOAT_DTYPES):
        remedy = f"Use some of {','.join(FLOAT_DTYPES)}."
        raise StartupError(f"--peer-dtypes cannot be {peer_dtypes!r:.80}.", remedy)
    if dtypes and not peers:
        raise StartupError("--peer-dtypes has no peer to apply to.", "Add transformers to --modes.")
    return Lineup(served, PeerConfig(peers, list(map(Dtype, dtypes))), openai or (), openai_key)


def benchmark_flags(
    prompts: PromptFiles = None,
    num_prompts: NumPrompts = 6,
    max_tokens: MaxTokens = 64,
    repeats: Repeats = 2,
    temperatures: Annotated[str, typer.Option(metavar="LIST", help="Measure at each, such as 0,1. 0 is greedy.")] = "0",
    clients: Annotated[
        _Text,
        typer.Option(
            metavar="LIST",
            help="Also measure with this many clients, such as 4,16. They start together, each with its own prompt, "
            "and their speed includes the prefills.",
        ),
    ] = None,
    reuse_prompts: Annotated[
        bool,
        typer.Option(
            "--reuse-prompts",
            help="Prefill each prompt once for all modes. A sweep ends sooner, but times no first token and no peer.",
        ),
    ] = False,
    contexts: Annotated[
        _Text, typer.Option(metavar="LIST", help="Also time a round after prompts of so many tokens, such as 400,4000.")
    ] = None,
    second_turn: Annotated[
        int | None,
        typer.Option(metavar="TOKENS", min=1, help="Also time a chat's turn after so long a first, cached and cold."),
    ] = None,
    json_schema: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Hold every answer to this JSON schema, given without OpenAI's wrapper. The only peers that can be "
            "held to it are gateway and --openai servers.",
        ),
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Offer every prompt these tools: a JSON list in OpenAI's format, or a request with one. It allows "
            "no peer.",
        ),
    ] = None,
    simulate: Annotated[
        _Text,
        typer.Option(
            metavar="MS,MS",
            help="Run the real server as if the target verified 8 rows, and the draft took a step of 24, in these "
            "milliseconds, each on a GPU of its own. 6.83,1.79 is an 8B target and a 1B draft on an H100. Context "
            "length and prefill cost nothing more, and there are no peers. The models' answers are kept in "
            "~/.cache/triton-ssd/recordings, up to 512 MiB, which you may delete.",
        ),
    ] = None,
) -> "Benchmark":
    from triton_ssd.bench.benchmark import Benchmark
    from triton_ssd.bench.input_files import read_schema, read_tools
    from triton_ssd.bench.simulation import parse_costs
    from triton_ssd.bench.workload import Workload

    client_counts = sorted({1, *whole_numbers("--clients", clients)})
    workload = Workload(
        measuring.enough_questions(prompts, num_prompts, max(client_counts)),
        num_prompts,
        max_tokens,
        measuring.parse_temperatures("--temperatures", temperatures),
        client_counts,
        repeats,
        read_schema(json_schema) if json_schema else "",
        read_tools(tools) if tools else "",
    )
    costs = None if simulate is None else parse_costs(simulate)
    return Benchmark(workload, reuse_prompts, whole_numbers("--contexts", contexts), second_turn, costs)


def check_combination(lineup: "Lineup", benchmark: "Benchmark") -> None:
    if not lineup.served and (max(benchmark.workload.clients) > 1 or benchmark.contexts or benchmark.second_turn):
        raise StartupError("--clients, --contexts and --second-turn time the server.", _ADD_A_MODE)
    if lineup.has_peers and benchmark.reuse_prompts:
        raise StartupError("--reuse-prompts would give the server a start on its peers.", "Leave it out, or them.")
    if benchmark.simulated and (lineup.has_peers or benchmark.contexts or benchmark.second_turn):
        cause = "--simulate replays only the server's decoding of the prompts, with no cost for their prefill."
        raise StartupError(cause, "Leave out the peers, --contexts and --second-turn.")
    if benchmark.workload.schema and (benchmark.simulated or set(lineup.peers.names) - {"gateway"}):
        cause = "--json-schema holds only the server's modes, its gateway and --openai servers to a schema."
        raise StartupError(cause, "Leave out --simulate and the other peers.")
    if benchmark.workload.tools and (benchmark.simulated or lineup.has_peers):
        cause = "--tools offers tools only to the server's own modes."
        raise StartupError(cause, "Leave out --simulate and the peers.")


def check_installed(lineup: "Lineup", settings: Settings) -> None:
    """Refuses a missing vLLM now, since its peers load last."""
    if any(PEERS[name].baseline_of == EngineName.VLLM for name in lineup.peers.names):
        check_installation(find_python(settings.vllm_python))


def check_outputs(lineup: "Lineup", json_file: Path | None, plots: Path | None, timeline: Path | None) -> None:
    measuring.check_writable("--json", json_file)
    measuring.check_writable("--plots", plots)
    if plots and not find_spec("matplotlib"):
        raise StartupError("--plots needs matplotlib.", "Run: pip install matplotlib")
    if timeline and not lineup.served:
        raise StartupError("--timeline shows the server's own modes.", _ADD_A_MODE)
    measuring.check_timeline(timeline)
