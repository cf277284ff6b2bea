"""With `batch_invariant`, Triton's kernels give the same bits in any batch and mode, on a GPU or interpreted."""

import os
from dataclasses import replace

import pytest
import torch

from runtime import LLM, SamplingParams
from runtime.kernels import kernels_for
from runtime.kernels.cases import SWIGLU
from runtime.kernels.interface import Experts, Gate, Norm, Numerics, Routing
from runtime.kernels.quantised import WHOLE_ROW, WeightFormat, random_quantised
from runtime.kernels.reference import as_cached
from runtime.model.chunk import Chunk
from runtime.model.staging import pack_batch, upload, view_batch
from tests.families import FAMILIES
from tests.interpreter import prepare_for_batch_invariance
from tests.support import GPU, ROOT, write_checkpoint
from tests.test_kernels import REFERENCE, attention, close

ON_GPU = GPU.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float16  # The interpreter truncates to bfloat16, where a GPU rounds.
FORMATS = [None, WeightFormat(4, 32), WeightFormat(4, 128), WeightFormat(8, 64), WeightFormat(8, WHOLE_ROW, True)]


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("OUTRIDER_KERNELS", "triton")
    if not ON_GPU:
        prepare_for_batch_invariance(monkeypatch.setattr)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests/invariant_workers"), str(ROOT)]))
        monkeypatch.syspath_prepend(ROOT / "tests/invariant_workers")


def random(*shape):
    return torch.randn(shape).to(GPU, DTYPE)


def matrix_of(kernels, format, *shape):
    return kernels.pack(random_quantised(format, shape, DTYPE, GPU) if format else random(*shape) / shape[-1] ** 0.5)


def is_the_same_in_any_batch(compute, x, sizes):
    """Whether the last row's result is the same after any number of other rows."""
    first, *others = (compute(x[-size:].clone())[-1] for size in sizes)
    return all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_triton_matmuls(format):
    outputs, inputs, sizes = (2048, 4096, (1, 9, 30, 60, 100, 200, 500, 3000)) if ON_GPU else (48, 512, (1, 30, 130))
    x, norm = random(sizes[-1], inputs), Norm(torch.rand(inputs, device=GPU) + 0.5, 1e-6)
    usual, invariant = (kernels_for(GPU, numerics=Numerics(each)) for each in (False, True))
    matrix = matrix_of(invariant, format, outputs, inputs)
    assert is_the_same_in_any_batch(lambda x: invariant.linear(x, matrix, norm, float_out=True), x, sizes)
    assert is_the_same_in_any_batch(lambda x: invariant.linear(x, matrix, gate=Gate.SILU), x, sizes)
    assert not is_the_same_in_any_batch(lambda x: usual.linear(x, matrix, norm, float_out=True), x, sizes)
    close(invariant.linear(x, matrix, norm), REFERENCE.linear(x, matrix, norm))


@pytest.mark.parametrize("format", FORMATS[:2], ids=str)
def test_triton_experts(format):
    kernels = kernels_for(GPU, numerics=Numerics(batch_invariant=True))
    gate_up, down = (matrix_of(kernels, format, 3, *shape) for shape in ((64, 256), (256, 32)))
    experts = Experts(gate_up, down, SWIGLU, Routing(2))
    sizes = (1, 20, 70, 900) if ON_GPU else (1, 70)
    assert is_the_same_in_any_batch(
        lambda x: kernels.experts(x, x[:, :3].float().contiguous(), experts), random(sizes[-1], 256), sizes
    )


