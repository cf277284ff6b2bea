"""PEFT adapters, against PEFT's own forward."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime import LLM, SamplingParams
from runtime.model.loading.describe import LoadRules, load_config
from runtime.model.loading.fingerprint import fingerprint
from tests.families import FAMILIES
from tests.support import assert_same_results, edit_json, mixed_workload, write_checkpoint
from tests.test_families import scores_match

TOKENS = list(range(30))
SOME = {"target_modules": ["q_proj", "down_proj"]}
CASES = {
    "plain": ({}, {"target_modules": "all-linear"}),
    "rank-stabilised": ({}, SOME | {"use_rslora": True}),
    "patterns": ({}, SOME | {"rank_pattern": {"layers.1.mlp.down_proj": 2}, "alpha_pattern": {"q_proj": 3}}),
    "dora": ({}, {"target_modules": ["v_proj", "embed_tokens"], "use_dora": True}),
    "biases": ({"attention_bias": True}, {"target_modules": ["q_proj", "o_proj"], "lora_bias": True}),
    "trained biases": ({"attention_bias": True}, SOME | {"bias": "all"}),
    "saved modules": ({}, SOME | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "a tied embedding": ({"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
    "a saved head that was tied": ({"tie_word_embeddings": True}, SOME | {"modules_to_save": ["lm_head"]}),
    "fused projections": (FAMILIES["phi-3"], {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "a hybrid": (FAMILIES["qwen3.5"], {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]}),
    "a saved router": (FAMILIES["mixtral"], {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
    "the attention of a mixture": (FAMILIES["mixtral"], {"target_modules": ["q_proj", "v_proj"]}),
}


def write_lora(folder, base, settings, added_tokens=0):
    model = write_checkpoint(folder / "base", **base)
    if added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + added_tokens)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder / "lora", save_embedding_layers=bool(added_tokens))
    edit_json(folder / "lora/adapter_config.json", base_model_name_or_path=str(folder / "base"))
    return tuned


@pytest.mark.parametrize("case", CASES)
def test_logits_match_peft(tmp_path, case):
    tuned = write_lora(tmp_path, *CASES[case])
    assert scores_match(tuned, tmp_path / "base", TOKENS, lora=tmp_path / "lora")
    assert not scores_match(tuned, tmp_path / "base", TOKENS)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "embed_tokens"]], ids=str)
def test_added_tokens(tmp_path, tied, targets):
    saved = ["lm_head"] if "embed_tokens" in targets and not tied else None
    settings = {"target_modules": targets, "modules_to_save": saved}
    tuned = write_lora(tmp_path, {"tie_word_embeddings": tied}, settings, added_tokens=3)
    assert scores_match(tuned, tmp_path / "lora", [*TOKENS, 260, 4])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_lora(folder := tmp_path_factory.mktemp("peft"), *CASES["dora"])
    return folder


@pytest.mark.parametrize("mode", ["shards", "pool"])
def test_workers_merge_it_too(folder, mode):
    with LLM(folder / "base", lora=folder / "lora") as llm:
        expected = llm.generate(*mixed_workload(7))
    pool = {"draft_model": folder / "base", "draft_workers": 1, "target_workers": 1}
    with LLM(folder / "lora", **pool if mode == "pool" else {"tensor_parallel_size": 2}) as llm:
        assert_same_results(llm.generate(*mixed_workload(7)), expected)


def test_an_adapter_beside_its_model_is_merged(tmp_path):
    tuned = write_lora(tmp_path, {}, SOME)
    both = shutil.copytree(tmp_path / "lora", (tmp_path / "base").rename(tmp_path / "both"), dirs_exist_ok=True)
    assert scores_match(tuned, both, TOKENS) and scores_match(tuned, both, TOKENS, lora=both)
    assert load_config(str(both), rules=LoadRules(own_adapter=False)).lora is None


def test_an_adapter_beside_a_config_takes_the_base_that_it_names(tmp_path):
    tuned = write_lora(tmp_path, {}, SOME)
    shutil.copy(tmp_path / "base/config.json", tmp_path / "lora")
    shutil.copy(tmp_path / "lora/adapter_model.safetensors", tmp_path / "lora/value_head.safetensors")  # not a model
    assert scores_match(tuned, tmp_path / "lora", TOKENS)


def test_it_changes_the_fingerprint(folder, tmp_path):
    edit_json(shutil.copytree(folder / "lora", tmp_path / "stronger") / "adapter_config.json", lora_alpha=7)
    configs = (
        load_config(str(folder / "base"), lora=each and str(each))
        for each in (None, folder / "lora", tmp_path / "stronger")
    )
    assert len({fingerprint(config, "safetensors") for config in configs}) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "PROMPT_TUNING"}, "only LORA can be merged"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens, which cannot be merged"),
        ({"init_lora_weights": "pissa"}, "changed the base"),
        ({"r": "4"}, "r must be int"),
        ({"rank_pattern": {"(": 2}}, "bad rank_pattern"),
    ],
)
def test_what_cannot_be_merged_is_refused(folder, tmp_path, change, cause):
    edit_json(shutil.copytree(folder / "lora", tmp_path / "lora") / "adapter_config.json", **change)
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path / "lora")


@pytest.mark.parametrize(
    ("other", "cause"), [({"num_hidden_layers": 2}, "does not have"), ({"num_key_value_heads": 1}, "does not fit")]
)
def test_an_adapter_of_another_model_is_refused(folder, tmp_path, other, cause):
    write_checkpoint(tmp_path, **other)
    with pytest.raises(ValueError, match=cause):
        LLM(tmp_path, lora=folder / "lora").generate("a", SamplingParams(max_tokens=1))


def test_adapter_points_to_lora(folder):
    with pytest.raises(ValueError, match=r"give it as lora \(--lora\)"):
        LLM(folder / "base", adapter=folder / "lora")


def test_a_saved_module_of_another_shape_is_refused(tmp_path):
    write_lora(tmp_path, {}, {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]})
    path = tmp_path / "lora/adapter_model.safetensors"
    tensors = load_file(path)
    save_file({name: each.T.contiguous() if "down_proj" in name else each for name, each in tensors.items()}, path)
    with pytest.raises(ValueError, match="does not fit"):
        LLM(tmp_path / "base", lora=tmp_path / "lora")
