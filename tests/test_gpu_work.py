"""Where a GPU runtime is most easily slow, the calls made at real sizes show work of the right order.

`python -m bench.kernels` and `bench.startup` time the same things.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from runtime.executor.proofs.findings import Finding
from runtime.executor.proofs.kernels import CaseProof
from runtime.executor.proofs.site import Site
from runtime.executor.spec import ExecutorSpec
from runtime.kernels import cases
from runtime.kernels.cases import SWIGLU
from runtime.kernels.interface import CELL_POSITIONS, Experts, Numerics, Routing
from runtime.kernels.quantised import WHOLE_ROW, WeightFormat, random_quantised
from runtime.kernels.triton import TritonKernels
from runtime.kernels.triton.gpu import Gpu
from runtime.model.decoder import Stage
from runtime.model.graphs import Graphs, launch_bound_tokens
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import DummyWeights
from runtime.model.runner import Runner, computing_on
from tests.schemes import compressed_settings
from tests.support import GPU

META, H100, DTYPE = torch.device("meta"), Gpu(132, 9), torch.bfloat16
INT4, INT8, FP8 = WeightFormat(4, 64), WeightFormat(8, 64), WeightFormat(8, WHOLE_ROW, is_float=True)


class Call(NamedTuple):
    name: str
    grid: tuple = ()
    arguments: dict = {}  # noqa: RUF012


@pytest.fixture
def calls(monkeypatch):
    """Triton's launches and torch's matmuls, in order."""
    made = []

    def launch(kernel, *arguments, grid, **keywords):
        made.append(Call(kernel.fn.__name__, grid, dict(zip(kernel.arg_names, arguments, strict=False)) | keywords))

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments, keywords=None):
            if "mm" in (name := operation.overloadpacket.__name__):
                made.append(Call(name))
            return operation(*arguments, **keywords or {})

    for function in (JITFunction, InterpretedFunction):
        monkeypatch.setattr(function, "run", launch)
    with Matmuls():
        yield made


def names(calls):
    return [call.name for call in calls]


def on_an_h100(choices=None, **numerics):
    kernels = TritonKernels(META, Numerics(**numerics), choices)
    kernels.gpu = H100
    return kernels


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device=META)


def multiply(kernels, format, rows):
    kernels.linear(empty(rows, 12288), kernels.pack(random_quantised(format, (4096, 12288), DTYPE, META)))


@pytest.mark.parametrize("format", [INT4, INT8, FP8], ids=str)
@pytest.mark.parametrize("rows", [17, 32])
def test_up_to_32_rows_unpack_each_code_once_on_every_sm(calls, format, rows):
    multiply(on_an_h100(), format, rows)
    assert names(calls) == ["_tile_matmul", "_sum_splits"]
    _, grid, arguments = calls[0]
    unpacked = math.prod(grid) * arguments["BLOCK_N"] * arguments["STEPS_PER_SPLIT"] * arguments["STEP"]
    assert unpacked == 4096 * 12288 and math.prod(grid) >= 2 * H100.sms


@pytest.mark.parametrize("format", [INT4, INT8, FP8], ids=str)
def test_a_quantised_prefill_unpacks_once_for_cublas(calls, format):
    multiply(on_an_h100(), format, 4096)
    assert names(calls) == ["_dequantise", "mm"]


def test_an_fp8_prefill_unpacks_nothing(calls):
    multiply(on_an_h100(fp8_activations=True), FP8, 4096)
    assert names(calls) == ["_round_to_fp8", "_scaled_mm"]
    calls.clear()
    multiply(on_an_h100(fp8_activations=True, batch_invariant=True), FP8, 4096)
    assert names(calls) == ["_tile_matmul"]


@pytest.mark.parametrize("activations", [None, {"num_bits": 8, "type": "float", "dynamic": True}])
def test_activations_are_rounded_only_for_a_checkpoint_that_was_made_so(tmp_path, activations):
    settings = compressed_settings("float-quantized", type="float", num_bits=8, strategy="channel")
    settings["config_groups"]["group_0"]["input_activations"] = activations
    transformers.AutoConfig.for_model("qwen3", quantization_config=settings).save_pretrained(tmp_path)
    config = load_config(str(tmp_path), load_format="dummy", keeps_fp8=True)
    assert ExecutorSpec(config, None, [1]).numerics.fp8_activations == bool(activations)


def test_experts_in_prefill_take_whole_tiles_or_torchs_grouped_matmul(calls):
    kernels = on_an_h100()
    matrices = (kernels.pack(empty(*shape)) for shape in ((128, 1536, 2048), (128, 2048, 768)))
    experts, x = Experts(*matrices, SWIGLU, Routing(8)), empty(4096, 2048)
    logits = empty(4096, 128).float()
    case = cases.ExpertsCase(2048, DTYPE, 128, Routing(8), cases.MatrixShape(1536, 2048), cases.MatrixShape(2048, 768))
    kernels.experts(x, logits, experts)
    gate_up, down = (call.arguments for call in calls if call.name == "_expert_matmul")
    assert (gate_up["ROWS"], 2 * gate_up["BLOCK_N"]) == (down["ROWS"], down["BLOCK_N"]) == (128, 256)
    calls.clear()
    next(variant for variant in kernels.variants(case) if variant.name == "grouped matmul").run(
        x, logits, experts, None
    )
    assert names(calls) == ["_choose", "_grouped_mm", "_gated", "_grouped_mm", "_sum_choices"]


@pytest.mark.parametrize("name", ["grouped matmul", "FP8 cuBLAS"])
def test_torchs_variants_beside_triton_pass_their_proofs(monkeypatch, name):
    monkeypatch.setattr("runtime.executor.proofs.kernels.repeated", lambda finding, *_: finding)
    monkeypatch.setattr("runtime.executor.proofs.kernels.timed", lambda finding, *_: finding)
    kernels = TritonKernels(GPU, Numerics(fp8_activations=True))
    kernels.gpu = kernels.gpu._replace(generation=9, may_launch_early=False)
    if name == "grouped matmul":
        case = cases.ExpertsCase(
            66, DTYPE, 5, Routing(2), cases.MatrixShape(32, 16), cases.MatrixShape(16, 16), adds=True
        )
    else:
        case = cases.LinearCase(258, DTYPE, cases.MatrixShape(32, 128, FP8, is_biased=True, scale=0.5), adds=True)
    variant = next(variant for variant in kernels.variants(case) if variant.name == name)
    with computing_on(GPU):
        finding = CaseProof(case, kernels, Site(GPU, 8, 1, 8), DTYPE).prove(variant, None, Finding("", name))
    assert finding.error and not finding.failure


def test_a_recurrent_prefill_steps_by_chunks(calls):
    config = load_config("qwen3.5-0.8b", load_format="dummy")
    stage = Stage(config, DummyWeights(config, META), on_an_h100(), range(1, 2))
    runner = Runner(stage, KVCache.allocate(CacheLayout(config, 16), 2**14, META))
    runner.forward(runner.scratch_chunks(1, 4096), hidden=stage.new_hidden(4096))
    recurrence = [call for call in calls if "delta" in call.name or "chunks" in call.name]
    assert names(recurrence) == ["_delta_rule", "_prepare_chunks", "_scan_chunks", "_norm_chunks", "_delta_rule"]
    assert recurrence[1].grid == (4096 // CELL_POSITIONS, config.delta.value_heads)
    assert math.prod(recurrence[2].grid) >= 128


def test_quantising_a_matrix_is_one_launch(calls):
    outputs = (
        empty(4096, 12288, dtype=torch.uint8),
        empty(4096, 192, dtype=torch.half),
        empty(4096, 192, dtype=torch.uint8),
    )
    on_an_h100().search_scales(*outputs, empty(4096, 12288), empty(12288, dtype=torch.float32), INT4)
    assert names(calls) == ["_search_scales"]


@pytest.mark.parametrize(("model", "most"), [("qwen3-32b", 640), ("qwen3-8b", 1408), ("qwen3-0.6b", 8192)])
def test_a_long_prefill_is_never_padded(model, most):
    config, captured = load_config(model, load_format="dummy"), []
    assert launch_bound_tokens(config) == launch_bound_tokens(replace(config, dtype_name="float32")) == most
    graphs = Graphs(print, torch.empty(0, 1), 1024, most, (1,), [4], record=captured.append)
    assert graphs.shape_for(most + 1, 1, most + 1) is None and len(captured) < 110
