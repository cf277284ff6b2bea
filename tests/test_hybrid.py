"""Models with recurrent layers. `test_families.py` and the schedulers' property tests take them too."""

import random
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from runtime import LLM, SamplingParams
from runtime.kernels import kernels_for
from runtime.kernels.interface import CELL_POSITIONS, Cells, DeltaRule, DeltaShape
from runtime.model.chunk import Chunk
from runtime.model.kv_cache import CacheLayout
from runtime.model.loading.describe import load_config
from runtime.model.staging import pack_batch, upload, view_batch
from runtime.paged_kv.groups import GroupBlocks
from runtime.sequences.sequence import Sequence
from tests import schemes
from tests.families import FAMILIES
from tests.support import (
    GPU,
    ROOT,
    always_swap,
    assert_same_drafts,
    assert_same_results,
    constrained_workload,
    edit_json,
    edit_weights,
    engine_of,
    frontend_of,
    hot_workload,
    loaded_model,
    mixed_workload,
    processes_of,
    record_drafts,
    script_depths,
    with_whole_rounds,
    write_checkpoint,
    write_tokenizer,
)
from tests.test_families import scores_match
from tests.test_pipeline import write_adapter

CPU = torch.device("cpu")
REPETITIVE = [{"prompt_token_ids": [5, 6]}], [SamplingParams(seed=0, max_tokens=90, logit_bias={5: 50, 6: 50})]
WORKLOAD = [
    a + b + c for a, b, c in zip(mixed_workload(7, new_tokens=50), hot_workload(4, 50), REPETITIVE, strict=True)
]


def add_mtp_head(folder, layer=3):
    """A copy of one of its attention layers, under the published names."""
    torch.manual_seed(1)

    def with_head(tensors):
        prefix = next(name for name in tensors if f"layers.{layer}.self_attn" in name).partition("self_attn")[0]
        own = {name.replace(prefix, "mtp.layers.0."): x.clone() for name, x in tensors.items() if prefix in name}
        norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
        own |= {f"mtp.{name}.weight": 0.2 * torch.randn(64) for name in norms}
        return tensors | own | {"mtp.fc.weight": 0.1 * torch.randn(64, 128)}

    edit_weights(folder, with_head)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("hybrid"), **FAMILIES["qwen3.5"])
    add_mtp_head(folder)
    return folder


@pytest.fixture(scope="module")
def hybrid_draft(hybrid, tmp_path_factory):
    folder = shutil.copytree(hybrid, tmp_path_factory.mktemp("draft") / "model")
    torch.manual_seed(2)
    edit_weights(folder, lambda tensors: {name: x + 0.005 * torch.randn_like(x) for name, x in tensors.items()})
    return folder


