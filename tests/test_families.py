"""Every family in every mode and on every back end. `test_models.py` holds each to transformers' logits."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from runtime import LLM, SamplingParams
from runtime.kernels import kernels_for
from runtime.model import families
from runtime.model.chunk import Chunk
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.lora import open_weights
from runtime.model.runner import Runner
from runtime.model.staging import pack_batch, upload, view_batch
from runtime.paged_kv.manager import KVCacheManager
from runtime.pipeline.splitting import split_layers
from tests.families import FAMILIES
from tests.support import (
    assert_same_results,
    edit_weights,
    loaded_model,
    mixed_workload,
    write_checkpoint,
    write_tokenizer,
)
from tests.test_pipeline import write_adapter

CPU = torch.device("cpu")
WORKLOAD = mixed_workload(count=7)
POOLED = "gemma 4", "gemma 4 moe", "gpt-oss", "granite 4", "nemotron-h", "glm-4.5", "minimax-m2", "qwen3-vl moe"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives a family's folder, and the results of plain decoding."""
    written = {}

    def get(name):
        if name not in written:
            write_checkpoint(folder := tmp_path_factory.mktemp("family"), **FAMILIES[name])
            with LLM(folder, max_num_seqs=1, enable_prefix_caching=False) as llm:
                written[name] = folder, llm.generate(*WORKLOAD)
        return written[name]

    return get


def test_every_family_has_a_test_checkpoint():
    assert {settings["family"] for settings in FAMILIES.values()} == families.FAMILIES.keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_speculation_and_swapping(checkpoint, tiny, name):
    folder, expected = checkpoint(name)
    for options in (
        {"draft_model": folder, "num_speculative_tokens": 3},
        {"draft_model": "ngram", "num_speculative_tokens": 2, "max_num_batched_tokens": 9},
        {"kv_cache_tokens": 128, "host_kv_gb": 0.01},
    ):
        with LLM(folder, **options) as llm:
            assert_same_results(llm.generate(*WORKLOAD), expected)


# A pool's workers load a model as one device does, so only families with every kind of layer between them start one.
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *((name, "stages and shards") for name in FAMILIES),
        *((name, "pool") for name in ("gemma 3", "olmo 3", "qwen3 moe", *POOLED)),
    ],
)
def test_modes_with_workers(checkpoint, tmp_path, name, mode):
    folder, expected = checkpoint(name)
    options = {"draft_model": folder, "draft_workers": 1, "target_workers": 1, "num_speculative_tokens": 2}
    if mode != "pool":
        adapter = write_adapter(tmp_path, folder, 2)
        options = {"pipeline_parallel_size": 2, "tensor_parallel_size": 2, "adapter": adapter, "drop_ratio": 0}
    with LLM(folder, **options) as llm:
        assert_same_results(llm.generate(*WORKLOAD), expected)


@pytest.mark.parametrize("name", ["olmo 2", "nemotron-h"])
def test_norms_across_heads_with_more_shards_than_kv_heads(checkpoint, name):
    folder, expected = checkpoint(name)
    with LLM(folder, tensor_parallel_size=4) as llm:
        assert_same_results(llm.generate(*WORKLOAD), expected)


@pytest.mark.parametrize("kernels", ["triton", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
def test_other_back_ends(checkpoint, monkeypatch, name, kernels):
    folder, _ = checkpoint(name)
    prompt, params = {"prompt_token_ids": list(range(17))}, SamplingParams(temperature=0, max_tokens=2, logprobs=3)
    with LLM(folder, device="cpu") as llm:
        expected = llm.generate(prompt, params)
    monkeypatch.setenv("OUTRIDER_KERNELS", kernels)
    with LLM(folder, enforce_eager=kernels == "reference") as llm:
        assert_same_results(llm.generate(prompt, params), expected)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "gemma 4"])  # Its embeddings are not replayed.
def test_a_replay_gives_the_bits_of_the_loop(checkpoint, name):
    config = load_config(str(checkpoint(name)[0]), "bfloat16")
    stage = Stage(config, open_weights(config, "safetensors", CPU), kernels_for(CPU))
    layout = CacheLayout(config, 16)
    cache = KVCache(layout, torch.randn(3 * layout.groups.device_blocks(48), *layout.block.block_shape).bfloat16())
    own_taps = {2: torch.zeros(30, 64).bfloat16()}
    runner = Runner(stage, KVCache(layout, cache.blocks.clone()), tapped=[2], most_rows=30)
    manager = KVCacheManager(len(cache.blocks), layout.groups)
    for spans in ([(0, 19), (40, 41)], [(2, 5)]):
        tables = [manager.open((), 48) for _ in spans]
        chunks = [
            Chunk([0] * (end - start), start, table.blocks, other_groups=table.for_chunk(start, end))
            for (start, end), table in zip(spans, tables, strict=True)
        ]
        tokens = sum(len(chunk.tokens) for chunk in chunks)
        hidden = torch.randn(tokens, 64).bfloat16()
        packed = upload(pack_batch(chunks, runner.block_sizes, tokens, len(chunks)), CPU)
        _, batches = view_batch(packed, len(layout.groups), tokens, len(chunks), 19)
        looped = stage.forward(hidden.clone(), batches, list(map(cache.of_layer, range(config.layers))), own_taps)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(stage, "forward", None)
            assert torch.equal(runner.forward(chunks, hidden=hidden), looped)
        assert torch.equal(runner.cache.blocks.view(torch.int16), cache.blocks.view(torch.int16))
        assert torch.equal(runner.taps[2][:tokens], own_taps[2][:tokens]) and own_taps[2].any()


