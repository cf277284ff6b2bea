"""The kernels of quantised weights and of 8-bit KV, on every back end, against float arithmetic."""

from functools import partial

import pytest
import torch

from runtime.kernels import kernels_for
from runtime.kernels.cases import SWIGLU
from runtime.kernels.interface import Experts, Gate, Norm, Routing
from runtime.kernels.quantised import (
    WHOLE_ROW,
    Quantised,
    Scaling,
    WeightFormat,
    int8_head_width,
    random_quantised,
    stack,
)
from runtime.kernels.reference import as_cached, from_cached
from runtime.kernels.triton import scale_search
from tests.support import CPU_BACKENDS, GPU
from tests.test_kernels import (
    ATTENTION_CASES,
    REFERENCE,
    ROPE,
    attention,
    close,
    every_dtype,
    filled_cache,
    make_batch,
    rotary_of,
)

pytestmark = pytest.mark.xdist_group("kernels")
FORMATS = [WeightFormat(4, 32), WeightFormat(4, 64), WeightFormat(4, 128), WeightFormat(8, 32), WeightFormat(8, 128)]
FP8_FORMATS = [WeightFormat(8, group, is_float=True) for group in (WHOLE_ROW, 128, 32)]
every_width = pytest.mark.parametrize("format", [WeightFormat(4, 64), WeightFormat(8, 64)], ids=str)


def random_matrix(format, outputs, inputs, dtype, device, ordered=False):
    """Its weights are about inputs ** -0.5. In an order, each group has padding at its end."""
    groups = -(-inputs // (format.group - 3 * ordered))
    order = None
    if ordered:
        places = torch.arange(groups * format.group).view(groups, -1)[:, :-3].flatten()[:inputs]
        order = torch.full((groups * format.group,), -1, dtype=torch.int32)
        order[places] = torch.randperm(inputs).int()
    codes = torch.randint(2**format.bits, (outputs, groups * format.group), dtype=torch.uint8)
    scales = torch.randn(outputs, groups) * 2 / 2**format.bits / inputs**0.5
    zeros = torch.randint(256, scales.shape, dtype=torch.uint8)
    scaling = Scaling(format, scales.half(), zeros, order.to(device) if ordered else None, inputs, dtype)
    return Quantised(codes, scaling).mapped(lambda tensor: tensor.to(device))


@pytest.mark.parametrize("format", FORMATS + FP8_FORMATS, ids=str)
@pytest.mark.parametrize("shape", [(60, 300), (3, 20, 300)], ids=str)
def test_random_codes_have_the_usual_size(format, shape):
    quantised = random_quantised(format, shape, torch.float16, "cpu")
    weights = quantised.dequantised()
    assert weights.shape == shape and 0.85 < weights.std() * 300**0.5 < 1.2
    assert sum(tensor.nbytes for tensor in REFERENCE.pack(quantised).by_output) == format.bytes_of(60, 300)


def exact_in_8_bits(rows, scaling):
    """Activations that lose nothing when a CPU rounds them: each span holds one of 127 units, and small ones."""
    order = torch.arange(scaling.inputs) if scaling.order is None else scaling.order.cpu().long()
    columns = torch.randint(-60, 61, (rows, len(order)))
    columns[:, 0::32], columns[:, 1::32] = 127, 0
    x = torch.zeros(rows, scaling.inputs + 1).index_copy_(1, order % (scaling.inputs + 1), columns / 64)
    return x[:, :-1].to(scaling.scales.device, scaling.dtype).contiguous()


def relative_error(ours, exact):
    return ((ours.float() - exact.float()).norm(dim=1) / exact.float().norm(dim=1)).max()


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "ordered", "dtype"),
    [
        (1, 256, 70, False, torch.float32),
        (1, 2100, 10, False, torch.bfloat16),
        (1, 200, 9, True, torch.float16),
        (2, 33, 70, False, torch.float32),
        (5, 384, 17, True, torch.float32),
        (7, 300, 130, False, torch.bfloat16),
        (20, 128, 40, True, torch.float16),
        (101, 160, 80, False, torch.float16),
        (70, 256, 64, False, torch.bfloat16),
        (17, 100, 12, True, torch.float32),
        (257, 100, 12, False, torch.float16),
    ],
    ids=str,
)
def test_linear(backend, format, rows, inputs, outputs, ordered, dtype):
    kernels, device = backend
    weights, bias = (
        random_matrix(format, outputs, inputs, dtype, device, ordered),
        torch.randn(outputs).to(device, dtype),
    )
    x, residual = exact_in_8_bits(rows, weights.scaling), torch.randn(rows, outputs).to(device, dtype)
    matrix, expected = kernels.pack(weights, bias, 0.6), 0.6 * (x.float() @ weights.dequantised().T + bias)
    logits = kernels.linear(x, matrix, float_out=True)
    assert logits.dtype == torch.float32
    close(logits.to(dtype), expected.to(dtype))
    close(kernels.linear(x, matrix, add_to=residual.clone()), (residual + expected).to(dtype))
    tokens = torch.tensor([outputs - 1, 0, 3], dtype=torch.int32, device=device)
    assert torch.equal(kernels.embed(tokens, matrix), weights.dequantised()[tokens].to(dtype))
    fewer = kernels.first_outputs(kernels.pack(weights), 5)
    close(kernels.linear(x, fewer), (x.float() @ weights.dequantised()[:5].T).to(dtype))


