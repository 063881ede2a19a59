"""From the residual stream to logits."""

from typing import NamedTuple

from triton_ssd.engines.local.decoder import SPAN
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, kernel, spliced
from triton_ssd.engines.native.cpu.loader import Loader
from triton_ssd.engines.native.cpu.matrix import Matrix
from triton_ssd.engines.native.cpu.rowwise import tanh
from triton_ssd.engines.native.cpu.stream import Stream, norm_rows, project_rows
from triton_ssd.engines.native.cpu.tasks import Worker, current_task, take_task
from triton_ssd.engines.native.cpu.vectors import WIDTH, load, splat, store
from triton_ssd.engines.native.tensors import Linear, ModelTensors


class HeadBlock(NamedTuple):
    norm: Floats
    matrix: Matrix
    cap: float  # on the logits, or 0 for none


def load_head(loader: Loader, tensors: ModelTensors, cap: float | None) -> HeadBlock:
    """The head keeps at least 8 bits, since its errors would reach the logits directly."""
    matrix = loader.matrix(Linear(tensors.head), format=loader.at_least_int8)
    return HeadBlock(loader.floats(tensors.final_norm), matrix, cap or 0.0)


@spliced
def run_head(
    instructions: InstructionSet, worker: Worker, stream: Stream, block: HeadBlock, wanted: Ints, logits: Floats
) -> None:
    norm_rows(instructions, worker, stream, wanted, block.norm, block.matrix)
    project_rows(instructions, worker, stream, wanted, block.matrix, logits)
    if block.cap:
        _cap_logits(worker, block.matrix.spans, block.cap, logits)


@kernel
def _cap_logits(worker: Worker, spans: Ints, cap: float, logits: Floats) -> None:
    parts, caps, inverse = worker.threads, splat(cap), splat(1 / cap)
    while take_task(worker, len(logits) * parts):
        row, part = divmod(current_task(worker), parts)
        for span in range(len(spans) * part // parts, len(spans) * (part + 1) // parts):
            for index in range(spans[span] * SPAN, (spans[span] + 1) * SPAN, WIDTH):
                store(logits[row], index, caps * tanh(load(logits[row], index) * inverse))
