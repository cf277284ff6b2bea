"""Every tuned kernel against the reference: each CPU instruction set, and Triton on a GPU or in its interpreter."""

import importlib.machinery
import itertools
import struct
import sys
import types

import pytest
import torch

from runtime.errors import NO_TOKEN
from runtime.kernels import kernels_for
from runtime.kernels.cases import SWIGLU
from runtime.kernels.interface import Activation, AttentionRule, Experts, Gate, Norm, Penalised, Routing
from runtime.kernels.quantised import head_dim_of
from runtime.kernels.reference import ReferenceKernels, gumbel
from runtime.model.chunk import Chunk
from runtime.model.rope import rope_for, rotary_for
from runtime.model.sampling.sampler import noise_key
from runtime.model.staging import pack_batch, upload, view_batch
from runtime.paged_kv.cache import KVLayout, allocate_cache
from runtime.sequences.constraints import mask_of
from tests.support import CPU_BACKENDS, GPU

pytestmark = pytest.mark.xdist_group("kernels")
REFERENCE = ReferenceKernels()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ROPE = {"rope_type": "default", "rope_theta": 100}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


def rotary_of(parameters, head_dim, device):
    rope = parameters and rope_for(parameters, None, head_dim, context=32)
    return rotary_for(rope, 32, device)


def close(ours, reference):
    tolerance = TOLERANCE[reference.dtype]
    torch.testing.assert_close(ours, reference, atol=tolerance, rtol=tolerance, equal_nan=True)


def attention(kernels, qkv, kv, batch, window=0, causal=True, sinks=None, shares_kv=False):
    rule = AttentionRule(0.9 / head_dim_of(kv) ** 0.5, window, causal, sinks is not None, shares_kv)
    return kernels.attention_for(batch, qkv, kv, rule)(qkv, kv, sinks)


def make_batch(spans, block_size, device, first_block=1, padding=0):
    """`spans` is (earlier positions, queries) for each request, on shuffled blocks. Returns batch and chunks."""
    counts = [-(-(start + queries) // block_size) for start, queries in spans]
    tables = (torch.randperm(sum(counts)) + first_block).split(counts)
    chunks = [
        Chunk([0] * queries, start, table.tolist()) for (start, queries), table in zip(spans, tables, strict=True)
    ]
    tokens, requests = sum(queries for _, queries in spans) + padding, len(spans) + padding
    packed = upload(pack_batch(chunks, [block_size], tokens, requests), device)
    return view_batch(packed, 1, tokens, requests, max(queries for _, queries in spans))[1][0], chunks


def filled_cache(chunks, kv_heads, head_dim, block_size, dtype, device):
    """A middle layer of a cache that is NaN wherever no request has KV."""
    cache = torch.full(
        (max(max(chunk.blocks) for chunk in chunks) + 2, 3, 2, kv_heads, block_size, head_dim),
        torch.nan,
        dtype=dtype,
        device=device,
    )
    for chunk in chunks:
        positions = torch.arange(chunk.end)
        values = torch.randn(chunk.end, 2, kv_heads, head_dim).to(device, dtype)
        cache[:, 1][torch.tensor(chunk.blocks)[positions // block_size], :, :, positions % block_size] = values
    return cache


@every_dtype
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [(1, 64, 128), (1, 600, 200), (2, 33, 70), (5, 96, 17), (6, 40, 64), (7, 64, 200), (101, 18, 80)],
)
def test_linear(backend, dtype, rows, inputs, outputs):
    kernels, device = backend
    x, weights, bias = (
        torch.randn(shape).to(device, dtype) for shape in ((rows, inputs), (outputs, inputs), (outputs,))
    )
    weights /= inputs**0.5
    matrix = kernels.pack(weights, bias)
    expected = torch.nn.functional.linear(x.float(), weights.float(), bias.float()).to(dtype)
    close(kernels.linear(x, matrix), expected)
    assert kernels.linear(x, matrix, float_out=True).dtype == torch.float32
    close(kernels.linear(x, matrix, float_out=True).to(dtype), expected)
    if inputs % 2 == 0:
        tokens = torch.tensor([outputs - 1, 0, 3], dtype=torch.int32, device=device)
        assert torch.equal(kernels.embed(tokens, matrix), weights[tokens])


@every_dtype
@pytest.mark.parametrize("width", [64, 100, 1100])
def test_norms(backend, dtype, width):
    kernels, device = backend
    x, residual = (torch.randn(3, width).to(device, dtype) for _ in range(2))
    norm, narrow = (Norm(torch.randn(size, device=device), 1e-5) for size in (width, 24))
    close(kernels.rms_norm(x, norm), REFERENCE.rms_norm(x, norm))
    close(kernels.rms_norm(x, norm, residual.clone()), REFERENCE.rms_norm(x, norm, residual))
    close(kernels.rms_norm_columns(x.clone(), 16, narrow), REFERENCE.rms_norm_columns(x, 16, narrow))


ROTARIES = {
    "whole": ROPE,
    "partial": ROPE | {"partial_rotary_factor": 0.5},
    "scaled queries": ROPE | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 4},
    "none": None,
}


@every_dtype
@pytest.mark.parametrize("rope", ROTARIES)
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "normed"), [(4, 2, 16, 2), (7, 1, 80, 0), (2, 2, 12, 3)])
def test_rope_store_writes_its_slots_and_nothing_else(backend, dtype, rope, heads, kv_heads, head_dim, normed):
    kernels, device = backend
    batch, chunks = make_batch([(0, 5), (14, 3)], 16, device, padding=2)
    cache = filled_cache(chunks, kv_heads, head_dim, 16, dtype, device)
    qkv = torch.randn(10, (heads + 2 * kv_heads) * head_dim).to(device, dtype)
    norms = Norm(torch.randn(normed, head_dim).to(device), 1e-6) if normed else None
    rotary, their_cache = rotary_of(ROTARIES[rope], head_dim, device), cache.clone()
    qkv[2, -1], qkv[6, -head_dim] = torch.nan, torch.inf  # in values
    expected = REFERENCE.rope_store(qkv, their_cache[:, 1], batch, rotary, norms)
    close(kernels.rope_store(qkv, cache[:, 1], batch, rotary, norms)[:8], expected[:8])
    close(cache, their_cache)