@every_width
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_a_matmul_fuses_its_norm_and_its_gate(backend, format, ordered, rows):
    kernels, device = backend
    weights = random_matrix(format, 96, 200, torch.float16, device, ordered)
    x, norm = torch.randn(rows, 200).to(device, torch.float16) * 3, Norm(torch.randn(200, device=device), 1e-5)
    expected = REFERENCE.linear(x.float(), REFERENCE.pack(weights.dequantised()), norm, Gate.GELU)
    assert relative_error(kernels.linear(x, kernels.pack(weights), norm, Gate.GELU), expected) < 0.04


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_largest_codes_do_not_saturate(backend, format):
    kernels, device = backend
    codes, scaling = random_matrix(format, 16, 256, torch.float32, device)
    weights = Quantised(
        codes.fill_(2**format.bits - 1), scaling._replace(zeros=scaling.zeros * 0, scales=scaling.scales.abs())
    )
    x = torch.tensor([[1.0], [-1.0], [0.0]], device=device).repeat(1, 256)
    torch.testing.assert_close(kernels.linear(x, kernels.pack(weights)), x @ weights.dequantised().T, atol=0, rtol=0.01)


@every_width
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row(backend, format, bad):
    kernels, device = backend
    x = torch.randn(3, 128, device=device)
    x[1, 77] = bad
    y = kernels.linear(x, kernels.pack(random_matrix(format, 16, 128, torch.float32, device)))
    assert y.isfinite().tolist() == [[True] * 16, [False] * 16, [True] * 16]


def random_experts(kernels, format, dtype, device, ordered):
    """Also each expert's two matrices by themselves."""
    gate_ups, downs = (
        [random_matrix(format, *shape, dtype, device, ordered and expert > 0) for expert in range(4)]
        for shape in ((2 * 70, 126), (126, 70))
    )
    matrices = stack(gate_ups), stack(downs)
    each = zip(map(kernels.pack, gate_ups), map(kernels.pack, downs), strict=True)
    return Experts(*map(kernels.pack, matrices), SWIGLU, Routing(2)), list(each)


@every_width
@pytest.mark.parametrize(("tokens", "ordered"), [(1, False), (5, True), (70, False)])
def test_experts_give_what_their_own_matmuls_give(backend, format, tokens, ordered):
    kernels, device = backend
    experts, each = random_experts(kernels, format, torch.float16, device, ordered)
    x = torch.randn(tokens, 126).to(device, torch.float16)
    results = torch.stack([kernels.linear(kernels.linear(x, up, gate=Gate.SILU), down) for up, down in each], dim=1)
    all_logits = torch.randn(tokens, 4).to(device)
    logits, chosen = all_logits.topk(2)
    expected = (results.take_along_dim(chosen[..., None], 1) * logits.softmax(1)[..., None]).sum(1)
    assert relative_error(kernels.experts(x, all_logits, experts), expected) < 0.005