@pytest.fixture(scope="module")
def plain(hybrid):
    with LLM(hybrid, max_num_seqs=1, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(plain):
    return plain.generate(*WORKLOAD)


@pytest.fixture
def rejections(monkeypatch):
    """A list that gets each rollback from beyond a cell's start, where a state was saved, to before it."""
    crossings, forget = [], Sequence.forget_kv_from

    def recording(sequence, position):
        cells = (table.computed // CELL_POSITIONS for table in sequence.tables.values())
        if not sequence.finish_reason and max(cells, default=0) > position // CELL_POSITIONS:
            crossings.append(position)
        forget(sequence, position)

    monkeypatch.setattr(Sequence, "forget_kv_from", recording)
    return crossings


MAMBA = DeltaShape(1, 2, 20, 12, is_mamba=True)


def run_delta_rule(kernels, device, dtype, shape, batches, nan_at=None):
    """Each batch is (request, start, end)s. Returns the rows of each batch, which has one request of padding."""
    draw, heads = torch.Generator().manual_seed(0), shape.value_heads
    channels = 2 * shape.key_heads * shape.key_dim + heads * shape.value_dim
    sizes = (
        (4 + shape.is_mamba, channels),
        (heads,),
        (heads if shape.is_mamba else shape.value_dim,),
        (3, 160, channels + heads * shape.value_dim),
        (3, 160, shape.gates * heads),
    )
    conv, biases, gains, qkvz, ba = (torch.randn(size, generator=draw).to(device) for size in sizes)
    if nan_at:
        qkvz[nan_at] = torch.nan
    rule = DeltaRule(
        shape,
        conv,
        torch.logspace(-3, 0, heads).to(device),
        biases,
        gains,
        1e-6,
        (0.1, 2) if shape.is_mamba else (0, torch.inf),
    )
    block_bytes = 1000  # so that rows straddle blocks
    state_blocks = -(-2 * heads * shape.head_state * 4 // block_bytes)
    log_blocks = -(-2 * heads * shape.record * dtype.itemsize * CELL_POSITIONS // block_bytes)
    tables = torch.randperm(6 * (state_blocks + log_blocks), generator=draw).view(3, -1).tolist()
    memory = torch.full((6 * (state_blocks + log_blocks), block_bytes + 8), 255, dtype=torch.uint8, device=device)
    cells, outputs = Cells(memory[:, :block_bytes], state_blocks, log_blocks, layer=1), []
    states = [GroupBlocks(table, -len(table)) for table in tables]
    for spans in batches:
        chunks = [Chunk([0] * (end - start), start, [0], other_groups=[states[own]]) for own, start, end in spans]
        inputs = [torch.cat([each[own, start:end] for own, start, end in spans]).to(dtype) for each in (qkvz, ba)]
        shape_of_batch = len(inputs[0]), len(chunks) + 1
        _, (_, batch) = view_batch(
            upload(pack_batch(chunks, [99, 0], *shape_of_batch), device),
            2,
            *shape_of_batch,
            max(len(chunk.tokens) for chunk in chunks),
        )
        outputs.append(kernels.delta_rule(*inputs, rule, cells, batch).cpu())
    assert (memory[:, block_bytes:] == 255).all()
    return outputs


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [(torch.float32, DeltaShape(1, 2, 12, 20)), (torch.bfloat16, DeltaShape(1, 1, 24, 80)), (torch.float32, MAMBA)],
    ids=str,
)
def test_the_kernel_on_ragged_batches_with_rollbacks(backend, dtype, shape):
    batches = [[(0, 0, 14), (1, 0, 1)], [(1, 1, 4), (0, 14, 50), (2, 0, 16)], [(0, 34, 35), (2, 16, 17), (1, 2, 3)]]
    outputs = run_delta_rule(*backend, dtype, shape, batches)
    wholes = run_delta_rule(kernels_for(CPU, "reference"), CPU, dtype, shape, [[(own, 0, 50)] for own in range(3)])
    for spans, output in zip(batches, outputs, strict=True):
        wanted = torch.cat([wholes[own][start:end] for own, start, end in spans])
        torch.testing.assert_close(output, wanted, atol=1e-4, rtol=1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize(
    ("dtype", "shape", "error"),
    [
        (torch.float32, DeltaShape(1, 2, 12, 20), 1e-4),
        (torch.bfloat16, DeltaShape(1, 1, 128, 128), 2e-2),
        (torch.float32, MAMBA, 1e-4),
    ],
    ids=str,
)
def test_tritons_chunked_form_joins_the_positions_around_it(dtype, shape, error):
    """Middles begin at 0, just after the start and a cell later. The last batch rolls back into what they left."""
    batches = [
        [(1, 0, 13), (2, 0, 14)],
        [(1, 13, 85), (0, 0, 70), (2, 14, 69)],
        [(0, 55, 57), (1, 70, 71), (2, 68, 69)],
    ]
    outputs = run_delta_rule(kernels_for(GPU, "triton"), GPU, dtype, shape, batches)
    wholes = run_delta_rule(kernels_for(CPU, "reference"), CPU, dtype, shape, [[(own, 0, 85)] for own in range(3)])
    for spans, output in zip(batches, outputs, strict=True):
        wanted = torch.cat([wholes[own][start:end] for own, start, end in spans]).float()
        assert ((output - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < error


def test_in_tritons_chunked_form_a_nan_spoils_only_later_positions():
    arguments = GPU, torch.float32, DeltaShape(1, 1, 16, 16), [[(0, 0, 65)]]
    (output,) = run_delta_rule(kernels_for(GPU, "triton"), *arguments, nan_at=(0, 21, 40))
    assert output.isfinite().all(1).tolist() == [True] * 21 + [False] * 44


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe", "granite 4", "nemotron-h"])
def test_logits_match_transformers_over_1000_positions(tmp_path, name):
    model = write_checkpoint(tmp_path, max_position_embeddings=1024, **FAMILIES[name])
    tokens = random.Random(0).choices(range(256), k=1000)
    for chunk_size in (1, 5, 16, 33, 2048):
        assert scores_match(model, tmp_path, tokens, max_num_batched_tokens=chunk_size)


@pytest.mark.parametrize(("wrapper", "name"), [("qwen3_5", "qwen3.5"), ("qwen3_5_moe", "qwen3.5 moe")])
def test_the_published_layout_with_its_vision_tower(tmp_path, wrapper, name):
    text = write_checkpoint(tmp_path / "text", **FAMILIES[name])
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    settings = {"vision_config": vision, "tie_word_embeddings": text.config.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text.config.to_dict(), **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.save_pretrained(tmp_path, save_original_format=False)
    write_tokenizer(tmp_path)
    assert any(name.startswith("model.visual") for name in load_file(tmp_path / "model.safetensors"))
    assert scores_match(model, tmp_path, list(range(40)))


@pytest.mark.parametrize(
    "floats", ["lm_head|conv1d|mtp", "lm_head|conv1d"], ids=["a head of floats", "a head of codes"]
)
def test_mtp_in_a_quantised_checkpoint(hybrid, tmp_path, floats):
    codes, exact = (shutil.copytree(hybrid, tmp_path / name) for name in ("codes", "floats"))
    schemes.quantise_checkpoint(codes, exact, schemes.compressed(8, 16), floats)
    with LLM(codes) as alone, LLM(codes, draft_model="mtp", num_speculative_tokens=3, draft_quantization="int8") as llm:
        assert_same_results(llm.generate(*hot_workload()), alone.generate(*hot_workload()))
        assert llm.stats()["accepted_tokens"] > 20


def test_quantised_as_it_loads_with_8_bit_kv(hybrid):
    options = {"quantization": "int4", "kv_cache_dtype": "int8"}
    with LLM(hybrid, **options) as alone, LLM(hybrid, draft_model="mtp", num_speculative_tokens=3, **options) as llm:
        assert_same_results(llm.generate(*WORKLOAD), alone.generate(*WORKLOAD))


def test_in_bfloat16_no_batch_or_draft_changes_a_token(hybrid, hybrid_draft):
    with LLM(hybrid, dtype="bfloat16", max_num_seqs=1, enable_prefix_caching=False) as alone:
        expected = alone.generate(*WORKLOAD)
    with LLM(
        hybrid, dtype="bfloat16", draft_model=hybrid_draft, num_speculative_tokens=5, max_num_batched_tokens=50
    ) as llm:
        assert_same_results(llm.generate(*WORKLOAD), expected)


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("ngram", {"num_speculative_tokens": 16}),
        ("attention", {}),
        ("hybrid", {"num_speculative_tokens": 16}),
        ("hybrid", {"block_size": 6, "max_num_batched_tokens": 20}),
        ("hybrid", {"pipeline_parallel_size": 3}),
        ("mtp", {}),
        ("mtp", {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_drafts_change_no_token(hybrid, hybrid_draft, tiny, expected, rejections, drafter, options):
    draft = {"attention": tiny, "hybrid": hybrid_draft}.get(drafter, drafter)
    with LLM(hybrid, draft_model=draft, **{"num_speculative_tokens": 4} | options) as llm:
        for _ in range(2):  # the second time from saved states
            assert_same_results(llm.generate(*WORKLOAD), expected)
        assert llm.stats()["accepted_tokens"] > 0 and llm.stats()["cached_prompt_tokens"] > 0
    assert len(rejections) >= 3


@pytest.mark.parametrize("drafter", ["hybrid", "mtp"])
def test_graphs_whole_rounds_and_overlap(hybrid, hybrid_draft, plain, rejections, monkeypatch, drafter):
    with_whole_rounds(monkeypatch)
    script_depths(monkeypatch, [7, 7, 7, 3, 0, 0, 5])
    with LLM(hybrid, draft_model=hybrid_draft if drafter == "hybrid" else drafter) as llm, torch.inference_mode():
        engine_of(llm).overlap = True
        for runner in (loaded_model(llm).runner, loaded_model(llm).drafter.runner):
            runner.capture(128, 256, (1, 8), record=lambda run: run)
        for workload in (hot_workload(3, 60), WORKLOAD):
            assert_same_results(llm.generate(*workload), plain.generate(*workload))
    assert rejections


def test_forced_tokens_are_held_to_a_cell(hybrid, plain):
    forced = SamplingParams(seed=0, max_tokens=150, structured_outputs={"regex": f"([ab]{'xyz ' * 10}){{3}}"})
    prompts, params = constrained_workload()
    with LLM(hybrid) as llm:
        assert_same_results(llm.generate(prompts, params), plain.generate(prompts, params))
        (result,) = llm.generate("a", forced)
    assert CELL_POSITIONS // 2 < result.metrics.draft_tokens / result.metrics.rounds <= CELL_POSITIONS


@pytest.mark.parametrize(("stages", "shards"), [(2, 1), (4, 2)])
def test_speculative_stages(hybrid, expected, rejections, tmp_path, stages, shards):
    layout = {"pipeline_parallel_size": stages, "tensor_parallel_size": shards}
    with LLM(hybrid, adapter=write_adapter(tmp_path, hybrid, stages), drop_ratio=0, **layout) as llm:
        assert_same_results(llm.generate(*WORKLOAD), expected)
        assert llm.stats()["accepted_tokens"] > 0
    assert len(rejections) >= 3


def state_tokens(folder):
    return 2 * CacheLayout(load_config(str(folder)), 16).cells.blocks * 16


@pytest.mark.parametrize("drafter", [None, "mtp"])
def test_swapping(hybrid, expected, drafter):
    cells = CacheLayout(load_config(str(hybrid)), 16).cells
    beside_three_states = 192 + 16 * (2 * 2 * cells.blocks - cells.state_blocks)
    options = {"kv_cache_tokens": beside_three_states, "host_kv_gb": 0.1, "enable_prefix_caching": False}
    options |= {"draft_model": drafter, "num_speculative_tokens": 3} if drafter else {}
    with LLM(hybrid, **options) as llm:
        always_swap(llm)
        assert_same_results(llm.generate(*WORKLOAD), expected)
        stats = llm.stats()
    assert stats["preemptions"] and stats["h2d_bytes"] and not stats["recomputed_tokens"]


def test_a_pool_with_migration_and_a_killed_worker(hybrid, hybrid_draft, expected, rejections):
    options = {"draft_workers": 2, "target_workers": 2, "max_num_seqs": 2, "num_speculative_tokens": 3}
    with LLM(hybrid, draft_model=hybrid_draft, kv_cache_tokens=256 + 2 * state_tokens(hybrid), **options) as llm:
        assert_same_results(llm.generate(*WORKLOAD), expected)
        engine, stats = engine_of(llm), llm.stats()
        assert stats["migrations"] and engine.planner.state.evictions and not stats["recomputed_tokens"] and rejections

        def verified(*arguments, usual=engine.planner.verified, calls=iter(range(10**6))):  # noqa: B008
            if next(calls) == 20:
                processes_of(engine.executors[engine.planner.state.workers[1][0]])[0].kill()
            return usual(*arguments)

        engine.planner.verified = verified
        assert_same_results(llm.generate(*WORKLOAD), expected)
        assert llm.stats()["worker_restarts"] == 1


def test_a_pool_writes_a_state_back_once_a_cell():
    """At the real shape, on an emulated card."""
    model, card = ROOT / "bench/models/qwen3.5-0.8b", {"device": "emulated:h100", "load_format": "dummy"}
    options = {"draft_workers": 1, "target_workers": 2, "num_speculative_tokens": 2, "max_model_len": 256}
    prompt, params = {"prompt_token_ids": [7] * 5}, SamplingParams(temperature=0, max_tokens=160)
    with LLM(
        model, draft_model=ROOT / "bench/models/tiny", host_kv_gb=1, scripted_acceptance=0, **options, **card
    ) as llm:
        (result,) = llm.generate(prompt, params)
        written = llm.stats()["d2h_bytes"]
    state_bytes = 18 * 16 * 128 * 128 * 4
    assert result.metrics.rounds > 100 and 10 * state_bytes < written < 15 * state_bytes


@pytest.mark.parametrize("depth", [0, 1, 16])
def test_a_requests_memory_does_not_grow_with_the_depth(hybrid, depth):
    with LLM(hybrid, draft_model="mtp", num_speculative_tokens=depth) as llm:
        frontend, most = frontend_of(llm), 0
        frontend.submit(frontend.intake.prepare("hello", SamplingParams(max_tokens=26, ignore_eos=True)))
        while frontend.busy:
            frontend.step()
            most = max(most, frontend.engine.scheduler.cache.num_blocks - frontend.engine.scheduler.cache.num_free)
    assert 16 * most == 32 + state_tokens(hybrid)


class TestPrefixCaching:
    GREEDY = SamplingParams(temperature=0, max_tokens=4)
    SHARED = random.Random(0).choices(range(256), k=150)

    def cached(self, llm, plain, prompts, params=GREEDY):
        results = llm.generate(prompts, params)
        assert_same_results(results, plain.generate(prompts, params))
        return [result.num_cached_tokens for result in results]

    def questions(self, *numbers):
        return [{"prompt_token_ids": self.SHARED + [number] * 60} for number in numbers]

    def test_a_system_prompt_is_computed_once(self, hybrid, plain):
        system = {"role": "system", "content": "Answer with care. " * 8}
        chats = [{"messages": [system, {"role": "user", "content": text * 30}]} for text in ("Why?", "How?")]
        with LLM(hybrid) as llm:
            assert [self.cached(llm, plain, [chat]) for chat in chats] == [[0], [144]]

    @pytest.mark.parametrize(("options", "cached"), [({}, 144), ({"block_size": 64}, 128), ({"block_size": 6}, 144)])
    def test_requests_that_come_together_share_what_they_can(self, hybrid, plain, options, cached):
        with LLM(hybrid, **options) as llm:
            assert self.cached(llm, plain, self.questions(1, 2, 3)) == [0, cached, cached]

    def test_a_prefix_that_has_come_twice_is_kept(self, hybrid, plain):
        with LLM(hybrid) as llm:
            assert [self.cached(llm, plain, self.questions(each)) for each in (1, 2, 3)] == [[0], [0], [144]]

    def test_samples_share_their_prompt(self, hybrid, plain):
        with LLM(hybrid) as llm:
            runner, rows = loaded_model(llm).runner, []
            runner.forward = lambda chunks, *rest, usual=runner.forward: rows.extend(chunks) or usual(chunks, *rest)
            self.cached(llm, plain, self.questions(1), SamplingParams(seed=0, n=8, max_tokens=3, ignore_eos=True))
        assert sum(len(chunk.tokens) for chunk in rows) == 210 + 7 * (210 - 192) + 8 * 2

    def test_a_conversation_goes_on_from_its_answer_or_from_before_it(self, hybrid, plain):
        with LLM(hybrid) as llm:
            (first,) = llm.generate(self.questions(1), replace(self.GREEDY, max_tokens=50, ignore_eos=True))
            whole = first.prompt_token_ids + first.outputs[0].token_ids
            assert self.cached(llm, plain, [{"prompt_token_ids": [*whole, 5, 6]}]) == [256]
            assert self.cached(llm, plain, [{"prompt_token_ids": whole[:206] + [9] * 40}]) == [192]


def mtp_logits(model, tensors, tokens, drafts):
    """From transformers' own modules, wired as in vLLM's `Qwen3_5MultiTokenPredictor`."""
    text, eps = model.model, model.config.rms_norm_eps

    def norm(x, name):
        return F.rms_norm(x, (64,), 1 + tensors[f"mtp.{name}.weight"], eps)

    features, logits = text(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for step in range(len(drafts) + 1):
        embedded = text.embed_tokens(torch.tensor([tokens[1:] + drafts[:step]]))
        both = torch.cat([norm(embedded, "pre_fc_norm_embedding"), norm(features, "pre_fc_norm_hidden")], dim=2)
        x, positions = both @ tensors["mtp.fc.weight"].T, torch.arange(both.shape[1])[None]
        output = norm(text.layers[3](x, position_embeddings=text.rotary_emb(x, positions)), "norm")[:, -1:]
        features = torch.cat([features, output], dim=1)
        logits.append(model.lm_head(output)[0, 0])
    return torch.stack(logits)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5 moe"])
def test_the_mtp_heads_logits(tmp_path, name):
    model = write_checkpoint(tmp_path, **FAMILIES[name])
    add_mtp_head(tmp_path)
    own = {name: x for name, x in load_file(tmp_path / "model.safetensors").items() if name.startswith("mtp.")}
    model.save_pretrained(tmp_path, save_original_format=False)  # as published: only the head's experts are apart
    edit_weights(tmp_path, lambda tensors: tensors | own)
    with LLM(tmp_path, draft_model="mtp", num_speculative_tokens=3) as llm:
        stage, seen = loaded_model(llm).drafter.runner.stage, []
        engine_of(llm).speculator.looks_up = False
        stage.logits = lambda hidden, usual=stage.logits: seen.append(usual(hidden)[0]) or usual(hidden)
        (result,) = llm.generate({"prompt_token_ids": list(range(20))}, SamplingParams(temperature=0, max_tokens=6))
    tokens, drafts = [*range(20), result.outputs[0].token_ids[0]], [int(each.argmax()) for each in seen[:2]]
    torch.testing.assert_close(torch.stack(seen[:3]), mtp_logits(model, own, tokens, drafts), atol=2e-4, rtol=0)


def test_shards_and_saved_states_change_no_mtp_draft(hybrid, monkeypatch):
    drafts = record_drafts(monkeypatch)
    with LLM(hybrid, draft_model="mtp", num_speculative_tokens=3, enable_prefix_caching=False) as llm:
        llm.generate(*hot_workload())
    alone = dict(drafts)
    with LLM(hybrid, draft_model="mtp", num_speculative_tokens=3, tensor_parallel_size=2) as llm:
        llm.generate(*hot_workload())
        assert any(result.num_cached_tokens for result in llm.generate(*hot_workload()))
    assert_same_drafts(drafts, alone)


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"linear_conv_kernel_dim": 5}, {}, "must be at most 4"),
        ({"linear_num_value_heads": 3}, {}, "must be a multiple of linear_num_key_heads"),
        ({"linear_key_head_dim": 0}, {}, "linear_key_head_dim must be at least 1"),
        ({}, {"tensor_parallel_size": 4}, "linear attention's key heads"),
    ],
)
def test_what_is_refused(hybrid, tmp_path, fields, options, cause):
    edit_json(shutil.copytree(hybrid, tmp_path / "model") / "config.json", **fields)
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path / "model", **options)


def test_mtp_needs_its_tensors(tiny, tmp_path):
    write_checkpoint(tmp_path, **FAMILIES["qwen3.5"])
    for folder in (tiny, tmp_path):
        with pytest.raises(ValueError, match="with its mtp tensors"):
            LLM(folder, draft_model="mtp")