def test_a_layer_that_shares_kv_rotates_its_queries_and_writes_nothing(backend):
    kernels, device = backend
    batch, chunks = make_batch([(0, 5), (40, 3)], 16, device)
    kv = filled_cache(chunks, 2, 16, 16, torch.float32, device)[:, 1]
    qkv, norms = torch.randn(8, 10 * 16).to(device), Norm(torch.randn(1, 16).to(device), 1e-6)
    rotary, before = rotary_for(rope_for(ROPE, None, 16, 64), 64, device), kv.clone()
    whole = REFERENCE.rope_store(qkv, kv.clone(), batch, rotary, norms)
    q = kernels.rope_store(qkv[:, : 6 * 16].contiguous(), kv, batch, rotary, norms, shares_kv=True)
    close(q, whole[:, : 6 * 16])
    torch.testing.assert_close(kv, before, atol=0, rtol=0, equal_nan=True)
    close(attention(kernels, q, kv, batch, shares_kv=True), attention(REFERENCE, whole, kv, batch))


def test_a_norm_by_groups(backend):
    kernels, device = backend
    x, gains = torch.randn(3, 60).to(device), torch.randn(3, 20).to(device)
    each = [REFERENCE.rms_norm(part, Norm(own, 1e-6)) for part, own in zip(x.split(20, dim=1), gains, strict=True)]
    close(kernels.rms_norm(x, Norm(gains, 1e-6)), torch.cat(each, dim=1))


@pytest.mark.parametrize(
    ("gate", "shape"), [(Gate.SIGMOID, (3, 1)), (Gate.RELU, (3, 37)), (Gate.GELU, (3, 37)), (Gate.IDENTITY, (1,))]
)
def test_gated(backend, gate, shape):
    kernels, device = backend
    x, gates = torch.randn(3, 37).to(device), 4 * torch.randn(shape).to(device)
    gates.view(-1)[2:3] = torch.nan
    close(kernels.gated(x.clone(), gates, gate), REFERENCE.gated(x, gates, gate))


