"""`update_weights` from a model as trainers wrap it, against that model's own forward."""

import peft
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from runtime import LLM, SamplingParams
from tests.families import FAMILIES
from tests.support import edit_json, write_checkpoint
from tests.test_lora import CASES, SOME, TOKENS, write_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
STACKED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MERGED = {name: CASES[name] for name in ("plain", "patterns", "dora", "biases", "saved modules", "a saved router")}
MERGED["stacked experts"] = FAMILIES["mixtral"], STACKED


def has_the_scores_of(policy, llm):
    (result,) = llm.generate(TOKENS, SamplingParams(max_tokens=1, prompt_logprobs=0))
    ours = torch.tensor([row[token].logprob for token, row in zip(TOKENS[1:], result.prompt_logprobs[1:], strict=True)])
    theirs = policy(input_ids=torch.tensor([TOKENS])).logits[0, :-1].log_softmax(1)[range(len(ours)), TOKENS[1:]]
    return torch.allclose(ours, theirs, atol=3e-4, rtol=0)


def assert_it_takes(folder, source, policy, **options):
    with LLM(folder, **options) as llm:
        assert not has_the_scores_of(policy, llm)
        llm.update_weights(source)
        assert has_the_scores_of(policy, llm)


def train(policy):
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)


def test_torchs_wrappers(tiny, tmp_path):
    policy = write_checkpoint(tmp_path, seed=1)
    apply_activation_checkpointing(policy, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    wrapped = torch.compile(torch.nn.DataParallel(policy), backend="eager")
    assert any("_orig_mod.module." in name and "_checkpoint_wrapped" in name for name, _ in wrapped.named_parameters())
    assert_it_takes(tiny, wrapped.named_parameters(), policy)


@pytest.mark.parametrize("case", MERGED)
def test_a_peft_model_is_merged_and_left_as_it_was(tmp_path, case):
    policy = write_lora(tmp_path, *MERGED[case])
    before = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
    assert_it_takes(tmp_path / "base", policy.named_parameters(), policy)
    torch.testing.assert_close(policy.state_dict(), before, atol=0, rtol=0)


def with_an_inactive_adapter(policy):
    policy.add_adapter("reference", peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "k_proj"]))
    return policy.named_parameters()


def already_merged(policy):
    policy.merge_adapter()
    return policy.named_parameters()


SOURCES = {
    "the model": lambda policy, folder: policy,
    "a state dict": lambda policy, folder: policy.state_dict(),
    "only what is trained": lambda policy, folder: [
        each for each in policy.named_parameters() if each[1].requires_grad
    ],
    "with an inactive adapter": lambda policy, folder: with_an_inactive_adapter(policy),
    "already merged": lambda policy, folder: already_merged(policy),
    "the adapter's folder": lambda policy, folder: folder / "lora",
}


@pytest.mark.parametrize("source", SOURCES)
def test_each_way_to_give_a_peft_model(tmp_path, source):
    policy = write_lora(tmp_path, {}, SOME | {"use_rslora": True})
    assert_it_takes(tmp_path / "base", SOURCES[source](policy, tmp_path), policy)


def test_an_adapter_that_is_trained_further_is_not_merged_twice(tmp_path):
    train(policy := write_lora(tmp_path, *CASES["a tied embedding"]))
    assert_it_takes(tmp_path / "lora", policy.named_parameters(), policy)


def test_copies_of_an_adapters_tensors_are_refused(tmp_path):
    policy = write_lora(tmp_path, {}, SOME)
    with LLM(tmp_path / "base") as llm, pytest.raises(ValueError, match="does not show its adapter's scale"):
        llm.update_weights((name, tensor.clone()) for name, tensor in policy.named_parameters())


@pytest.mark.parametrize("case", ["a tied embedding", "a saved head that was tied"])
def test_an_adapter_cannot_untie_a_live_engines_head(tmp_path, case):
    policy = write_lora(tmp_path, *CASES[case])
    with LLM(tmp_path / "base") as llm, pytest.raises(ValueError, match=r"ties the head|is tied to it"):
        llm.update_weights(policy.named_parameters())


def test_an_adapter_that_keeps_the_head_tied(tmp_path):
    settings = SOME | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    policy = write_lora(tmp_path, {"tie_word_embeddings": True}, settings)
    assert_it_takes(tmp_path / "base", policy, policy)


def test_a_tied_folder_also_changes_an_untied_engines_head(tiny, tmp_path):
    assert_it_takes(tiny, tmp_path, write_checkpoint(tmp_path, seed=1, tie_word_embeddings=True))


def test_a_folder_whose_config_is_only_spelt_otherwise(tiny, tmp_path):
    policy = write_checkpoint(tmp_path, seed=1)
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=10000, use_cache=False, eos_token_id=[257, 3])
    assert_it_takes(tiny, tmp_path, policy)
