"""DFlash heads: their logits, and how their checkpoints are read. test_heads.py runs them in every layout."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from runtime import LLM, SamplingParams
from runtime.costs import CostCurve, CostModel
from runtime.engine.config.draft import draft_config_for
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from tests.support import (
    ROOT,
    VOCAB,
    assert_same_drafts,
    assert_same_results,
    edit_json,
    edit_weights,
    engine_of,
    hot_workload,
    loaded_model,
    record_drafts,
    write_dflash_head,
)

REFERENCE, TARGET = ROOT / "tests/dflash", ROOT / "tests/eagle/target"
LOGITS = load_file(REFERENCE / "logits.safetensors")


def draft_logits(folder):
    """Each block's logits, by the number of tokens that the target has made, less one."""
    prompt, seen = LOGITS["prompt"].tolist(), {}
    with LLM(TARGET, draft_model=folder, num_speculative_tokens=described(TARGET, folder).block_drafts) as llm:
        engine, stage = engine_of(llm), loaded_model(llm).drafter.runner.stage

        def logits(hidden, whole=stage.logits):
            (sequence,) = engine.scheduler.running
            own = whole(hidden)
            seen[sequence.committed - len(prompt) - 1] = own if stage.head_tokens is None else own[:, stage.head_tokens]
            return whole(hidden)

        stage.logits = logits
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=len(LOGITS["plain"]) + 2))
    assert len(seen) > 5
    return seen


def assert_reference_logits(folder, name, change=lambda logits: logits):
    for made, drafted in draft_logits(folder).items():
        torch.testing.assert_close(drafted, change(LOGITS[name][made][: len(drafted)]), atol=1e-4, rtol=0)


def described(target, folder, **options):
    options = EngineOptions(str(target), draft_model=str(folder), **options)
    return draft_config_for(options, str(folder), config_for(options))


def as_the_authors_write_it(tmp_path, name, nested=(), **fields):
    folder = shutil.copytree(REFERENCE / name, tmp_path / "head")
    config = json.loads((folder / "config.json").read_text())
    own = {"mask_token_id": 63, "target_layer_ids": [layer - 1 for layer in config["aux_hidden_state_layer_ids"]]}
    usual = {"architectures": ["DFlashDraftModel"], "block_size": 5, "num_target_layers": 8}
    authors = config["transformer_layer_config"] | usual | {"dflash_config": own | dict(nested)} | fields
    (folder / "config.json").write_text(json.dumps(authors))
    return folder


@pytest.mark.parametrize("name", ["plain", "reduced", "anchored"])
def test_the_logits_are_those_of_the_speculators_package(name):
    assert_reference_logits(REFERENCE / name, name)


ROPE = {"rope_type": "default", "rope_theta": 10000.0}


@pytest.mark.parametrize(
    ("name", "nested", "fields"),
    [
        ("plain", {}, {}),
        ("plain", {"target_layer_ids": None}, {}),  # Of eight layers, two are by default the outputs of 1 and 5.
        ("plain", {"block_size": 5}, {"block_size": 16, "model_type": "gemma4_text", "architectures": None}),
        ("plain", {"use_swa": True, "swa_window_size": 40}, {}),
        ("plain", {}, {"rope_parameters": {"sliding_attention": ROPE, "full_attention": ROPE | {"rope_theta": 5}}}),
        ("plain", {}, {"rope_parameters": ROPE | {"rope_dim": 8, "partial_rotary_factor": 0.25}}),
        ("plain", {}, {"rope_parameters": None, "rope_scaling": None, "rope_theta": 10000}),
        ("reduced", {}, {"draft_vocab_size": 40}),
        ("anchored", {"sample_from_anchor": True, "causal": False}, {}),
        ("anchored", {"sample_from_anchor": True, "causal": True}, {"is_causal": False}),
    ],
    ids=str,
)
def test_the_authors_layout_gives_the_same(tmp_path, name, nested, fields):
    assert_reference_logits(as_the_authors_write_it(tmp_path, name, nested, **fields), name)


def test_other_names_for_the_fusion(tmp_path):
    names = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
    head = as_the_authors_write_it(tmp_path, "plain")
    edit_weights(head, lambda tensors: {names.get(name, name): x for name, x in tensors.items()})
    assert_reference_logits(head, "plain")


def test_interleaved_rope_and_a_scale_on_the_values(tmp_path):
    def stored(name, x):
        in_pairs = x.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2) if ".q_" in name or ".k_" in name else x
        return in_pairs / 4 if ".v_proj" in name else in_pairs

    head = as_the_authors_write_it(
        tmp_path, "reduced", {"attention_value_scale": 4}, draft_vocab_size=40, is_neox_style=False
    )
    edit_weights(head, lambda tensors: {name: stored(name, x) for name, x in tensors.items()})
    assert_reference_logits(head, "reduced")


def test_scaled_embeddings_a_mask_of_its_own_and_capped_logits(tmp_path):
    table = load_file(TARGET / "model.safetensors")["model.embed_tokens.weight"]
    settings = {"mask_token_id": 62, "input_embedding_scale": 2, "output_multiplier": 3, "final_logit_softcapping": 2}
    head = as_the_authors_write_it(tmp_path, "plain", settings)
    edit_weights(
        head, lambda tensors: tensors | {"embed_tokens.weight": table / 2, "mask_embedding": table[63].clone()}
    )
    assert_reference_logits(head, "plain", lambda logits: 2 * (3 * logits / 2).tanh())


