"""A folder that transformers loads gives its tokens, and one that cannot load gets a line that says why."""

import base64
import json
import logging
import shutil
from dataclasses import replace
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from runtime import LLM, SamplingParams
from runtime.api.text.tokenizer import Tokenizer
from runtime.model.loading.describe import LoadRules, load_config
from runtime.model.loading.hub import locate
from tests import schemes
from tests.families import FAMILIES
from tests.support import ROOT, assert_same_results, edit_json, edit_weights, run_python, write_checkpoint
from tests.test_hybrid import add_mtp_head

PROMPT = [5, 9, 200, 31]


def assert_transformers_tokens(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)[0, len(PROMPT) :].tolist()
    with LLM(folder, **options) as llm:
        (result,) = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(temperature=0, max_tokens=12))
    assert result.outputs[0].token_ids == expected


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize("options", [{}, {"pipeline_parallel_size": 2}], ids=str)
def test_a_stored_head_overrules_a_config_that_says_tied(copy, options, caplog):
    edit_json(copy / "config.json", tie_word_embeddings=True)
    assert_transformers_tokens(copy, **options)
    assert "stores another one" in caplog.text


RENAMINGS = {
    "no prefix": lambda name: name.removeprefix("model."),
    "the prefix twice": lambda name: f"model.{name}",
    "only the head of a tied pair": lambda name: name.replace("model.embed_tokens", "lm_head"),
}


@pytest.mark.parametrize("how", RENAMINGS)
def test_other_tensor_names(tmp_path, how):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda tensors: {RENAMINGS[how](name): x for name, x in tensors.items()})
    assert_transformers_tokens(tmp_path)


def test_a_sharded_base_model(tmp_path):
    write_checkpoint(tmp_path / "causal", tie_word_embeddings=True).model.save_pretrained(
        tmp_path, max_shard_size="100KB"
    )
    assert_transformers_tokens(tmp_path)


def test_one_file_overrules_an_index_that_was_left_behind(copy, tmp_path):
    write_checkpoint(tmp_path / "older", shard_size="100KB", seed=1)
    for path in (tmp_path / "older").glob("model*"):
        shutil.copy(path, copy)
    assert_transformers_tokens(copy)


def test_an_index_that_disagrees_with_its_shards(tmp_path):
    write_checkpoint(tmp_path, shard_size="100KB")
    index = tmp_path / "model.safetensors.index.json"
    listed = json.loads(index.read_text())["weight_map"]
    edit_json(
        index, weight_map={name.removeprefix("model."): file for name, file in listed.items() if "norm" not in name}
    )
    assert_transformers_tokens(tmp_path)


def test_a_broken_generation_config(copy, caplog):
    (copy / "generation_config.json").write_text("")
    assert_transformers_tokens(copy)
    assert "it is left out" in caplog.text


def defaults_of(folder):
    with LLM(folder) as llm:
        return llm.default_sampling_params


def test_generation_settings_become_the_defaults(copy):
    same = {"presence_penalty": 1.5, "frequency_penalty": 0.25, "skip_special_tokens": False}
    renamed = {"min_new_tokens": 300, "stop_strings": ["END"], "suppress_tokens": [7, 999], "bad_words_ids": [[9]]}
    edit_json(copy / "generation_config.json", **same, **renamed)
    wanted = SamplingParams(**same, min_tokens=300, max_tokens=None, stop="END", logit_bias={7: -100, 9: -100})
    assert defaults_of(copy) == wanted


def test_config_json_has_the_settings_only_without_a_generation_config(copy):
    edit_json(copy / "config.json", do_sample=True, temperature=0.3, top_k=7)
    for temperature, top_k in ((None, None), (0.3, 7)):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(copy).generation_config
        assert (theirs.temperature, theirs.top_k) == (temperature, top_k)
        assert defaults_of(copy) == SamplingParams(temperature=temperature or 1, top_k=top_k or 0)
        (copy / "generation_config.json").unlink(missing_ok=True)


def test_a_field_that_the_family_never_reads_is_not_checked(tmp_path):
    write_checkpoint(tmp_path, **FAMILIES["qwen3 moe"] | {"mlp_only_layers": []})
    edit_json(tmp_path / "config.json", shared_expert_intermediate_size=0, intermediate_size=0, linear_num_key_heads="")
    assert_transformers_tokens(tmp_path)
    edit_json(tmp_path / "config.json", moe_intermediate_size=0)
    with pytest.raises(ValueError, match="moe_intermediate_size must be at least 1"):
        LLM(tmp_path)


def test_a_wrapper_that_does_not_say_whether_its_head_is_tied(copy, caplog):
    text = json.loads((copy / "config.json").read_text()) | {"model_type": "mistral"}
    del text["tie_word_embeddings"]
    (copy / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text, "vision_config": {}}))
    from_the_config, as_stored = (load_config(str(copy), load_format=each) for each in ("dummy", "safetensors"))
    assert from_the_config.weight_bytes == as_stored.weight_bytes and not as_stored.tied_head
    assert "stores another one" not in caplog.text
    edit_weights(copy, lambda tensors: {name: x for name, x in tensors.items() if name != "lm_head.weight"})
    assert load_config(str(copy), load_format="safetensors").tied_head


