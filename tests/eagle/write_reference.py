"""Writes a tiny random target, EAGLE-3 heads for it, and the draft logits that the `speculators` package gives.

That package pins an older transformers, so this runs in an environment of its own:

    pip install speculators==0.9.0 && TORCHDYNAMO_DISABLE=1 python tests/eagle/write_reference.py
"""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

HERE = Path(__file__).parent
PROMPT, NEW_TOKENS, DEPTH, DRAFT_VOCAB = [3, 41, 17, 8, 60, 22, 5, 39, 11], 10, 4, 40
SHAPE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "head_dim": 8}
SHAPE |= {"num_key_value_heads": 1, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": None}
HEADS = {
    "plain": {"transformer_layer_config": transformers.LlamaConfig(num_hidden_layers=1, **SHAPE)},
    "normed": {
        "transformer_layer_config": transformers.LlamaConfig(num_hidden_layers=1, rope_theta=50.0, **SHAPE),
        "norm_before_residual": True,
        "norm_before_fc": True,
    },
    "deep": {
        "transformer_layer_config": transformers.Qwen3Config(num_hidden_layers=2, attention_bias=True, **SHAPE),
        "eagle_aux_hidden_state_layer_ids": [7, 0, 3, 4],
        "fc_norm": True,
        "norm_output": True,
    },
}


def randomised(model):
    for name, parameter in model.named_parameters():
        parameter.data = ("norm" in name) + 0.3 * torch.randn_like(parameter)
    return model.eval()


def new_head(settings):
    settings["transformer_layer_config"]._attn_implementation = "eager"
    usage = SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=DEPTH)],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    config = Eagle3SpeculatorConfig(draft_vocab_size=DRAFT_VOCAB, speculators_config=usage, **settings)
    head, tokens = randomised(Eagle3DraftModel(config)), torch.randperm(64)[:DRAFT_VOCAB].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(64), tokens), tokens - torch.arange(DRAFT_VOCAB))
    return head, tokens


def draft_logits(head, head_tokens, streams, committed):
    """[DEPTH, DRAFT_VOCAB]. The model is teacher-forced, so each step is given the drafts before it."""
    last_row, drafts, seen = len(committed) - 2, [], []
    streams = torch.nn.functional.pad(streams[:, : last_row + 1], (0, 0, 0, DEPTH))
    hook = head.lm_head.register_forward_hook(lambda module, inputs, logits: seen.append(logits[0, last_row]))
    for step in range(DEPTH):
        ids = torch.tensor([committed[1:] + drafts + [0] * (DEPTH - step)])
        seen.clear()
        head(streams, ids, torch.zeros_like(ids), ttt_steps=step + 1)
        drafts.append(int(head_tokens[seen[-1].argmax()]))
    hook.remove()
    return torch.stack(seen)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    target = randomised(transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=8, **SHAPE)))
    target.save_pretrained(HERE / "target")
    ids = target.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=NEW_TOKENS)
    layer_inputs, tokens = target(ids, output_hidden_states=True).hidden_states, ids[0].tolist()
    reference = {"prompt": torch.tensor(PROMPT)}
    for name, settings in HEADS.items():
        head, head_tokens = new_head(settings)
        head.save_pretrained(HERE / name)
        (HERE / name / "config.py").unlink(missing_ok=True)
        taps = settings.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])
        streams = torch.cat([layer_inputs[layer] for layer in taps], dim=-1)
        lengths = range(len(PROMPT) + 1, len(tokens))
        reference[name] = torch.stack([draft_logits(head, head_tokens, streams, tokens[:each]) for each in lengths])
    save_file(reference, HERE / "logits.safetensors")


if __name__ == "__main__":
    main()
