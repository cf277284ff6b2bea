"""The decoder against transformers, and what loading refuses."""

import json
import shutil

import pytest
import torch
import transformers

from runtime import LLM, SamplingParams
from runtime.kernels import kernels_for
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import SafetensorsWeights
from tests.families import FAMILIES
from tests.support import BOS, ROOT, SMOL, VOCAB, edit_json, edit_weights, run_python, write_checkpoint

ORIGINAL = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
CHECKPOINTS = FAMILIES | {
    "llama, tied and sharded": {"tie_word_embeddings": True, "shard_size": "100KB"},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "llama 3 rope": {
        "rope_parameters": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **ORIGINAL,
        }
    },
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 300.0}},
    "qwen2, 7 heads a group": {
        "family": "qwen2",
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "hidden_size": 56,
    },
    "qwen3 with yarn": {
        "family": "qwen3",
        "head_dim": 80,
        "rope_parameters": {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    },
}


def all_logprobs(result, vocab):
    return torch.tensor(
        [
            [row[token].logprob for token in range(vocab)]
            for row in result.prompt_logprobs[1:] + result.outputs[0].logprobs
        ]
    )


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_match_transformers_however_it_is_scheduled(tmp_path, name):
    model = write_checkpoint(tmp_path, vocab_size=100, bos_token_id=None, eos_token_id=None, **CHECKPOINTS[name])
    prompts = [{"prompt_token_ids": torch.randint(100, (length,)).tolist()} for length in (45, 1, 32)]
    params = SamplingParams(temperature=0, max_tokens=20, logprobs=100, prompt_logprobs=100)
    layout = CacheLayout(load_config(str(tmp_path)), 4)
    cells = layout.cells
    small = 84 + (4 * (2 * 2 * cells.blocks - cells.state_blocks) if cells else 0)  # beside three requests' states
    if layout.groups.have_windows:  # They free their KV, so it takes a smaller pool to preempt.
        small = 4 * -(-layout.groups.device_blocks(64) // layout.groups.kv_groups) if layout.groups[0].holds_kv else 32
    for options in ({}, {"max_num_seqs": 1, "max_num_batched_tokens": 7}, {"kv_cache_tokens": small, "block_size": 4}):
        with LLM(tmp_path, **options) as llm:
            for result in llm.generate(prompts, params):
                tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]])
                torch.testing.assert_close(
                    all_logprobs(result, 100), model(tokens).logits[0].log_softmax(1), atol=3e-4, rtol=0
                )
            assert (llm.stats()["preemptions"] > 0) == ("kv_cache_tokens" in options)


@pytest.mark.xdist_group("smol")
def test_granite_4_matches_transformers_and_calls_a_tool():
    name = "ibm-granite/granite-4.0-350m"
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "description": "Today's.", "parameters": city}}]
    messages = [{"role": "user", "content": "What is the weather like in Boston?"}]
    with LLM(name, dtype="float32", max_model_len=512) as llm:
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=40), tools=tools)
    inputs = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    (output,) = result.outputs
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=40)[0].tolist()
    assert result.prompt_token_ids + output.token_ids == expected
    (call,) = output.tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("get_weather", {"city": "Boston"})


def test_smollm2_matches_transformers():
    conversations = [
        [{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Write a haiku about rain 🌧.")
    ]
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    with LLM(SMOL, dtype="float32", max_num_batched_tokens=24) as llm:
        results = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=24))
    for conversation, result in zip(conversations, results, strict=True):
        inputs = tokenizer.apply_chat_template(
            conversation, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        expected = reference.generate(**inputs, do_sample=False, max_new_tokens=24)[
            0, len(result.prompt_token_ids) :
        ].tolist()
        assert result.outputs[0].token_ids == expected
        assert result.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)

    tokens = results[0].prompt_token_ids + results[0].outputs[0].token_ids
    with LLM(SMOL, dtype="bfloat16") as llm, torch.no_grad():
        (scored,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=20))
        exact = reference(torch.tensor([tokens])).logits[0].log_softmax(1)
        theirs = (
            transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)(torch.tensor([tokens]))
            .logits[0]
            .float()
            .log_softmax(1)
        )
    cells = [
        (row, token, entry.logprob)
        for row, entries in enumerate(scored.prompt_logprobs[1:])
        for token, entry in entries.items()
    ]
    our_error = sum(abs(value - exact[row, token]) for row, token, value in cells)
    assert our_error <= sum(abs(theirs[row, token] - exact[row, token]) for row, token, _ in cells) * 1.1