@pytest.mark.parametrize("name", ["self_attn.q_proj.bias", "self_attn.q_norm.weight"])
def test_a_tensor_that_a_layer_would_leave_out_is_refused(copy, name):
    edit_weights(copy, lambda tensors: tensors | {f"model.layers.2.{name}": torch.ones(64)})
    with pytest.raises(ValueError, match=f"stores model.layers.2.{name}, which"):
        LLM(copy)


def test_tensors_that_cannot_change_the_logits_are_left_out(copy):
    harmless = {"v_head.summary.weight": torch.ones(1, 64), "model.layers.0.mlp.up_proj.bias": torch.zeros(96)}
    harmless["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    edit_weights(copy, lambda tensors: tensors | harmless)
    assert_transformers_tokens(copy)


def test_an_mtp_head_in_a_file_of_its_own(tmp_path, monkeypatch):
    write_checkpoint(folder := tmp_path / "model", **FAMILIES["qwen3.5"])
    add_mtp_head(folder)
    tensors = load_file(folder / "model.safetensors")
    places = {name: "model_mtp.safetensors" if name.startswith("mtp") else "model.safetensors" for name in tensors}
    for file in set(places.values()):
        save_file({name: x.clone() for name, x in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mtp").mkdir()  # a folder of that name is given as ./mtp
    with LLM(folder, draft_model="mtp", num_speculative_tokens=2) as llm:
        llm.generate(PROMPT, SamplingParams(max_tokens=8, ignore_eos=True))
        assert llm.stats()["draft_tokens"]


def test_model_optimizers_fp8_is_named_in_a_file_of_its_own(copy, tmp_path):
    schemes.quantise_checkpoint(copy, shutil.copytree(copy, tmp_path / "floats"), schemes.fp8())
    edit_weights(copy, lambda tensors: {name.replace("scale_inv", "scale"): x for name, x in tensors.items()})
    greedy = SamplingParams(temperature=0, max_tokens=8, logprobs=0)
    with LLM(copy) as llm:
        expected = llm.generate(PROMPT, greedy)
    edit_json(copy / "config.json", quantization_config=None)
    (copy / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with LLM(copy, quantization="modelopt") as llm:
        assert_same_results(llm.generate(PROMPT, greedy), expected)
    edit_json(copy / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    with pytest.raises(ValueError, match="modelopt's W4A8_AWQ, which is not supported"):
        LLM(copy)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_that_only_the_processor_has(copy, name):
    (copy / "chat_template.jinja").unlink()
    (copy / name).write_text(json.dumps({"chat_template": "<<{{ messages[0].content }}>>"}))
    with LLM(copy) as llm:
        assert llm.chat([{"role": "user", "content": "hi"}], SamplingParams(max_tokens=1))[0].prompt == "<<hi>>"


@pytest.mark.parametrize("known_by", ["tekken.json", "its vocabulary"])
def test_mistrals_text_is_split_as_in_training(copy, known_by):
    """GPT-2's pattern takes the start of 'The for a contraction."""
    pieces = {3: "[INST]", 4: "[/INST]", 1032: "Ġ", 1278: "Ġthe"} if known_by == "its vocabulary" else {}
    pieces |= dict(enumerate(["'", "T", "h", "e", "'T", "he", "'The"], start=10))
    vocabulary = {pieces.get(index, f"<{index}>"): index for index in range(1300)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("'", "T"), ("h", "e"), ("'T", "he")]))
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"(?i:'t)|\p{L}+"), "isolated")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(copy)
    if known_by == "tekken.json":
        (copy / "tekken.json").write_text(json.dumps({"config": {"pattern": r"[^\p{L}]?\p{L}+"}}))
    config = load_config(str(copy))
    assert Tokenizer.load(config).encode("'The") == [vocabulary["'The"]]
    assert Tokenizer.load(replace(config, tekken_pattern=False)).encode("'The") == [vocabulary["'T"], vocabulary["he"]]


def test_a_tokenizer_that_is_only_a_tekken_json(tmp_path):
    write_checkpoint(tmp_path, "mistral", vocab_size=259)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    tekken = {
        "config": {"pattern": r"\S+|\s+"},
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(("<unk>", "<s>", "</s>"))],
        "vocab": [{"token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = Tokenizer.load(load_config(str(tmp_path)))
    assert tokenizer.encode("a") == [1, 3 + ord("a")] and tokenizer.eos_token_id == 2


def test_gemma_runs_in_float16_only_when_asked_to(copy):
    edit_json(copy / "config.json", model_type="gemma3_text", rope_parameters=None, dtype="float16")
    assert [load_config(str(copy), dtype).dtype_name for dtype in ("auto", "float16")] == ["bfloat16", "float16"]
    assert load_config(str(copy), rules=LoadRules(avoids_overflow=False)).dtype_name == "float16"


def test_a_config_that_names_its_weights(copy):
    (copy / "model.safetensors").rename(copy / "other.safetensors")
    edit_json(copy / "config.json", transformers_weights="other.safetensors")
    assert_transformers_tokens(copy)


def test_layers_that_the_config_leaves_out(copy, caplog):
    edit_json(copy / "config.json", num_hidden_layers=3)
    assert_transformers_tokens(copy)
    assert [level for _, level, message in caplog.record_tuples if "stores 4 layers" in message] == [logging.WARNING]


@pytest.mark.parametrize(
    ("file", "change"),
    [
        *(("config.json", {name: 0}) for name in ("num_key_value_heads", "num_attention_heads", "num_hidden_layers")),
        ("config.json", {"vocab_size": -1}),
        ("config.json", {"architectures": "LlamaForCausalLM"}),
        ("config.json", {"rope_parameters": {"rope_type": "linear", "factor": "2", "rope_theta": 1e4}}),
        ("generation_config.json", {"eos_token_id": "</s>"}),
        ("model.safetensors.index.json", {"weight_map": []}),
    ],
    ids=str,
)
def test_a_bad_field_is_named_with_its_file(copy, file, change):
    if not (copy / file).exists():
        (copy / "model.safetensors").unlink()
        (copy / file).write_text("{}")
    edit_json(copy / file, **change)
    with pytest.raises(ValueError, match=f"{file} is not valid: ({next(iter(change))}|factor) must be") as caught:
        LLM(copy)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "change", [{"exit_layer": "1"}, {"exit_layer": 0}, {"stages": None}, {"length_cutoffs": [0.5]}], ids=str
)
def test_a_bad_field_of_an_adapter(tmp_path, change):
    folder = shutil.copytree(ROOT / "tests/releases/1", tmp_path / "stored")
    edit_json(folder / "adapter/adapter.json", **change)
    with pytest.raises(ValueError, match=f"adapter.json is not valid: {next(iter(change))}"):
        LLM(folder / "model", pipeline_parallel_size=2, adapter=folder / "adapter")


def test_a_bad_field_of_a_training_state(tmp_path):
    folder = shutil.copytree(ROOT / "tests/releases/1", tmp_path / "stored")
    edit_json(folder / "training/in-progress/state.json", seconds="soon")
    done = run_python("-m", "runtime.train", "--model", folder / "model", "-o", folder / "training", "--stages=2")
    assert done.returncode == 2 and "state.json is not valid: seconds must be" in done.stderr, done.stderr


@pytest.mark.parametrize("gated", ["snapshot_download", "hf_hub_download"])
def test_a_gated_model_names_the_token(copy, monkeypatch, gated):
    def refuse(*_, **__):
        response = SimpleNamespace(status_code=401, headers={}, request=None)
        raise GatedRepoError("401 Client Error.\n\nCannot access gated repo", response=response)

    (copy / "model.safetensors").unlink()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(copy))
    monkeypatch.setattr(huggingface_hub, gated, refuse)
    with pytest.raises(ValueError, match=r"is gated.*HF_TOKEN"):
        LLM("someone/gated")


def test_a_mirror_that_lists_no_commit(copy, monkeypatch):
    def snapshot(*_, local_files_only=False, **__):
        if not local_files_only:
            raise LocalEntryNotFoundError("404 for the tree")
        return str(copy)

    files, fetched = (
        [SimpleNamespace(rfilename=name) for name in ("config.json", "onnx/config.json", "trainer_state.json")],
        [],
    )
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda _, revision: SimpleNamespace(siblings=files))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, revision: fetched.append(name))
    assert locate("someone/model") == copy and fetched == ["config.json"]


def test_mistral_common_does_not_stop_start_up(tmp_path):
    """With it installed, transformers would choose a tokenizer class that has no backend."""
    write_checkpoint(tmp_path / "model", "mistral", sliding_window=None)
    (tmp_path / "model/tekken.json").write_text(json.dumps({}))
    script = f"""
import logging, sys, types, importlib.machinery
from transformers.models.auto import tokenization_auto as auto
auto.TOKENIZER_MAPPING_NAMES["mistral"] = "MistralCommonBackend"
auto._use_mistral_format = lambda *_, mistral_format=None, **__: mistral_format is not False
sys.modules["mistral_common"] = stand_in = types.ModuleType("mistral_common")
stand_in.__spec__ = importlib.machinery.ModuleSpec("mistral_common", None)
logging.basicConfig()
from runtime import LLM
print(LLM({str(tmp_path / "model")!r}).generate("a")[0].prompt_token_ids)
"""
    done = run_python("-c", script)
    assert done.stdout.strip() == "[256, 64]", done.stderr
