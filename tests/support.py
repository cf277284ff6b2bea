"""Tiny random checkpoints that transformers writes, and workloads to compare modes on."""

import copy
import itertools
import json
import random
import re
import subprocess
import sys
import time
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from runtime import SamplingParams
from runtime.costs import CostCurve, CostModel
from runtime.executor.devices.real import CpuDevice
from runtime.kernels.native import instruction_sets
from runtime.speculation.depth import DepthChoice, DepthController
from runtime.speculation.speculator import Speculator

ROOT = Path(__file__).parents[1]
GPU = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # with none, Triton is interpreted
CPU_BACKENDS = [*instruction_sets(), "16 lanes, emulated"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, VOCAB = 256, 257, 258
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ mood }}[assistant]"


def write_tokenizer(folder, reverse=False):
    """One token a byte, and it adds a BOS to plain text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def random_model(family, settings):
    """transformers has Qwen3-VL's text models only beside their towers."""
    if not family.startswith("qwen3_vl"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 8}
    vision |= {"deepstack_visual_indexes": [], "num_position_embeddings": 4, "patch_size": 2}
    text = settings | {"tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(family.removesuffix("_text"), text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config)


def write_checkpoint(folder, family="llama", shard_size="1GB", seed=0, **settings):
    shape = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    shape |= {
        "vocab_size": VOCAB,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = random_model(family, copy.deepcopy(shape | settings)).eval()
    # These start as ones and zeros, which would hide a mix-up.
    for name, parameter in model.state_dict(keep_vars=True).items():
        if re.search(r"norm|bias|\.D$|scale$|layer_scalar", name):
            parameter.data += 0.2 * torch.randn_like(parameter)
        if "sinks" in name:
            parameter.data = 2 * torch.randn_like(parameter)
        if "A_log" in name:  # some heads forget at once, and some remember for hundreds of positions
            parameter.data = torch.linspace(-6, 1, len(parameter))
    model.save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder)
    return model


def edit_weights(folder, change):
    path = Path(folder) / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def script_model(folder, follows):
    """Makes the next token depend on the last alone. `follows` has the likeliest ones after each, and after None."""

    def rewrite(tensors):
        embedding, head = (tensors[name].zero_() for name in ("model.embed_tokens.weight", "lm_head.weight"))
        embedding[:, list(follows).index(None)] = 1
        for column, (token, following) in enumerate(follows.items()):
            if token is not None:
                embedding[token] = torch.eye(embedding.shape[1])[column]
            for rank, each in enumerate(following):
                head[each, column] = 5 - rank
        tensors["model.norm.weight"].fill_(1)
        return {name: x * 0 if "o_proj" in name or "down_proj" in name else x for name, x in tensors.items()}

    edit_weights(folder, rewrite)


def script_depths(monkeypatch, depths, probes=(None,)):
    """`auto` goes round these choices. A token is worth so much that few drafts are dropped."""
    depths, probes = itertools.cycle(depths), itertools.cycle(probes)

    def probe(controller, choice, backlog):
        depth = next(probes)
        return choice if depth is None else choice._replace(depth=depth, probing=choice.batch if choice.depth else 1)

    monkeypatch.setattr(DepthController, "choose", lambda _, batch, *rest: DepthChoice(next(depths), 0.01, batch))
    monkeypatch.setattr(DepthController, "probe", probe)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def mixed_workload(count=14, seed=0, longest=70, new_tokens=24):
    """Prompts that share prefixes and repeat themselves, with every kind of sampling among them."""
    draw = random.Random(seed)
    shared = draw.choices(range(256), k=33)
    kinds = [
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9, "n": 2},
        {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3, "logprobs": 2},
        {"temperature": 1.0, "top_k": 5, "min_tokens": 6, "stop_token_ids": list(range(0, 256, 9))},
        {"temperature": 0.5, "min_p": 0.1, "prompt_logprobs": 1, "logprobs": 0},
        {"temperature": 0, "stop": ["e", "7", "A", "z"]},
        {"temperature": 1.5, "frequency_penalty": -0.5},
    ]
    prompts = [shared * (index % 2) + draw.choices(range(8), k=draw.randint(1, longest - 33)) for index in range(count)]
    params = [
        SamplingParams(seed=index, max_tokens=draw.randint(new_tokens // 2, new_tokens), **kinds[index % len(kinds)])
        for index in range(count)
    ]
    return [{"prompt_token_ids": prompt} for prompt in prompts], params


RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
}


def constrained_workload():
    """The mixed workload, with every kind of constraint on most of its requests."""
    kinds = [
        {"structured_outputs": {"json": RECORD}},
        {"structured_outputs": {"regex": "[a-d]{3,9}(, then the same again [a-d]{2}){2}"}, "bad_words": ["ab", "dd"]},
        {},
        {"structured_outputs": {"choice": ["positive", "negative", "neither of those"]}},
        {"allowed_token_ids": list(range(40, 50)), "logit_bias": {41: 2, 42: -100}},
        {"structured_outputs": {"grammar": 'start: "(" start ")" | /[0-9]{4}/ " plus " start | "zero"'}},
        {"structured_outputs": {"json_object": True}},
        {"structured_outputs": {"json": RECORD}, "max_tokens": 7},
    ]
    prompts, params = mixed_workload(count=16)
    unhindered = {"max_tokens": 80, "stop_token_ids": ()}
    return prompts, [replace(each, **unhindered | kind) for each, kind in zip(params, itertools.cycle(kinds))]


def assert_same_results(results, expected):
    def logprobs(rows):
        return [entry.logprob for row in rows or () if row for entry in row.values()]

    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(
            logprobs(result.prompt_logprobs), logprobs(wanted.prompt_logprobs), atol=2e-4, rtol=0
        )
        for ours, theirs in zip(result.outputs, wanted.outputs, strict=True):
            assert ours.token_ids == theirs.token_ids
            assert (ours.text, ours.finish_reason, ours.stop_reason) == (
                theirs.text,
                theirs.finish_reason,
                theirs.stop_reason,
            )
            torch.testing.assert_close(logprobs(ours.logprobs), logprobs(theirs.logprobs), atol=2e-4, rtol=0)


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **{"cwd": ROOT, **options}
    )


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


