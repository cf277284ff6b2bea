"""EAGLE-3 heads. test_heads.py runs them in every layout."""

import json
import shutil
from collections import Counter, defaultdict

import pytest
import torch
from safetensors.torch import load_file

from runtime import LLM, SamplingParams
from runtime.engine.config.draft import draft_config_for
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from tests.families import FAMILIES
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
    write_checkpoint,
    write_eagle_head,
)

REFERENCE = ROOT / "tests/eagle"
LOGITS = load_file(REFERENCE / "logits.safetensors")


def draft_logits(folder):
    """By the number of tokens that the target has made, less one, and the number of drafts before."""
    prompt, seen = LOGITS["prompt"].tolist(), {}
    with LLM(REFERENCE / "target", draft_model=folder, num_speculative_tokens=4) as llm:
        engine, stage = engine_of(llm), loaded_model(llm).drafter.runner.stage
        engine.speculator.looks_up = False
        steps = Counter()

        def logits(hidden, whole=stage.logits):
            (sequence,) = engine.scheduler.running
            made = sequence.committed - len(prompt) - 1
            seen[made, steps[made]] = whole(hidden)[0, stage.head_tokens]
            steps[made] += 1
            return whole(hidden)

        stage.logits = logits
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(temperature=0, max_tokens=len(LOGITS["plain"]) + 1))
    assert len(seen) > 20
    return seen


def assert_reference_logits(folder, name):
    for place, drafted in draft_logits(folder).items():
        torch.testing.assert_close(drafted, LOGITS[name][place], atol=1e-4, rtol=0)


def reference_head(folder, name, layers=(), **fields):
    path = shutil.copytree(REFERENCE / name, folder) / "config.json"
    edit_json(
        path, transformer_layer_config=json.loads(path.read_text())["transformer_layer_config"] | dict(layers), **fields
    )
    return folder


@pytest.mark.parametrize("name", ["plain", "normed", "deep"])
def test_the_logits_are_those_of_the_speculators_package(name):
    assert_reference_logits(REFERENCE / name, name)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}},
        {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False, "layer_types": ["sliding_attention"]},
        {"model_type": "qwen3", "layer_types": ["full_attention"] * 8},
        {"model_type": "phi3"},
    ],
    ids=str,
)
def test_the_authors_layout_gives_the_same(tmp_path, fields):
    folder = shutil.copytree(REFERENCE / "plain", tmp_path / "head")
    layers = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    (folder / "config.json").write_text(json.dumps(layers | {"draft_vocab_size": 40} | fields))
    edit_weights(folder, lambda tensors: {name.replace("layers.0", "midlayer"): x for name, x in tensors.items()})
    assert_reference_logits(folder, "plain")


def test_norm_before_fc_within_eagle_config(tmp_path):
    head = reference_head(tmp_path / "head", "normed", norm_before_fc=False, eagle_config={"norm_before_fc": True})
    assert_reference_logits(head, "normed")


def test_sglangs_older_names_for_the_norms_of_the_taps(tmp_path):
    head = reference_head(tmp_path / "head", "deep", fc_norm=False, use_aux_norm=True)
    older = {f"fc_norm.{tap}.weight": f"aux_norm_{name}.weight" for tap, name in enumerate(("low", "mid", "high"))}
    edit_weights(head, lambda tensors: {older.get(name, name): x for name, x in tensors.items()})
    assert_reference_logits(head, "deep")


def test_a_window_hides_exactly_the_keys_before_it(tmp_path):
    window = {"sliding_window": 13, "layer_types": ["sliding_attention"]}
    errors = defaultdict(list)  # against the same head with no window, by the number of keys
    for (made, drafts), drafted in draft_logits(reference_head(tmp_path / "head", "plain", window)).items():
        errors[len(LOGITS["prompt"]) + made + drafts].append((drafted - LOGITS["plain"][made, drafts]).abs().max())
    assert max(errors[13]) < 1e-4 and max(errors[14]) > 0.1