def random_experts(kernels, device, dtype, count, routing, hidden, inner, activation=SWIGLU, with_vectors=False):
    generator = torch.Generator().manual_seed(0)
    matrices = []
    for shape, scale in (((count, inner * (1 + activation.has_halves), hidden), 1), ((count, hidden, inner), 0.7)):
        weights = (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(device, dtype)
        bias = torch.randn(shape[:2], generator=generator).to(device, dtype) if with_vectors else None
        matrices.append(kernels.pack(weights, bias, scale))
    score_biases, scales = torch.rand(2, count, generator=generator).to(device)
    by_expert = score_biases if routing.sigmoid else None, scales if with_vectors else None
    return Experts(*matrices, activation, routing, *by_expert)


@every_dtype
@pytest.mark.parametrize(
    ("tokens", "shape"),
    [
        (1, (8, Routing(2), 64, 32)),
        (5, (6, Routing(3, renormalise=False), 40, 17, Activation(Gate.GELU))),
        (1, (3, Routing(3), 33, 70)),
        (130, (3, Routing(2), 32, 16)),
        (5, (5, Routing(2), 40, 17, Activation(Gate.SILU, limit=0.8, alpha=1.7), True)),
        (9, (9, Routing(3, True, True, 3, 2), 40, 17, Activation(Gate.RELU, has_halves=False))),
        (5, (4, Routing(2, False, True), 16, 16)),
    ],
)
def test_experts(backend, dtype, tokens, shape):
    kernels, device = backend
    x, residual = (torch.randn(tokens, shape[2]).to(device, dtype) for _ in range(2))
    logits = torch.randn(tokens, shape[0]).to(device)
    logits[:, 1] = logits[:, 0]  # a tie
    x[1:2, 0] = logits[1:2] = torch.nan
    ours, theirs = (random_experts(each, device, dtype, *shape) for each in (kernels, REFERENCE))
    close(kernels.experts(x, logits, ours), REFERENCE.experts(x, logits, theirs))
    close(kernels.experts(x, logits, ours, residual.clone()), REFERENCE.experts(x, logits, theirs, residual))


def test_an_expert_that_is_not_chosen_is_not_read(backend):
    kernels, device = backend
    x, logits, weights = (torch.ones(shape, device=device) for shape in ((3, 16), (3, 4), (4, 32, 16)))
    logits[:, 2], weights[2] = -1, torch.nan
    experts = Experts(kernels.pack(weights), kernels.pack(weights[:, :16].contiguous()), SWIGLU, Routing(3))
    assert kernels.experts(x, logits, experts).isfinite().all()


ATTENTION_CASES = {
    "mixed": (4, 2, 16, 16, [(0, 70), (40, 1), (17, 5), (0, 1), (31, 33)]),
    "split decode": (4, 1, 64, 16, [(600, 1)]),
    "split verification across a split's edge": (2, 1, 32, 16, [(254, 5), (3, 5)]),
    "head size 80, 3 a group": (6, 2, 80, 16, [(20, 7), (0, 3)]),
    "head size 96, 7 a group": (7, 1, 96, 4, [(65, 1), (9, 20)]),
    "one long context among short ones": (2, 1, 16, 16, [(5, 1), (900, 2), (30, 1), (0, 2), (500, 1)]),
    "a late chunk of a prompt": (4, 1, 16, 16, [(500, 40)]),
    "head size 256": (4, 2, 256, 16, [(70, 1), (3, 20)]),
    "odd blocks": (2, 2, 12, 7, [(30, 9)]),
}


@every_dtype
@pytest.mark.parametrize("case", ATTENTION_CASES)
@pytest.mark.parametrize("window", [0, 9])
def test_attention(backend, dtype, case, window):
    kernels, device = backend
    heads, kv_heads, head_dim, block_size, spans = ATTENTION_CASES[case]
    batch, chunks = make_batch(spans, block_size, device, padding=1)
    kv = filled_cache(chunks, kv_heads, head_dim, block_size, dtype, device)[:, 1]
    qkv = torch.randn(len(batch.slots), (heads + 2 * kv_heads) * head_dim).to(device, dtype)
    close(attention(kernels, qkv, kv, batch, window)[:-1], attention(REFERENCE, qkv, kv, batch, window)[:-1])


@pytest.mark.parametrize("window", [0, 9])
def test_attention_that_is_not_causal(backend, window):
    kernels, device = backend
    batch, chunks = make_batch([(0, 3), (700, 16), (60, 70)], 16, device, padding=1)
    kv = filled_cache(chunks, 1, 16, 16, torch.float16, device)[:, 1]
    qkv = torch.randn(len(batch.slots), 6 * 16).to(device, torch.float16)
    expected = attention(REFERENCE, qkv, kv, batch, window, causal=False)
    close(attention(kernels, qkv, kv, batch, window, causal=False)[:-1], expected[:-1])
    is_as_if_causal = (expected == attention(REFERENCE, qkv, kv, batch, window)).all(1)
    assert is_as_if_causal[:-1].nonzero().flatten().tolist() == [2, 18, 88]  # each request's last row


@pytest.mark.parametrize("window", [0, 9])
def test_a_sink_counts_once_however_the_keys_are_split(backend, window):
    kernels, device = backend
    batch, chunks = make_batch([(0, 3), (700, 2), (60, 20)], 16, device)
    kv = filled_cache(chunks, 2, 16, 16, torch.float32, device)[:, 1]
    qkv, sinks = torch.randn(len(batch.slots), 10 * 16).to(device), torch.linspace(-2, 8, 6).to(device)
    close(
        attention(kernels, qkv, kv, batch, window, sinks=sinks),
        attention(REFERENCE, qkv, kv, batch, window, sinks=sinks),
    )


@pytest.mark.parametrize("queries", [1, 40])
def test_keys_before_the_window_are_not_read(backend, queries):
    kernels, device = backend
    batch, chunks = make_batch([(1000, queries)], 16, device)
    kv = filled_cache(chunks, 1, 16, 16, torch.float16, device)[:, 1]
    qkv = torch.randn(queries, 4 * 16).to(device, torch.float16)
    expected = attention(REFERENCE, qkv, kv, batch, 400)
    kv[chunks[0].blocks[: 512 // 16]] = torch.nan  # a value that was read would spread this, however masked
    close(attention(kernels, qkv, kv, batch, 400), expected)


def test_offsets_beyond_32_bits(backend):
    kernels, device = backend
    layout = KVLayout(2048, 1, 16, torch.float16)
    first = 2**31 * layout.dtype.itemsize // layout.block_bytes + 1
    kv = allocate_cache(layout, first + 2, device)[:, 0]
    batch, _ = make_batch([(0, 20)], 16, device, first_block=first)
    qkv = torch.randn(20, 4 * 16).to(device, layout.dtype)
    kernels.rope_store(qkv, kv, batch, rotary_of(ROPE, 16, device))
    assert torch.equal(kv[batch.block_ids[0], 1, 0], qkv[:16, 48:])
    close(attention(kernels, qkv, kv, batch), attention(REFERENCE, qkv, kv, batch))


def settings_for(keys, top_k=0, temperature=1.0, top_p=1.0, min_p=0.0):
    rows = b"".join(struct.pack("=Qifff", key, top_k, temperature, top_p, min_p) for key in keys)
    return torch.frombuffer(bytearray(rows), dtype=torch.int32).view(-1, 6)


@pytest.mark.parametrize("vocab", [50, 8200])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {},
        {"top_k": 1},
        {"top_k": 7, "temperature": 3},
        {"top_k": 5000, "temperature": 50},
        {"top_k": 10**6},
        {"top_p": 0.3},
        {"top_p": 1e-9},
        {"top_p": 0.05, "temperature": 5},
        {"min_p": 0.2},
        {"min_p": 1},
        {"top_k": 20, "top_p": 0.7, "min_p": 0.01, "temperature": 2},
    ],
    ids=str,
)
def test_sampling_gives_the_reference_tokens(backend, vocab, options):
    kernels, device = backend
    rows = 2 if kernels.name == "triton" and device.type == "cpu" else 64
    logits = torch.randn(rows, vocab) * 2
    logits[:, 3] = -torch.inf
    logits[0, [9, 41]] = logits.max() + 1  # a tie
    settings = settings_for(torch.randint(2**62, (rows,)).mul(2).tolist(), **options)
    assert (
        kernels.sample(logits.to(device, copy=True), settings.to(device)).tolist()
        == REFERENCE.sample(logits, settings).tolist()
    )


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5, "top_k": 3}], ids=str)
def test_logits_that_are_not_numbers_give_no_token(backend, options):
    kernels, device = backend
    logits = torch.zeros(5, 50, device=device)
    logits[0], logits[1, 49], logits[2, 7], logits[3], logits[4, 11] = torch.nan, torch.nan, torch.inf, -torch.inf, 99
    assert kernels.sample(logits, settings_for(range(5), **options).to(device)).tolist() == [NO_TOKEN] * 4 + [11]


