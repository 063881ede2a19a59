"""The model as the decoder sees it: rows in, logits out."""

import copy
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Self

import numpy as np
import torch

from triton_ssd.engines.choices import Dtype
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cpu.blocks.branch import BranchBlock
from triton_ssd.engines.native.cpu.blocks.head import HeadBlock, load_head
from triton_ssd.engines.native.cpu.formats import FLOATS, WeightFormat
from triton_ssd.engines.native.cpu.forward import Builder, Model, count_stages, forward, new_caches
from triton_ssd.engines.native.cpu.instructions import InstructionSet
from triton_ssd.engines.native.cpu.jit import Floats, Ints, specialized
from triton_ssd.engines.native.cpu.kernel_cache import cached_kernels
from triton_ssd.engines.native.cpu.loader import Loader
from triton_ssd.engines.native.cpu.matrix import pack, unpack
from triton_ssd.engines.native.cpu.memory import zeros
from triton_ssd.engines.native.cpu.outliers import Record, find_outliers
from triton_ssd.engines.native.cpu.quantize import quantize_weights
from triton_ssd.engines.native.cpu.rows import Rows
from triton_ssd.engines.native.cpu.structs import by_reference
from triton_ssd.engines.native.cpu.tasks import new_workers
from triton_ssd.engines.native.rope import RotationTable, rotation_tables
from triton_ssd.engines.native.tensors import Linear, ModelTensors
from triton_ssd.engines.planning.capacity import StoreSizes
from triton_ssd.engines.planning.devices import Cores, pinned

_SAMPLE_SINKS = 32