@pytest.mark.parametrize(("window", "kv_dtype"), [(0, DTYPE), (150, DTYPE), (0, torch.int8)], ids=str)
def test_triton_attention(window, kv_dtype):
    """A context's last queries are decoded, verified and prefilled, split over the GPU or not."""
    context, head_dim, longest = (9000, 128, 700) if ON_GPU else (330, 16, 40)
    kv = as_cached(random(-(-context // 16), 2, 1, 16, head_dim), kv_dtype)
    table, qkv = torch.randperm(len(kv)).tolist(), 2 * random(longest, 6 * head_dim)

    def last_rows(kernels, queries, neighbours):
        lengths = [1] * neighbours + [queries]
        chunks = [Chunk([0] * length, context - length, table) for length in lengths]
        packed = upload(pack_batch(chunks, [16], sum(lengths), len(chunks)), GPU)
        _, (batch,) = view_batch(packed, 1, sum(lengths), len(chunks), queries)
        rows = torch.cat([qkv[-1:].expand(neighbours, -1), qkv[-queries:]])
        return attention(kernels, rows, kv, batch, window)[neighbours:]

    def is_invariant(kernels):
        whole = last_rows(kernels, longest, 0)
        close(whole, last_rows(REFERENCE, longest, 0))
        batches = (1, 0), (1, 5), (1, 300 if ON_GPU else 9), (5, 0), (9, 1)
        return all(torch.equal(last_rows(kernels, *batch), whole[-batch[0] :]) for batch in batches)

    assert is_invariant(kernels_for(GPU, numerics=Numerics(batch_invariant=True)))
    assert window or kv_dtype == torch.int8 or not is_invariant(kernels_for(GPU))


SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPE |= {"num_hidden_layers": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1}
PROMPTS = [
    {"prompt_token_ids": [3 + place * step % 50 for place in range(length)]} for step, length in ((7, 126), (3, 14))
]
PARAMS = SamplingParams(seed=3, max_tokens=5, ignore_eos=True, logprobs=2, prompt_logprobs=0)


def numbers(folder, **options):
    """Every token and logprob, and the engine's statistics."""
    with LLM(folder, dtype="bfloat16", **{"batch_invariant": True, "max_model_len": 140} | options) as llm:
        results = llm.generate(PROMPTS, [replace(PARAMS, temperature=temperature) for temperature in (0, 1)])
        outputs = [(each.outputs[0].token_ids, each.outputs[0].logprobs, each.prompt_logprobs) for each in results]
        return outputs, llm.stats()


def write_model(folder, **settings):
    write_checkpoint(folder, **SHAPE | settings)
    for path in folder.glob("tokenizer*"):  # Its vocabulary is larger than this model's.
        path.unlink()
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("invariant"))


@pytest.fixture
def alone(model, found={}):  # noqa: B006 (it is found once, but under the patched interpreter)
    return found.get(model) or found.setdefault(model, numbers(model, max_num_seqs=1)[0])


@pytest.mark.xdist_group("batch-invariance")
class TestTritonEngines:
    def test_without_the_option_a_batch_changes_the_numbers(self, model):
        assert numbers(model, batch_invariant=False)[0] != numbers(model, batch_invariant=False, max_num_seqs=1)[0]

    def test_chunks_and_preemption(self, model, alone):
        outputs, stats = numbers(model, max_num_batched_tokens=50, kv_cache_tokens=144, enable_prefix_caching=False)
        assert outputs == alone and stats["preemptions"]

    def test_a_draft_model(self, model, alone):
        outputs, stats = numbers(model, draft_model=model, draft_quantization="int8", num_speculative_tokens=3)
        assert outputs == alone and stats["accepted_tokens"]

    def test_a_pipeline(self, model, alone):
        assert numbers(model, pipeline_parallel_size=2)[0] == alone

    def test_a_pool(self, model, alone):
        pool = {"draft_workers": 1, "target_workers": 1, "max_num_seqs": 2, "max_num_batched_tokens": 16}
        outputs, stats = numbers(model, draft_model=model, num_speculative_tokens=2, **pool)
        assert outputs == alone and stats["accepted_tokens"]

    def test_recurrent_layers_and_experts(self, tmp_path):
        settings = FAMILIES["qwen3.5 moe"] | SHAPE | {"layer_types": ["linear_attention", "full_attention"]}
        hybrid = write_model(tmp_path, **settings | {"linear_num_key_heads": 1, "linear_num_value_heads": 1})
        assert numbers(hybrid, max_num_batched_tokens=37)[0] == numbers(hybrid, max_num_seqs=1)[0]