def test_a_window_hides_exactly_the_keys_before_it(tmp_path):
    """A block's last row has the latest window, which has the first key for as long as there are 16 keys."""
    head = as_the_authors_write_it(tmp_path, "plain", {"use_swa": True, "swa_window_size": 16})
    errors = {
        len(LOGITS["prompt"]) + made + 5: (each - LOGITS["plain"][made][: len(each)]).abs().max()
        for made, each in draft_logits(head).items()
    }
    assert errors[16] < 1e-4 and errors[17] > 0.01


def test_a_mask_may_be_named_by_its_text(tiny, tmp_path):
    head = write_dflash_head(tmp_path, dflash_config={"target_layer_ids": [0, 2], "mask_token": "</s>"})
    assert described(tiny, head).features.block.mask_token == 257
    edit_json(head / "config.json", dflash_config={"target_layer_ids": [0, 2]})
    with pytest.raises(ValueError, match=f"mask token of .* is {VOCAB}, in a vocabulary of {VOCAB}"):
        described(tiny, head)


def test_a_draft_does_not_depend_on_how_much_of_its_block_is_wanted(tiny, llm, tmp_path, monkeypatch):
    drafts, each = record_drafts(monkeypatch), []
    for depth in (2, 5):
        with LLM(tiny, draft_model=write_dflash_head(tmp_path), num_speculative_tokens=depth) as drafted:
            assert_same_results(drafted.generate(*hot_workload()), llm.generate(*hot_workload()))
        each.append(dict(drafts))
        drafts.clear()
    assert_same_drafts(*each)


def test_more_blocks_than_fit_one_forward(tiny, llm, tmp_path):
    head = write_dflash_head(tmp_path, block_size=64)
    with LLM(tiny, draft_model=head, num_speculative_tokens=1, max_num_batched_tokens=40) as drafted:
        runner, rows = loaded_model(drafted).drafter.runner, []
        runner.after_forward = lambda batch: rows.append(len(batch.slots))
        assert_same_results(drafted.generate(*hot_workload(16)), llm.generate(*hot_workload(16)))
    assert max(rows) == 512


def test_auto_may_verify_a_whole_block(tiny, tmp_path):
    for block, most in (12, 11), (40, 16):
        with LLM(tiny, draft_model=write_dflash_head(tmp_path, block_size=block)) as llm:
            assert engine_of(llm).speculator.controller.max_depth == most


def test_a_block_is_priced_as_one_forward():
    by_rows = CostCurve([(0, 10.0), (100, 110.0)])
    assert CostModel(by_rows).drafting(requests=2, depth=4) == 4 * 12
    assert CostModel(by_rows, draft_block=8).drafting(requests=2, depth=4) == 26


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"hidden_size": 128}, {}, "hidden states of size 128, not 64"),
        ({"vocab_size": 300}, {}, "vocabulary has 300 tokens"),
        ({"num_target_layers": 36}, {}, "its target has 36 layers, not 4"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 9]}}, {}, r"reads the layers \[2, 10\], of 4"),
        ({"dflash_config": {"mask_token_id": "one"}}, {}, "mask_token_id must be"),
        ({"dflash_config": [1]}, {}, "dflash_config must be"),
        ({"block_size": 1}, {}, "block_size of .* must be from 2"),
        ({"layer_types": ["full_attention"]}, {}, "layer_types, for each layer"),
        ({"layer_types": ["sliding_attention"] * 2}, {}, "no sliding_window"),
        ({"rope_parameters": {"rope_dim": "all"}}, {}, "rope_dim must be"),
        ({"rope_scaling": {"sliding_attention": {"rope_dim": "all"}}}, {}, "rope_dim must be"),
        ({"rope_scaling": {"rope_dim": 64}}, {}, "cannot rotate 64 of a head's 16"),
        ({"rope_scaling": {"rope_dim": -2}}, {}, "cannot rotate -2"),
        ({"output_multiplier": float("nan")}, {}, "output_multiplier .* must be above 0"),
        ({"architectures": ["Qwen3DSparkModel"]}, {}, "is a 'dspark' drafter"),
        ({"speculators_model_type": "dflash2"}, {}, "is a 'dflash2' drafter"),
        ({"markov_rank": 256}, {}, "DSpark's Markov head"),
        ({"dflash_config": {"conv_kernel_size": 2}}, {}, "DFlash 2's convolutions"),
        ({"dflash_config": {"projector_type": "domino"}}, {}, "Domino"),
        ({"quantization_config": {"quant_algo": "W4A16_NVFP4"}}, {}, "is quantised"),
        ({}, {"num_speculative_tokens": 6}, "can be at most 5"),
    ],
)
def test_what_is_refused(tiny, tmp_path, fields, options, cause):
    with pytest.raises(ValueError, match=cause):
        described(tiny, write_dflash_head(tmp_path, **fields), **options)


@pytest.mark.parametrize("name", ["mask_hidden", "fc.bias", "layers.2.mlp.up_proj.weight", "markov_head.w1.weight"])
def test_a_stored_tensor_that_nothing_reads_is_an_error(tiny, tmp_path, name):
    edit_weights(write_dflash_head(tmp_path), lambda tensors: tensors | {name: torch.ones(64)})
    with pytest.raises(ValueError, match=f"stores {name}, which nothing"):
        LLM(tiny, draft_model=tmp_path)


def test_it_is_no_model_and_its_pickled_mask_is_never_read(tiny, tmp_path):
    with pytest.raises(ValueError, match="give it as draft_model"):
        LLM(write_dflash_head(tmp_path))
    (tmp_path / "mask_embedding.pt").write_bytes(b"anything")
    with pytest.raises(ValueError, match="has a pickle, mask_embedding"):
        LLM(tiny, draft_model=tmp_path)