def test_timing_work_has_distinct_tokens(llm):
    """Equal ones would all choose the same experts."""
    chunks = loaded_model(llm).runner.scratch_chunks(8, 2)
    assert len({token for chunk in chunks for token in chunk.tokens}) == 16


def scores_match(model, folder, tokens, **options):
    with LLM(folder, **options) as llm:
        (result,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = torch.tensor([row[token].logprob for token, row in zip(tokens[1:], result.prompt_logprobs[1:], strict=True)])
    theirs = model(input_ids=torch.tensor([tokens])).logits[0, :-1].log_softmax(1)[range(len(ours)), tokens[1:]]
    return torch.allclose(ours, theirs, atol=3e-4, rtol=0)


def test_longrope_factors_are_fixed_at_start_up(tmp_path):
    model, tokens = write_checkpoint(tmp_path, **FAMILIES["phi-4"]), list(range(200))
    assert load_config(str(tmp_path)).context == 128
    assert scores_match(model, tmp_path, tokens[:100]) and scores_match(model, tmp_path, tokens, max_model_len=300)
    assert not scores_match(model, tmp_path, tokens[:100], max_model_len=300)  # transformers takes the short ones here


@pytest.mark.parametrize(
    "name", ["granite moe", "mixtral", "qwen3 moe", "qwen3.5 moe", "granite 4", "nemotron-h", "glm-4.5", "minimax-m2"]
)
def test_experts_saved_as_transformers_holds_them(tmp_path, name):
    model = write_checkpoint(tmp_path, **FAMILIES[name])
    model.save_pretrained(tmp_path, save_original_format=False)
    assert scores_match(model, tmp_path, list(range(30)))


@pytest.mark.parametrize(("wrapper", "name"), [("gemma3", "gemma 3"), ("mistral3", "ministral 3"), ("llava", "llama")])
def test_a_checkpoint_with_a_vision_tower_runs_as_text(tmp_path, wrapper, name):
    text = write_checkpoint(tmp_path / "text", **FAMILIES[name]).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "patch_size": 14} | ({"head_dim": 8} if wrapper == "mistral3" else {})
    more = {"mm_tokens_per_image": 4} if wrapper == "gemma3" else {"image_token_index": 255}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text.to_dict(), vision_config=vision, **more)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert scores_match(model, tmp_path, list(range(30)))


def test_a_vision_tower_is_mentioned_at_start_up(checkpoint, tmp_path, caplog):
    load_config(str(shutil.copytree(checkpoint("qwen3-vl")[0], tmp_path / "own")))
    assert "has a vision tower, which is not loaded: the model runs as text" in caplog.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model_type": "deepseek_v3", "kv_lora_rank": 512}, "'deepseek_v3' model with latent attention"),
        ({"model_type": "glm_moe_dsa", "kv_lora_rank": 512, "index_topk": 2048}, "with sparse attention"),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "silu"}, "activation 'silu'; supported are relu2"),
        ({"model_type": "llama", "hidden_act": "relu2"}, "activation 'relu2'"),
        ({"model_type": "glm4_moe", "n_group": 5}, "cannot choose 8 of 128 experts within 1 of 5 groups"),
        ({"model_type": "granitemoehybrid", "mamba_d_conv": 5}, "mamba_d_conv must be at most 4"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"model_type": "llama", "partial_rotary_factor": 4.0}, "cannot rotate 512 of a head's 128"),
    ],
)
def test_what_cannot_run_is_refused_from_its_config_alone(tmp_path, fields, cause):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path)


def test_layers_that_share_kv_stay_on_the_last_stage(checkpoint):
    config = load_config(str(checkpoint("gemma 4")[0]))
    assert config.attention_layers == [0, 1, 2, 3] and [kind.kv_from for kind in config.kinds[4:]] == [2, 3]
    assert split_layers(config, 3) == [range(1), range(1, 2), range(2, 6)]
    with pytest.raises(ValueError, match="the last 4 share KV, too few for 4"):
        split_layers(config, 4)


def test_projections_that_a_sharing_layer_does_not_use_may_be_stored(tmp_path):
    model = write_checkpoint(tmp_path, **FAMILIES["gemma 4"])
    edit_weights(tmp_path, lambda tensors: tensors | {"model.layers.5.self_attn.k_proj.weight": torch.ones(64, 64)})
    assert scores_match(model, tmp_path, list(range(30)))


def test_published_qwen3_vl_has_its_experts_transposed(tmp_path):
    model = write_checkpoint(tmp_path, **FAMILIES["qwen3-vl moe"] | {"moe_intermediate_size": 32})  # One is square.
    edit_weights(tmp_path, lambda all: {name: x.mT.contiguous() if "experts" in name else x for name, x in all.items()})
    assert scores_match(model, tmp_path, list(range(30)))


def test_a_routers_biases_keep_float32(checkpoint):
    folder, _ = checkpoint("glm-4.5")
    with LLM(folder, dtype="bfloat16") as llm:
        held = loaded_model(llm).runner.stage.layers[1].feed_forward.block.routed.score_biases
    assert torch.equal(held, load_file(folder / "model.safetensors")["model.layers.1.mlp.gate.e_score_correction_bias"])