def test_noise_is_gumbel_and_independent():
    noise = gumbel(settings_for(noise_key(seed, position) for seed in range(8) for position in range(8))[:, :2], 20000)
    assert noise.mean() == pytest.approx(0.5772, abs=0.005)
    assert noise.var() == pytest.approx(torch.pi**2 / 6, abs=0.02)
    assert (noise.corrcoef() - torch.eye(64)).abs().max() < 0.04


@every_dtype
@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
def test_cpu_results_are_the_same_bits_in_any_batch(backend, dtype):
    kernels, device = backend
    x, matrix = torch.randn(23, 96).to(dtype), kernels.pack(torch.randn(70, 96).to(dtype))
    for size in range(1, 8):
        assert torch.equal(
            torch.cat([kernels.linear(part, matrix, float_out=True) for part in x.split(size)]),
            kernels.linear(x, matrix, float_out=True),
        )
    batch, (chunk,) = make_batch([(0, 80)], 16, device)
    kv, qkv = filled_cache([chunk], 2, 16, 16, dtype, device)[:, 1], torch.randn(80, 8 * 16).to(dtype)
    for window, (start, count) in itertools.product((0, 20), ((79, 1), (30, 5), (7, 50))):
        whole = attention(kernels, qkv, kv, batch, window)
        _, (part,) = view_batch(
            upload(pack_batch([Chunk([0] * count, start, chunk.blocks)], [16], count, 1), device), 1, count, 1, count
        )
        assert torch.equal(
            attention(kernels, qkv[start : start + count], kv, part, window), whole[start : start + count]
        )
    experts, logits = random_experts(kernels, device, dtype, 6, Routing(3), 96, 40), torch.randn(23, 6)
    for size in (1, 2, 7):
        parts = [kernels.experts(*part, experts) for part in zip(x.split(size), logits.split(size), strict=True)]
        assert torch.equal(torch.cat(parts), kernels.experts(x, logits, experts))


