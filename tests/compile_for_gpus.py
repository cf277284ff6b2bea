"""Compiles, for one real target, every launch that the engine makes. It needs a process without the interpreter."""

import functools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from runtime.kernels.interface import Numerics
from runtime.kernels.quantised import WeightFormat
from runtime.kernels.triton import TritonKernels
from runtime.kernels.triton.early_launch import run_chain
from runtime.kernels.triton.gpu import Gpu
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.runner import Runner
from tests.sass import early_writes

META = torch.device("meta")
READING_KERNELS = ("_attention", "_matmul", "_delta_rule")
compiled = {}


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(self, *args, grid, warmup, _run=JITFunction.run, **kwargs):
    kernel = _run(self, *args, grid=grid, warmup=True, **kwargs)
    compiled[kernel.hash] = kernel


class EveryVariant(TritonKernels):
    """Launches each case's other variants too, as the proofs do. Those of torch alone have nothing to compile."""

    def operation_for(self, case):
        def run_all(*arguments):
            variants = [each for each in self.variants(case)[:-1] if each.name != "grouped matmul"]
            results = [variant.run(*arguments) for variant in variants]
            if case.operation == "attention_for":
                return lambda *inputs: [attend(*inputs) for attend in results][-1]
            return results[0]

        return run_all


def compile_what_only_start_up_runs(kernels, config):
    if kernels.gpu.launches_early:
        run_chain(torch.empty(132, 128, device=META), 1, kernels.gpu)
    weights = torch.empty(64, 1024, dtype=config.dtype, device=META)
    codes, zeros, scales = (torch.empty_like(weights, dtype=each) for each in (torch.uint8, torch.uint8, torch.float16))
    kernels.search_scales(codes, scales, zeros, weights, weights[0].float(), WeightFormat(4, 64))


def unguarded_copies(ptx):
    """Copies into shared memory that no barrier parts from a wait for wgmma, which only one warp group has passed.

    The other may still be reading that memory (triton#11047).
    """
    count, waited = 0, False
    for instruction in re.findall(r"wgmma\.wait_group|bar(?:rier)?\.sync|cp\.async\.c[ag]", ptx):
        count += waited and instruction.startswith("cp")
        waited = instruction.startswith("wgmma")
    return count


def chained_dots(ttgir):
    """Whether a loop has several dots in Blackwell's tensor memory, so that one may feed another (triton#10821).

    Only innermost loops count, since pipelining copies a loop's first turn into the loop around it.
    """
    loops = re.findall(r"^(?=( +)(?! )[^\n]*scf\.for(.*?)^\1})", ttgir, re.MULTILINE | re.DOTALL)
    return any(body.count("ttng.tc_gen5_mma ") > 1 for _, body in loops if "scf.for" not in body)


@functools.cache  # models share kernels
def describe(kernel):
    """Disassembling is slow, so it is done only for kernels that move the weights or the cache, or use wgmma."""
    is_disassembled = kernel.name.endswith(READING_KERNELS) or "wgmma" in kernel.asm["ptx"]
    parts = ["-res-usage", "-sass"] if is_disassembled else ["-res-usage"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        dump = subprocess.run(
            [triton.knobs.nvidia.cuobjdump.path, *parts, file.name],
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    registers, threads = int(re.search(r"REG:(\d+)", dump)[1]), 32 * kernel.metadata.num_warps
    fitting = (
        2048 // threads,
        65536 // (-(-registers // 8) * 8 * threads),
        228 * 1024 // (kernel.metadata.shared + 1024),
    )
    buffers = re.findall(r"local_alloc.*memdesc<(\d+)x\d+x\d+xb?f16", kernel.asm["ttgir"])
    return {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "programs on an H100's processor": min(32, *fitting),
        "key buffers": min(map(int, buffers), default=0),
        "stack": int(re.search(r"STACK:(\d+)", dump)[1]),
        "tensor cores": match[0] if (match := re.search(r"(UTC)?HG?MMA", dump)) else None,
        "unguarded copies": unguarded_copies(kernel.asm["ptx"]),
        "early writes": len(early_writes(dump)),
        "chains dots in tensor memory": chained_dots(kernel.asm["ttgir"]),
        "flushes subnormals": bool(re.search(r"F(MUL|FMA)\.FTZ", dump)),
        "wide loads": bool(re.search(r"LDG(STS)?\.E\S*\.128", dump)),
    }


def main():
    triton.runtime.driver.set_active(Driver())
    JITFunction.run = compile_only
    torch._scaled_mm = lambda a, b, *_, out_dtype: a.new_empty(
        len(a), b.shape[1], dtype=out_dtype
    )  # It has no kernel of ours.
    report = {}
    for model in sys.argv[2:]:
        compiled.clear()
        folder, dtype, *settings = model.split(":")
        config = load_config(folder, dtype, **dict(setting.split("=") for setting in settings if "=" in setting))
        if "bidirectional" in settings:  # as a block drafter's attention is
            config = replace(config, kinds=[kind._replace(causal=False) for kind in config.kinds])
        numerics = Numerics("batch_invariant" in settings, fp8_activations=True)
        kernels = (EveryVariant if "every variant" in settings else TritonKernels)(META, numerics)
        kernels.gpu = Gpu(132, *divmod(int(sys.argv[1]), 10))
        first = min(config.most_stages - 1, config.layers - (3 if "nemotron" in folder else 2))  # one of each kind
        stage = Stage(config, DummyWeights(config, META), kernels, range(first, config.layers))
        if "every variant" in settings:
            compile_what_only_start_up_runs(kernels, config)
        runner = Runner(stage, KVCache.allocate(CacheLayout(config, 16, stage.layer_numbers), 65536, META))
        runner.warm_up(2048)
        after_warm_up = len(compiled)
        for requests, length, context in (
            (1, 1, 5000),
            (3, 5, 17),
            (16, 1, 16),
            (17, 3, 0),
            (1, 700, 0),
            (33, 16, 300),
            (200, 1, 1),
        ):
            chunks = runner.scratch_chunks(requests, length, context)
            runner.sample(runner.forward(chunks, hidden=runner.stage.new_hidden(requests * length)), chunks)
        report[model] = {
            "after warm-up": len(compiled) - after_warm_up,
            "kernels": [describe(kernel) for kernel in compiled.values()],
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
