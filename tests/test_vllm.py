"""What vLLM's offline scripts, TRL and lm-eval pass."""

import argparse
import copy
import pickle
import shutil

import numpy as np
import pytest
import torch

from runtime import LLM, EngineArgs, SamplingParams, StructuredOutputsParams, TokensPrompt
from runtime.engine.config.options import EngineOptions
from tests.support import SMOL, write_tokenizer

GREEDY = SamplingParams(temperature=0, max_tokens=4)
HELLO = [{"role": "user", "content": "hi"}]


def tokens_of(results):
    return [output.token_ids for result in results for output in result.outputs]


def test_a_script_with_engine_flags_and_assigned_parameters(tiny, llm):
    parser = argparse.ArgumentParser()
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=str(tiny))
    with LLM(**vars(parser.parse_args(["--dtype", "float", "--max-model-len", "64"]))) as scripted:
        params = scripted.get_default_sampling_params()
        params.temperature, params.max_tokens = 0, 4
        assert (
            tokens_of(scripted.chat([HELLO, HELLO], params, use_tqdm=False)) == tokens_of(llm.chat(HELLO, GREEDY)) * 2
        )
        assert scripted.get_default_sampling_params().temperature == 1


def test_lm_evals_and_trls_keywords(tiny, llm):
    keywords = {"revision": None, "tokenizer": None, "tokenizer_mode": "auto", "tokenizer_revision": None}
    keywords |= {"trust_remote_code": True, "swap_space": 4, "quantization": None, "max_num_seqs": None, "seed": 1234}
    keywords |= {"enable_lora": False, "max_lora_rank": 16, "disable_log_stats": True, "model_impl": "vllm"}
    keywords |= {"distributed_executor_backend": "external_launcher", "load_format": "auto", "dtype": torch.float32}
    params = SamplingParams(temperature=0, max_tokens=4, spaces_between_special_tokens=False, top_k=-1)
    with LLM(model=str(tiny), **keywords) as other:
        results = other.generate([TokensPrompt(prompt_token_ids=[1, 2])], sampling_params=params, lora_request=None)
    assert tokens_of(results) == tokens_of(llm.generate([1, 2], GREEDY))


@pytest.mark.parametrize(
    ("keywords", "own"),
    [
        ({"dtype": "half"}, {"dtype": "float16"}),
        ({"dtype": torch.bfloat16}, {"dtype": "bfloat16"}),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}},
            {"draft_model": "ngram", "num_speculative_tokens": 3},
        ),
        ({"speculative_config": {"method": "eagle3", "model": "head"}}, {"draft_model": "head"}),
        ({"speculative_config": {"method": "qwen3_next_mtp"}}, {"draft_model": "mtp"}),
    ],
)
def test_other_spellings(keywords, own):
    assert EngineOptions.from_keywords(model="m", **keywords) == EngineOptions(model="m", **own)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"enable_lora": True}, "give lora"),
        ({"cpu_offload_gb": 4}, "cpu_offload_gb=4 is not supported"),
        ({"hf_overrides": {"rope_theta": 1}}, "hf_overrides"),
        ({"distributed_executor_backend": "ray"}, "ray"),
        ({"speculative_config": {"method": "medusa", "model": "m"}}, "medusa"),
        ({"speculative_config": {"model": "m", "disable_by_batch_size": 4}}, "disable_by_batch_size"),
        ({"speculative_config": {"model": "m"}, "draft_model": "d"}, "either"),
        ({"quantization": "awq"}, "are floats"),
        ({"revision": "v2"}, "is a folder"),
        ({"chat_template": "/no/such.jinja"}, "neither a template nor a file"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny, **keywords)


def test_a_revision_reaches_the_hub(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision, **__: asked.append(revision) or tiny)
    with LLM(SMOL, revision="v2", tokenizer_revision="v2") as llm:
        assert asked == ["v2"] and llm.generate("a", GREEDY)


def test_parameters_check_what_is_assigned_and_stay_hashable():
    params = SamplingParams(logit_bias={1: 2}, structured_outputs=StructuredOutputsParams(choice=["a"]))
    other = params.clone()
    assert other == params == copy.deepcopy(params) == pickle.loads(pickle.dumps(params)) and {params: 1}[other]
    other.stop = "end"
    assert other.stop == ("end",) and not params.stop and hash(other) != hash(params)
    with pytest.raises(ValueError, match="top_p"):
        other.top_p = 2
    with pytest.raises(AttributeError, match="did you mean max_tokens"):
        other.max_token = 2
    assert other.top_p == 1


def test_a_request_takes_a_copy_of_its_parameters(llm):
    params, tokens = GREEDY.clone(), []
    llm.add_request("a", "text", params)
    params.max_tokens, params.temperature = 9, 2
    while llm.has_unfinished_requests():
        tokens += [token for update in llm.step() for token in update.outputs[0].token_ids]
    assert [tokens] == tokens_of(llm.generate("text", GREEDY))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_token_ids_as_lists_or_arrays(llm, kind):
    expected = tokens_of(llm.generate([{"prompt_token_ids": [1, 2]}, {"prompt_token_ids": [3, 4]}], GREEDY))
    assert tokens_of(llm.generate(kind([[1, 2], [3, 4]]), GREEDY)) == expected
    assert tokens_of(llm.generate([kind([1, 2]), {"prompt_token_ids": kind([3, 4])}], GREEDY)) == expected
    assert tokens_of(llm.generate(kind([1, 2]), GREEDY)) == expected[:1]


def test_the_engines_seed_repeats_a_script_and_not_a_request(tiny):
    def run(seed):
        with LLM(tiny, seed=seed) as llm:
            return tokens_of(llm.generate(["a", "a"], SamplingParams(max_tokens=8)))

    first = run(1)
    assert first == run(1) != run(2) and first[0] != first[1]


def test_another_tokenizer_and_template(tiny, llm, tmp_path):
    write_tokenizer(tmp_path, reverse=True)
    (tmp_path / "own.jinja").write_text("<{{ messages[0].content }}>")
    with LLM(tiny, tokenizer=tmp_path, chat_template=tmp_path / "own.jinja") as other:
        tokenizer = other.get_tokenizer()
        assert tokenizer.encode("a") != llm.get_tokenizer().encode("a")
        assert tokenizer.decode(other.chat(HELLO, GREEDY)[0].prompt_token_ids) == "<hi>"
        assert other.chat(HELLO, GREEDY, chat_template="({{ messages[0].content }})")[0].prompt == "(hi)"
        assert tokenizer.apply_chat_template(HELLO, tokenize=False) == "<hi>"


def test_a_checkpoint_with_no_tokenizer_borrows_one(tiny, llm, tmp_path):
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "chat*"))
    with LLM(bare, tokenizer=tiny, data_parallel_size=2) as other:
        params = SamplingParams(seed=0, structured_outputs={"regex": "[a-d]{4}"})
        assert tokens_of(other.chat(HELLO, params)) == tokens_of(llm.chat(HELLO, params))


@pytest.mark.parametrize(
    ("use_tqdm", "terminal", "shown"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_the_progress_bar(llm, capsys, monkeypatch, use_tqdm, terminal, shown):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    llm.generate(["a", "b"], SamplingParams(n=2, max_tokens=2), use_tqdm=use_tqdm)
    assert ("2/2" in capsys.readouterr().err) == shown


def test_reset_prefix_cache(llm):
    llm.generate("a" * 40, GREEDY)
    assert llm.generate("a" * 40, GREEDY)[0].num_cached_tokens
    assert llm.reset_prefix_cache() and not llm.generate("a" * 40, GREEDY)[0].num_cached_tokens