@every_dtype
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 16), (1, 2100, 14), (5, 320, 70), (70, 64, 16)])
def test_a_matmul_fuses_its_neighbours(backend, dtype, rows, inputs, outputs):
    kernels, device = backend
    shapes = (rows, inputs), inputs, (outputs, inputs), outputs, (rows, outputs)
    x, gains, weights, bias, residual = (torch.randn(shape).to(device, dtype) for shape in shapes)
    norm, weights = Norm(gains.float(), 1e-5), weights / inputs**0.5 / 2
    for own_bias, scale in ((bias, 1), (None, 0.6), (bias, 0.6)):
        matrix = kernels.pack(weights, own_bias, scale)
        exact = REFERENCE.pack(weights.float(), None if own_bias is None else bias.float(), scale)
        for gate in (None, *Gate):
            close(kernels.linear(x, matrix, norm, gate), REFERENCE.linear(x.float(), exact, norm, gate).to(dtype))
        expected = residual + REFERENCE.linear(x.float(), exact)
        close(kernels.linear(x, matrix, add_to=residual), expected.to(dtype))


@pytest.mark.parametrize("gate", Gate)
def test_an_activation_saturates(backend, gate):
    kernels, device = backend
    x, matrix = torch.randn(20, 64, device=device) * 40, torch.eye(64, device=device)
    close(
        kernels.linear(x, kernels.pack(matrix), gate=gate) / 40,
        REFERENCE.linear(x, REFERENCE.pack(matrix), gate=gate) / 40,
    )