def assert_heads_draft_alike(target, head, other, monkeypatch):
    recorded, each = record_drafts(monkeypatch), []
    for folder in (head, other):
        with LLM(target, draft_model=folder, num_speculative_tokens=3) as llm:
            llm.generate(*hot_workload(3))
        each.append(dict(recorded))
        recorded.clear()
    assert_same_drafts(*each)


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_whole_vocabulary_head_without_lm_head_takes_the_targets(tmp_path, monkeypatch, family):
    """Granite's is tied, and scales its logits."""
    table = write_checkpoint(tmp_path / "target", **FAMILIES[family]).lm_head.weight.detach()
    bare, own = (write_eagle_head(tmp_path / name, draft_vocab_size=VOCAB) for name in ("bare", "own"))
    edit_weights(
        bare, lambda tensors: {name: x for name, x in tensors.items() if name not in ("lm_head.weight", "d2t")}
    )
    edit_json(bare / "config.json", draft_vocab_size=None)
    edit_weights(own, lambda tensors: tensors | {"lm_head.weight": table / FAMILIES[family].get("logits_scaling", 1)})
    assert_heads_draft_alike(tmp_path / "target", bare, own, monkeypatch)


def test_a_head_that_fuses_nothing_reads_the_targets_final_stream(tiny, tmp_path, monkeypatch):
    unfused = write_eagle_head(tmp_path / "unfused", eagle_config={"use_aux_hidden_state": False})
    same = write_eagle_head(tmp_path / "same", eagle_aux_hidden_state_layer_ids=[4], norm_before_fc=True, bias=True)
    final_norm = load_file(tiny / "model.safetensors")["model.norm.weight"]
    identity = {"input_norm.weight": final_norm, "fc.weight": torch.eye(64), "fc.bias": torch.zeros(64)}
    edit_weights(same, lambda tensors: tensors | identity)
    assert_heads_draft_alike(tiny, unfused, same, monkeypatch)


@pytest.mark.parametrize(
    "name", ["input_norm.weight", "fc_norm.0.weight", "fc.bias", "mask_hidden", "layers.1.input_layernorm.weight"]
)
def test_a_stored_tensor_that_nothing_reads_is_an_error(tiny, tmp_path, name):
    edit_weights(write_eagle_head(tmp_path), lambda tensors: tensors | {name: torch.ones(64)})
    with pytest.raises(ValueError, match=f"stores {name}, which nothing"):
        LLM(tiny, draft_model=tmp_path)


def test_a_head_with_every_token_gets_a_shortlist(tiny, llm, tmp_path):
    whole = write_eagle_head(tmp_path, draft_vocab_size=VOCAB)
    with LLM(tiny, draft_model=whole, num_speculative_tokens=2, draft_vocab_size=200) as drafted:
        assert_same_results(drafted.generate(*hot_workload()), llm.generate(*hot_workload()))
        assert len(loaded_model(drafted).drafter.runner.stage.head_tokens) == 200 and drafted.stats()["accepted_tokens"]


def test_a_head_may_read_the_last_layers_output(tiny, tmp_path):
    last = write_eagle_head(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 4])
    with LLM(tiny, draft_model=last, num_speculative_tokens=1) as drafted, torch.inference_mode():
        runner = loaded_model(drafted).runner
        output = runner.forward(runner.scratch_chunks(1, 5))
        torch.testing.assert_close(runner.taps[4][:5], output)


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"hidden_size": 128}, {}, "hidden states of size 128, not 64"),
        ({"hidden_size": 128, "target_hidden_size": 64}, {}, "has no embedding"),
        ({"vocab_size": 300}, {}, "vocabulary has 300 tokens"),
        ({"draft_vocab_size": 300}, {}, "its draft_vocab_size is 300"),
        ({"draft_vocab_size": 100}, {}, "d2t of .* does not give"),
        ({"draft_vocab_size": "many"}, {}, "draft_vocab_size must be"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, r"reads the layers \[2, 16, 29\], of 4"),
        ({"speculators_model_type": "peagle"}, {}, "is a 'peagle' drafter"),
        ({"model_type": "gpt2"}, {}, "has 'gpt2' layers"),
        ({}, {"draft_vocab_size": 100}, "already has a head of 240"),
        ({}, {"draft_workers": 1, "target_workers": 1, "draft_ahead": "on"}, "cannot draft ahead"),
    ],
)
def test_what_is_refused(tiny, tmp_path, fields, options, cause):
    edit_json(write_eagle_head(tmp_path) / "config.json", **fields)
    options = EngineOptions(str(tiny), draft_model=str(tmp_path), **options)
    with pytest.raises(ValueError, match=cause):
        draft_config_for(options, str(tmp_path), config_for(options))


def test_a_head_is_no_model_and_is_never_unpickled(tiny, tmp_path):
    with pytest.raises(ValueError, match="give it as draft_model"):
        LLM(write_eagle_head(tmp_path))
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only safetensors"):
        LLM(tiny, draft_model=tmp_path)