@every_width
@pytest.mark.parametrize("backend", CPU_BACKENDS, indirect=True)
def test_cpu_results_are_the_same_bits_in_any_batch_and_on_any_threads(backend, format, request):
    kernels, device = backend
    matrix = kernels.pack(random_matrix(format, 700, 126, torch.float32, device))
    (experts, _), x = random_experts(kernels, format, torch.float32, device, True), torch.randn(23, 126)

    def mixture(rows):
        return kernels.experts(rows, rows[:, :4].contiguous(), experts)

    whole = kernels.linear(x, matrix), mixture(x)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    for size in range(1, 8):
        torch.set_num_threads(1 + size % 3)
        assert torch.equal(torch.cat([kernels.linear(part, matrix) for part in x.split(size)]), whole[0])
        assert torch.equal(torch.cat([mixture(part) for part in x.split(size)]), whole[1])


def squared_error(quantised, weights, importance):
    return ((quantised.dequantised() - weights.float()).square() * importance).sum()


@every_dtype
@pytest.mark.parametrize(("format", "share"), [(WeightFormat(4, 64), 0.8), (WeightFormat(8, 64), 0.95)], ids=str)
def test_the_search_beats_rounding_between_the_extremes(backend, format, share, dtype):
    kernels, device = backend
    weights, importance = torch.randn(40, 250).to(device, dtype), torch.rand(250, device=device) ** 4 + 0.01
    groups = torch.nn.functional.pad(weights.float(), (0, 6)).unflatten(1, (-1, 64))
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / (2**format.bits - 1)
    rounded = (((groups - low) / step).round() * step + low).flatten(1)[:, :250]
    ours = squared_error(kernels.quantise(weights, format, importance), weights, importance)
    assert ours < share * ((rounded - weights.float()).square() * importance).sum()
    assert ours < 1.02 * squared_error(REFERENCE.quantise(weights, format, importance), weights, importance)


@every_width
def test_the_search_keeps_zeros_constants_and_what_is_not_finite(backend, format):
    kernels, device = backend
    weights = torch.tensor([[0.0], [0.3], [-5.0], [1e-12], [1.0], [1.0]], device=device).repeat(1, 64)
    weights[4, 9], weights[5, 60] = torch.nan, torch.inf
    restored = kernels.quantise(weights, format, torch.ones(64, device=device)).dequantised()
    torch.testing.assert_close(restored[:4], weights[:4], atol=1e-7, rtol=0.01)
    assert not restored[4:].isfinite().any()


def searched_by_triton(weights, format, importance):
    """Also checks that the row after each output is left alone."""
    rows, columns = weights.shape
    codes = torch.full((rows + 1, columns), 7, dtype=torch.uint8, device=GPU)
    zeros = codes[:, :: format.group].clone()
    scales = zeros.half()
    scale_search.search(codes[:rows], scales[:rows], zeros[:rows], weights.to(GPU), importance.to(GPU), format)
    assert all((each[rows] == 7).all() for each in (codes, scales, zeros))
    scaling = Scaling(format, scales, zeros, None, columns, weights.dtype)
    return Quantised(codes, scaling).mapped(lambda tensor: tensor[:rows].cpu())


