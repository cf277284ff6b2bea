"""The GPU back end. Each case has variants, from Triton's kernels and cuBLAS down to PyTorch's plain operations.

`executor/proofs` tries them on the user's card, and gives this back end its `choices`.
"""

import importlib
import importlib.util
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from runtime.errors import first_line, warn_once
from runtime.kernels import cases
from runtime.kernels.dispatch import DispatchingKernels
from runtime.kernels.interface import EARLY_LAUNCH, PLAIN, Numerics, Variant
from runtime.kernels.reference import ReferenceKernels
from runtime.kernels.triton import attention, delta_rule, experts, fused, linear, masks, penalties, sample, scale_search
from runtime.kernels.triton.gpu import Gpu

_REFERENCE = ReferenceKernels()
# The reference reads values back from the device in these operations, so a CUDA graph cannot capture it.
_UNCAPTURABLE = cases.AttentionCase, cases.DeltaCase, cases.ExpertsCase, cases.RopeCase


def _flash_attention() -> Callable[..., Tensor] | None:
    if not importlib.util.find_spec("flash_attn"):
        return None
    try:
        return importlib.import_module("flash_attn").flash_attn_varlen_func
    except (ImportError, AttributeError) as error:
        # The package was built for another torch, or is flash-attn-4, which has no such call.
        warn_once(f"flash-attn is installed but unusable, so Triton's is used: {first_line(error)}")
        return None


class TritonKernels(DispatchingKernels):
    def __init__(
        self, device: torch.device, numerics: Numerics = Numerics(), choices: Mapping[str, str] | None = None
    ) -> None:
        """`choices` names the variant of each case. With none, each case takes its first variant, unproven."""
        if device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise ValueError("the Triton kernels run on a CPU only with TRITON_INTERPRET=1")
        self.gpu = Gpu.of(device)._replace(may_launch_early=choices is None or EARLY_LAUNCH in choices)
        self.launches_early = self.gpu.launches_early
        self._numerics = numerics
        self._choices = choices
        self._operations: dict[cases.Case, Callable[..., Any]] = {}
        self._flash = None if numerics.batch_invariant else _flash_attention()
        self.name = "triton+flash-attn" if self._flash else "triton"
        self.prefers_whole_prompts_eager = self._flash is not None

    def operation_for(self, case: cases.Case) -> Callable[..., Any]:
        if (operation := self._operations.get(case)) is None:
            operation = self._operations[case] = self._chosen(case).run
        return operation

    def _chosen(self, case: cases.Case) -> Variant:
        """The case's proven variant. A case that the proofs did not cover takes the reference, with a warning."""
        variants = self.variants(case)
        if self._choices is None:
            return variants[0]
        name = self._choices.get(str(case))
        if chosen := next((variant for variant in variants if variant.name == name), None):
            return chosen
        if self._numerics.batch_invariant:
            raise ValueError(f"batch_invariant needs a proven kernel, and there is none for {case}")
        if self._choices:  # If nothing at all is proven, the prover has said so.
            warn_once(f"no kernel is proven for {case}, so {PLAIN}'s slower operations run it")
        return variants[-1]

    def variants(self, case: cases.Case) -> list[Variant]:
        """The ways to run a case, from the one that is likely to be fastest to the reference."""
        plain = Variant(PLAIN, getattr(_REFERENCE, case.operation), not isinstance(case, _UNCAPTURABLE))
        return [*self._tuned_variants(case), plain]

    def _tuned_variants(self, case: cases.Case) -> list[Variant]:
        gpu = self.gpu
        invariant = self._numerics.batch_invariant
        match case:
            case cases.LinearCase():
                return linear.variants(case, self, gpu, self._numerics)
            case cases.ExpertsCase():
                return experts.variants(case, gpu, invariant)
            case cases.AttentionCase():
                return attention.variants(case, self._flash, gpu, invariant)
            case cases.DeltaCase():
                return delta_rule.variants(case, gpu, invariant)
        only_kernel: dict[str, Callable[..., Any]] = {
            "rms_norm": partial(fused.rms_norm, gpu=gpu),
            "rms_norm_columns": partial(fused.rms_norm_columns, gpu=gpu),
            "rope_store": partial(fused.rope_store, gpu=gpu),
            "gated": partial(fused.gated, gpu=gpu),
            "penalise": penalties.penalise,
            "mask": masks.mask,
            "sample": sample.sample,
            "search_scales": scale_search.search,
        }
        return [Variant("Triton", only_kernel[case.operation])]