class CpuModel:
    max_rows = 64  # More rows' activations would no longer fit a core's L2 cache.

    def __init__(
        self,
        arch: Architecture,
        tensors: ModelTensors,
        dtype: Dtype,
        sizes: StoreSizes,
        cores: Cores,
        instructions: InstructionSet,
    ) -> None:
        self._arch, self._sizes, self._cores, self._instructions = arch, sizes, cores, instructions
        self._kv = np.dtype(np.float32 if dtype == Dtype.FLOAT32 else np.uint16)
        loader, tables = Loader(instructions, dtype), rotation_tables(arch)
        builder = Builder(loader, arch, tensors, self.max_rows, len(cores.all))
        self._use(builder.model(new_caches(arch, tensors, tables, sizes, self._kv)))
        self._embedded, self._layer_table = builder.embedded, builder.layer_table
        self._head = load_head(loader, tensors, arch.logit_cap)
        if loader.format in FLOATS and tensors.head is tensors.embeddings:
            self._embeddings = self._head.matrix
        else:
            self._embeddings = loader.matrix(Linear(tensors.embeddings), format=loader.at_least_16_bits)
        # Helpers sleep between passes, so an idle model leaves its cores to the other one.
        self._helpers = [
            ThreadPoolExecutor(1, f"core{core}", os.sched_setaffinity, (0, cores.affinity(core)))
            for core in cores.all[1:]
        ]
        self._compile()
        torch.set_num_threads(1)  # Here torch only converts a few rows, and its idle threads would spin.
        loader.fill(len(cores.all))
        if loader.format not in FLOATS:
            self._find_outliers(tensors, tables)

    def with_rotations(self, tables: dict[str, RotationTable], tensors: ModelTensors) -> Self:
        """The same weights with other rotations, and so with stores of their own. Only one may run at a time."""
        twin = copy.copy(self)
        twin._use(self._model._replace(caches=new_caches(self._arch, tensors, tables, self._sizes, self._kv)))
        return twin

    def copy_states(self, copies: Sequence[tuple[int, int]]) -> None:
        recurrent = [cache.delta.states for cache in self._model.caches if len(cache.delta.states)]
        for (source, target), states in product(copies, recurrent):
            states[target] = states[source]

    def run(self, rows: Rows, spans: Ints | None = None) -> Floats:
        """Store the rows, and return [len(rows.wanted), padded vocabulary] logits, or only these spans of them."""
        if not all(0 <= token < self._arch.vocab_size for token in rows.tokens.tolist()):  # Kernels check no index.
            raise IndexError("a token is outside the vocabulary")
        head = self._head
        if spans is not None:
            head = head._replace(matrix=head.matrix._replace(spans=spans))
        return self._run(self._reference, head, rows)

    def _use(self, model: Model) -> None:
        self._model, self._reference, self._stages = model, by_reference(model), count_stages(model)

    def _run(self, reference: Model, head: HeadBlock, rows: Rows) -> Floats:
        self._embed(rows.tokens)
        logits = np.empty((len(rows.wanted), head.matrix.scales.shape[1]), np.float32)
        cores = self._cores.usable
        first, *others = new_workers(len(cores), self._stages)
        arguments = reference, by_reference(head), by_reference(rows), logits
        with pinned(self._cores.affinity(cores[0])):
            for helper, worker in zip(self._helpers, others, strict=False):
                helper.submit(self._forward, self._instructions, worker, *arguments)
            self._forward(self._instructions, first, *arguments)  # It returns once every task is done, by anyone.
        return logits

    def _embed(self, tokens: Ints) -> None:
        embedded = self._embedded[: len(tokens)]
        np.multiply(unpack(self._embeddings, tokens), self._arch.embedding_scale, out=embedded)
        self._model.stream.hidden[: len(tokens)] = embedded
        if self._layer_table:
            self._layer_table.look_up(tokens)

    def _find_outliers(self, tensors: ModelTensors, tables: dict[str, RotationTable]) -> None:
        """Find them by a pass over tokens from all over the vocabulary, each as the first of a sequence."""

        def recording(branch: BranchBlock) -> BranchBlock:
            choices = _SAMPLE_SINKS, branch.buffers.routing.experts.shape[1]
            neurons = zeros((*choices, branch.down.inputs), np.float32, sparse=True)
            return branch._replace(record=Record(np.zeros(choices, np.int32), neurons))

        layers = [layer._replace(branches=list(map(recording, layer.branches))) for layer in self._model.layers]
        caches = new_caches(self._arch, tensors, tables, StoreSizes(_SAMPLE_SINKS, _SAMPLE_SINKS), self._kv)
        rows = Rows.of_first_tokens(np.linspace(0, self._arch.vocab_size - 1, _SAMPLE_SINKS, dtype=np.int32))
        self._run(by_reference(self._model._replace(layers=layers, caches=caches)), self._head, rows)
        branches = [branch for layer in layers for branch in layer.branches]
        experts = [branch.experts for layer in tensors.layers for branch in layer.branches]
        records, outliers = [branch.record for branch in branches], [branch.outliers for branch in branches]
        with ThreadPoolExecutor(len(self._cores.all)) as pool:  # It reads most of a mixture's down projections again.
            list(pool.map(find_outliers, experts, records, outliers))

    def _compile(self) -> None:
        instructions, name = self._instructions, type(self._instructions).__name__
        ints, words, floats = np.empty(0, np.int32), np.empty((0, 0), np.int32), np.empty((0, 0), np.float32)
        (worker,) = new_workers(1, 0)
        with cached_kernels(f"{name}-packing", [quantize_weights, pack]):
            quantize_weights(instructions, WeightFormat.INT8.value, floats, 0, words, floats.ravel(), ints)
            for unit in (np.int16, np.int32):
                pack(np.empty((0, 0), unit), np.empty((0, 0, 0), unit), 0)
        # One compiled pass serves any model, with weights of any format.
        with cached_kernels(f"{name}-kv{8 * self._kv.itemsize}", [forward]):
            arguments = self._reference, by_reference(self._head), by_reference(Rows.of_first_tokens(ints)), floats
            self._forward = specialized(forward, instructions, worker, *arguments)
