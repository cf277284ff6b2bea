"""Each operation three times: Triton for GPUs, native code for CPUs, and a plain PyTorch reference."""

import os

import torch

from runtime.kernels.interface import Attention as Attention
from runtime.kernels.interface import Batch as Batch
from runtime.kernels.interface import Cells as Cells
from runtime.kernels.interface import DeltaRule as DeltaRule
from runtime.kernels.interface import Experts as Experts
from runtime.kernels.interface import Forward as Forward
from runtime.kernels.interface import Gate as Gate
from runtime.kernels.interface import Kernels as Kernels
from runtime.kernels.interface import Matrix as Matrix
from runtime.kernels.interface import Norm as Norm
from runtime.kernels.interface import Penalised as Penalised
from runtime.kernels.interface import Rotary as Rotary


def kernels_for(device: torch.device, name: str | None = None) -> Kernels:
    """The tuned back end of `device`, unless `name` or OUTRIDER_KERNELS asks for another."""
    name = name or os.environ.get("OUTRIDER_KERNELS")
    if name == "reference":
        from runtime.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    if name == "triton" or (name is None and device.type != "cpu"):
        from runtime.kernels.triton import TritonKernels

        return TritonKernels(device)
    from runtime.kernels.native import NativeKernels, instruction_sets

    available = instruction_sets() if device.type == "cpu" else ["triton"]
    if name is not None and name not in available:
        raise ValueError(f"kernels {name!r} cannot run on this {device.type}; choose from {[*available, 'reference']}")
    return NativeKernels(name or available[0])
