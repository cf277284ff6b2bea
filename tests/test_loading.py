"""A folder that transformers loads gives its tokens, and one that cannot load gets a line that says why."""

import json
import logging
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

from runtime import LLM, SamplingParams
from runtime.model.hub import locate
from tests.support import ROOT, edit_json, edit_weights, run_python, write_checkpoint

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