def test_a_stage_reads_only_its_own_layers(tiny):
    config, names = load_config(str(tiny)), []

    class Spy(SafetensorsWeights):
        def read(self, name, *rest):
            names.append(name)
            return super().read(name, *rest)

    Stage(config, Spy(config, torch.device("cpu")), kernels_for(torch.device("cpu")), range(1, 3))
    assert {".".join(name.split(".")[:3]) for name in names} == {"model.layers.1", "model.layers.2"}


def test_dummy_weights_need_only_a_configuration():
    with LLM(ROOT / "bench/models/tiny", load_format="dummy") as llm:
        assert (
            len(llm.generate({"prompt_token_ids": [1, 2]}, SamplingParams(max_tokens=3))[0].outputs[0].token_ids) == 3
        )
        with pytest.raises(ValueError, match="no tokenizer"):
            llm.generate("text")


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_generation_config_gives_stop_tokens_and_defaults(copy, llm):
    greedy = llm.generate("hello", SamplingParams(temperature=0, max_tokens=9))[0].outputs[0].token_ids
    edit_json(copy / "generation_config.json", eos_token_id=[VOCAB - 1, greedy[5]], do_sample=False, top_k=3)
    with LLM(copy) as engine:
        (output,) = engine.generate("hello")[0].outputs
        assert engine.default_sampling_params.top_k == 3
    assert (output.token_ids, output.finish_reason) == (greedy[: greedy.index(greedy[5]) + 1], "stop")


def test_old_style_rope_settings(copy):
    config = json.loads((copy / "config.json").read_text())
    del config["rope_parameters"]
    (copy / "config.json").write_text(
        json.dumps(config | {"rope_theta": 123.0, "rope_scaling": {"type": "linear", "factor": 2.0}})
    )
    assert (
        load_config(str(copy)).kinds[0].rope.parameters.items()
        >= {"rope_theta": 123.0, "rope_type": "linear", "factor": 2.0}.items()
    )


def test_exactly_one_bos(llm):
    one = SamplingParams(max_tokens=1)
    for result in llm.generate("hi", one) + llm.chat(
        [{"role": "user", "content": "hi"}], one, chat_template_kwargs={"mood": "!"}
    ):
        assert result.prompt_token_ids[0] == BOS and result.prompt_token_ids.count(BOS) == 1
    assert result.prompt == "<s>[user]hi![assistant]"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        (
            {"model_type": "gemma3_text", "rope_parameters": None, "final_logit_softcapping": 30.0},
            "final_logit_softcapping is not supported",
        ),
        ({"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 3}, "has only 2"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}, "vision_config": {}}, "'paligemma' model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "gpt2"}, "'gpt2' model"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic' is not supported"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"intermediate_size": 128}, "has shape"),
        ({"num_hidden_layers": 5}, "no tensor model.layers.4"),
        ({"hidden_size": "big"}, "not valid"),
    ],
)
def test_unsupported_checkpoints_are_refused_in_one_line(copy, change, cause):
    edit_json(copy / "config.json", **change)
    with pytest.raises(ValueError, match=cause) as caught:
        LLM(copy)
    assert "\n" not in str(caught.value)


def test_damaged_weights_are_refused(copy):
    edit_weights(copy, lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)})
    with pytest.raises(ValueError, match="I8, with no scales"):
        LLM(copy)
    (copy / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(ValueError, match="cannot read"):
        LLM(copy)
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(ValueError, match="only safetensors"):
        LLM(copy)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_num_seq": 1}, "did you mean max_num_seqs"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"block_size": 0}, "block_size"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "GPU"),
        ({"max_model_len": 10**6}, "beyond the 512"),
        ({"kv_cache_tokens": 2**31 - 1}, "does not fit"),
        ({"num_speculative_tokens": 3}, "needs draft_model"),
        ({"draft_model": "ngram", "pipeline_parallel_size": 2, "adapter": "a"}, "cannot be combined"),
        ({"draft_model": "x", "draft_workers": 1, "target_workers": 2, "pool_policy": "paired"}, "as many"),
    ],
)
def test_bad_options_are_refused(tiny, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny, **options)


def test_an_engine_starts_with_one_scan_of_transformers_and_without_its_modelling_code(tiny):
    script = """
import sys, runtime
scanned = []
sys.addaudithook(lambda event, arguments: event == "os.scandir" and scanned.append(str(arguments[0])))
runtime.LLM(sys.argv[1]).generate("a")
assert sum(folder.endswith("transformers/models") for folder in scanned) == 1
from transformers.models import BertConfig
assert "transformers.core_model_loading" not in sys.modules and "transformers.activations" not in sys.modules
from transformers import activations
from transformers.utils import type_validators
assert set(type_validators.ACT2FN) == set(activations.ACT2FN) > {"silu"}
"""
    done = run_python("-c", script, tiny)
    assert done.returncode == 0, done.stderr