@pytest.mark.parametrize(
    ("format", "dtype"),
    list(zip(FORMATS, (torch.float32, torch.bfloat16, torch.float16, torch.bfloat16, torch.float32), strict=True)),
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")
def test_the_triton_search_reaches_the_reference_s_error(format, dtype):
    torch.manual_seed(0)
    weights = (torch.randn(7, 384) * torch.logspace(-5, 2, 7)[:, None]).to(dtype)
    importance = torch.rand(384) ** 4 + 0.01
    ours, theirs = searched_by_triton(weights, format, importance), REFERENCE.quantise(weights, format, importance)
    errors = [((each.dequantised() - weights).square() * importance).sum(1) for each in (ours, theirs)]
    torch.testing.assert_close(*errors, atol=0, rtol=0.002)
    alone = searched_by_triton(weights[5:6], format, importance)
    assert torch.equal(alone.dequantised(), ours.dequantised()[5:6])


@every_width
@pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")
def test_the_triton_search_treats_extreme_groups_as_the_reference_does(format):
    weights = torch.tensor([0.0, 0.25, -5.0, 1e-12, 1e-40, 2**-23, 1e30, 1.0, 1.0, 1.0])[:, None].repeat(1, 64)
    weights[7, 9], weights[8, 60], weights[9, 0] = torch.nan, torch.inf, -torch.inf
    importance = torch.ones(64).index_fill(0, torch.tensor([9, 60]), 0)
    ours, theirs = searched_by_triton(weights, format, importance), REFERENCE.quantise(weights, format, importance)
    assert ours.scaling.scales.isnan().flatten().tolist() == [False] * 6 + [True] * 4
    torch.testing.assert_close(ours.scaling.scales, theirs.scaling.scales, atol=0, rtol=0, equal_nan=True)
    assert torch.equal(ours.scaling.zeros, theirs.scaling.zeros) and torch.equal(ours.codes, theirs.codes)


@pytest.mark.parametrize("name", [name for name in CPU_BACKENDS[1:] if "emulated" not in name])
def test_every_instruction_set_rounds_activations_alike(name):
    torch.manual_seed(0)
    weights, x = random_matrix(WeightFormat(4, 64), 64, 256, torch.float32, "cpu"), torch.randn(9, 256)
    best, other = (kernels_for(torch.device("cpu"), each) for each in (CPU_BACKENDS[0], name))
    close(other.linear(x, other.pack(weights)), best.linear(x, best.pack(weights)))


@every_dtype
@pytest.mark.parametrize("head_dim", [12, 64, 80])
def test_rope_store_writes_codes_and_scales_and_nothing_else(backend, dtype, head_dim):
    kernels, device = backend
    batch, _ = make_batch([(0, 5), (14, 3)], 16, device, padding=2)
    cache = torch.full((5, 3, 2, 2, 16, int8_head_width(head_dim)), 3, dtype=torch.int8, device=device)
    qkv = torch.randn(10, 8 * head_dim).to(device, dtype)
    qkv[1, -head_dim:], qkv[2, -1] = 0, torch.nan  # in values
    rotary, their_cache = rotary_of(ROPE, head_dim, device), cache.clone()
    expected = REFERENCE.rope_store(qkv, their_cache[:, 1], batch, rotary)
    close(kernels.rope_store(qkv, cache[:, 1], batch, rotary)[:8], expected[:8])
    untouched = (their_cache == 3).all(-1)
    assert torch.equal(cache[untouched], their_cache[untouched]) and (~untouched).sum() == 8 * 2 * 2
    ours, theirs = from_cached(cache), from_cached(their_cache)
    torch.testing.assert_close(ours, theirs, atol=0.06, rtol=0, equal_nan=True)  # a code may round the other way
    assert (ours - theirs)[~untouched].abs().nanmean() < (0.006 if dtype == torch.bfloat16 else 0.001)


@pytest.mark.parametrize(("dtype", "window"), [(torch.float32, 0), (torch.float16, 9), (torch.bfloat16, 0)], ids=str)
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_over_8_bit_kv(backend, dtype, window, case):
    kernels, device = backend
    heads, kv_heads, head_dim, block_size, spans = ATTENTION_CASES[case]
    batch, chunks = make_batch(spans, block_size, device, padding=1)
    floats = filled_cache(chunks, kv_heads, head_dim, block_size, torch.float32, device)
    floats *= 1 / (1 + torch.arange(head_dim, device=device) // 32)  # so that the scales differ
    kv, floats = as_cached(floats, torch.int8)[:, 1], floats[:, 1]
    qkv = torch.randn(len(batch.slots), (heads + 2 * kv_heads) * head_dim).to(device, dtype)
    ours = attention(kernels, qkv, kv, batch, window)[:-1]
    close(ours, attention(REFERENCE, qkv, kv, batch, window)[:-1])
    assert relative_error(ours, attention(REFERENCE, qkv, floats, batch, window)[:-1]) < 0.02