def test_triton_prefill_gives_the_same_bits_each_time():
    """On a GPU, a race between a wide tile's warp groups would show as a result that moves."""
    tokens, heads, repeats = (4096, 32, 50) if GPU.type == "cuda" else (40, 4, 1)
    kernels, (batch, chunks) = kernels_for(GPU, "triton"), make_batch([(0, tokens)], 16, GPU)
    kv = filled_cache(chunks, heads // 4, 128, 16, torch.bfloat16, GPU)[:, 1]
    qkv = torch.randn(tokens, heads * 3 // 2 * 128).to(GPU, torch.bfloat16)
    first = attention(kernels, qkv, kv, batch)
    close(first, attention(REFERENCE, qkv, kv, batch))
    assert all(torch.equal(attention(kernels, qkv, kv, batch), first) for _ in range(repeats))


def test_flash_attn_takes_whole_prompts_only(monkeypatch):
    calls = []

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False
    ):
        """A stand-in with the documented signature: q is (total, heads, head_dim), and the lengths are int32."""
        assert cu_seqlens_q.dtype == torch.int32 and max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        calls.append(len(q))
        parts = zip(*(x.float().transpose(0, 1).split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return (
            torch.cat([attend(*part, is_causal=causal, scale=softmax_scale, enable_gqa=True) for part in parts], 1)
            .transpose(0, 1)
            .to(q.dtype)
        )

    module = types.ModuleType("flash_attn")
    module.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
    module.flash_attn_varlen_func = flash_attn_varlen_func
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    kernels = kernels_for(GPU, "triton")
    _, chunks = make_batch([(0, 9), (0, 4)], 16, GPU)
    packed = upload(pack_batch(chunks, [16], 13, 2), GPU)
    kv, qkv = filled_cache(chunks, 2, 16, 16, torch.float16, GPU)[:, 1], torch.randn(13, 8 * 16).to(GPU, torch.float16)
    for from_start in (True, False):
        _, (batch,) = view_batch(packed, 1, 13, 2, 9, from_start)
        kernels.rope_store(qkv, kv, batch, rotary_of(ROPE, 16, GPU))
        close(attention(kernels, qkv, kv, batch), attention(REFERENCE, qkv, kv, batch))
    assert calls == [13] and kernels.name == "triton+flash-attn"


def test_a_flash_attn_without_the_call_is_passed_over(monkeypatch, caplog):
    module = types.ModuleType("flash_attn")  # as flash-attn-4 installs it
    module.__spec__ = importlib.machinery.ModuleSpec("flash_attn", None)
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    assert kernels_for(GPU, "triton").name == "triton"
    assert "flash-attn is installed but unusable" in caplog.text


@pytest.mark.parametrize("block_size", [3, 16])
def test_penalties_count_each_rows_own_tokens(backend, block_size):
    kernels, device = backend
    tokens, block_ids = torch.randint(40, (800, block_size)).int(), torch.randperm(800).int()
    rows = torch.tensor([[3, 0, 1, 1], [0, 5, 30, 7], [1, 5, 31, 7], [4, 100, 1500, 1400]]).int()
    strengths = torch.tensor([[2, 0, 0], [1.3, 0.5, 0.25], [1, -2, 0], [0.5, 0, 1]])
    logits = torch.randn(5, 50)
    logits[0, :9] = -torch.inf
    expected = logits.clone()
    for (row, first, length, prompt), (repetition, presence, frequency) in zip(rows.tolist(), strengths, strict=True):
        seen = tokens[block_ids[first:]].flatten()[:length].tolist()
        for token in set(seen):
            x, count = expected[row, token], seen[prompt:].count(token)
            expected[row, token] = (
                (x / repetition if x > 0 else x * repetition) - frequency * count - presence * (count > 0)
            )
    for each, place in ((kernels, device), (REFERENCE, "cpu")):
        ours, inputs = logits.to(place, copy=True), (part.to(place) for part in (rows, strengths, block_ids, tokens))
        each.penalise(ours, Penalised(*inputs, seen=1562))
        close(ours.cpu(), expected)


@pytest.mark.parametrize("vocab", [31, 64, 4100])
def test_masks_rule_out_just_their_own_tokens(backend, vocab):
    kernels, device = backend
    allowed = [[vocab - 1], [token for token in range(vocab) if token % 37], range(0, vocab, 2), []]
    masks = torch.frombuffer(bytearray(b"".join(mask_of(each, vocab) for each in allowed)), dtype=torch.int32)
    chosen, logits = [2, -1, 0, 1, 3, 1], torch.randn(6, vocab)
    expected = torch.full_like(logits, -torch.inf)
    for row, own in enumerate(chosen):
        kept = list(range(vocab) if own < 0 else allowed[own])
        expected[row, kept] = logits[row, kept]
    for each, place in ((kernels, device), (REFERENCE, "cpu")):
        ours = logits.to(place, copy=True)
        each.mask(ours, torch.tensor(chosen).int().to(place), masks.view(4, -1).to(place))
        assert torch.equal(ours.cpu(), expected)
