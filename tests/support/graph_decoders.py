"""Decoders of the CUDA path with buckets and stores of a test's own choice."""

import torch

from tests.support.gpu import new_queue
from tests.support.models import CONTEXT
from tests.support.pipeline import plan
from triton_ssd.engines.native.architecture import Architecture
from triton_ssd.engines.native.cuda.decoder import GraphDecoder
from triton_ssd.engines.native.decoder import new_pool
from triton_ssd.engines.native.reader import read_tensors
from triton_ssd.engines.planning.capacity import StoreSizes


def read_model(folder, context=CONTEXT):
    checkpoint = plan(folder).checkpoint
    shape = Architecture.read(checkpoint, context)
    return shape, read_tensors(checkpoint, shape)


def graph_decoder(shape, tensors, buckets, slots=20_000, places=None, dtype=torch.float32):
    footprint = shape.footprint
    sizes = StoreSizes(slots, (places or slots) if footprint.recent else 0, 12 if footprint.state else 0)
    return GraphDecoder(shape, tensors, new_pool(footprint, sizes), 8, dtype, new_queue(), buckets)


def with_buckets(folder, buckets, context=CONTEXT, **options):
    return graph_decoder(*read_model(folder, context), buckets, **options)