def frontend_of(llm):
    """What an `LLM` or an `AsyncLLM` drives. Tests reach inside those only through this."""
    return llm._frontend


def engine_of(llm):
    return frontend_of(llm).engine


def free_copies():
    return CostModel(CostCurve([(0, 1.0), (1, 2.0)]))


def always_swap(llm):
    """Makes swapping a preempted sequence seem cheaper than computing it again."""
    engine_of(llm).scheduler.cache.costs = free_copies()


def loaded_model(llm):
    """The runners of an engine that has one device."""
    return engine_of(llm).executor.rank.loaded_model


def processes_of(executor):
    return [psutil.Process(member.process.pid) for member in executor.team.members]


def descendants():
    return set(psutil.Process().children(recursive=True))


def with_whole_rounds(monkeypatch):
    """Gives a CPU graphs, and so whole rounds. Each replay runs the Python that a GPU would have captured."""
    monkeypatch.setattr(CpuDevice, "recorder", lambda device: lambda run: run)


def record_drafts(monkeypatch):
    """A dict that gets each of a drafter's tokens and probabilities, by all that they should depend on."""
    drafts, join = {}, Speculator.join

    def recording_join(speculator, sequence, proposal=((), ()), most=0, *rest, **named):
        for index, (token, probability) in enumerate(list(zip(*proposal, strict=True))[:most]):
            before = *sequence.tokens, *proposal.tokens[:index]
            drafts[sequence.rule.noise_seed, sequence.committed, *before] = token, probability
        return join(speculator, sequence, proposal, most, *rest, **named)

    monkeypatch.setattr(Speculator, "__init__", partialmethod(Speculator.__init__, looks_up=False))
    monkeypatch.setattr(Speculator, "join", recording_join)
    return drafts


def assert_same_drafts(drafts, expected, at_least=100):
    shared = sorted(drafts.keys() & expected.keys())
    assert len(shared) >= at_least
    assert [drafts[key][0] for key in shared] == [expected[key][0] for key in shared]
    assert [drafts[key][1] for key in shared] == pytest.approx([expected[key][1] for key in shared], abs=1e-4)


def hot_workload(count=6, new_tokens=30):
    """So hot that the noise, which a drafter shares, often decides. Whole rounds can draw all of it."""
    prompts, _ = mixed_workload(count)
    kinds = [
        {"temperature": 3},
        {"temperature": 2, "top_p": 0.98},
        {"temperature": 0},
        {"temperature": 3, "min_p": 0.01},
    ]
    each_kind = zip(range(count), itertools.cycle(kinds))
    return prompts, [SamplingParams(seed=index, max_tokens=new_tokens + index, **kind) for index, kind in each_kind]


def write_eagle_head(folder, draft_vocab_size=240, **fields):
    """A random one for `write_checkpoint`'s model, in the authors' layout."""
    shapes = {"fc": (64, 192), "norm": (64,), "lm_head": (draft_vocab_size, 64)}
    layer = {"self_attn.q_proj": (64, 128), "self_attn.k_proj": (32, 128), "self_attn.v_proj": (32, 128)}
    layer |= {
        "self_attn.o_proj": (64, 64),
        "mlp.gate_proj": (96, 64),
        "mlp.up_proj": (96, 64),
        "mlp.down_proj": (64, 96),
    }
    layer |= dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (64,))
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": ("norm" in name) + 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    tensors["d2t"] = torch.randperm(VOCAB)[:draft_vocab_size].sort().values - torch.arange(draft_vocab_size)
    config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"vocab_size": VOCAB, "draft_vocab_size": draft_vocab_size, "max_position_embeddings": 16}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "float16"} | fields))
    return folder


def write_dflash_head(folder, **fields):
    """A random one for `write_checkpoint`'s model, in the authors' layout."""
    layer = {"self_attn.q_proj": (64, 64), "self_attn.k_proj": (32, 64), "self_attn.v_proj": (32, 64)}
    layer |= {"self_attn.o_proj": (64, 64), "self_attn.q_norm": (16,), "self_attn.k_norm": (16,)}
    layer |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (64,))
    shapes = {"fc": (64, 192), "hidden_norm": (64,), "norm": (64,)}
    shapes |= {f"layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    torch.manual_seed(0)
    tensors = {f"{name}.weight": ("norm" in name) + 0.1 * torch.randn(shape) for name, shape in shapes.items()}
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 2, "head_dim": 16}
    config |= {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config |= {"vocab_size": VOCAB, "block_size": 6, "num_target_layers": 4}
    config |= {"dflash_config": {"mask_token_id": 255, "target_layer_ids": [0, 3, 1]}}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder
