"""Each operation three times: Triton for GPUs, native code for CPUs, and a plain PyTorch reference."""

import os
from collections.abc import Mapping

import torch

from runtime.kernels.interface import Kernels, Numerics


def reads_fp8(on_cpu: bool) -> bool:
    """Whether the back end that `kernels_for` gives can multiply by FP8 codes. Only the native one cannot."""
    return not on_cpu or os.environ.get("OUTRIDER_KERNELS") in ("reference", "triton")


def kernels_for(
    device: torch.device,
    name: str | None = None,
    numerics: Numerics = Numerics(),
    choices: Mapping[str, str] | None = None,
) -> Kernels:
    """The tuned back end of `device`, unless `name` or OUTRIDER_KERNELS asks for another.

    Only Triton's has `choices` of variants. The native kernels are always batch-invariant.
    """
    name = name or os.environ.get("OUTRIDER_KERNELS")
    if name == "reference":
        if numerics.batch_invariant:
            raise ValueError("the reference kernels are not batch-invariant; unset OUTRIDER_KERNELS")
        from runtime.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    if name == "triton" or (name is None and device.type != "cpu"):
        from runtime.kernels.triton import TritonKernels

        return TritonKernels(device, numerics, choices)
    from runtime.kernels.native import NativeKernels, instruction_sets

    available = instruction_sets() if device.type == "cpu" else ["triton"]
    if not available:
        raise ValueError("this copy of Outrider was built for another processor alone; install it again here")
    if name is not None and name not in available:
        raise ValueError(f"kernels {name!r} cannot run on this {device.type}; choose from {[*available, 'reference']}")
    return NativeKernels(name or available[0])
