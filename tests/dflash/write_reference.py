"""Writes tiny random DFlash heads for the target in tests/eagle, and the draft logits that `speculators` gives.

That package pins an older transformers, so this runs in an environment of its own:

    pip install speculators==0.9.0 && TORCHDYNAMO_DISABLE=1 python tests/dflash/write_reference.py
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from speculators.losses import resolve_loss_config
from speculators.models.dflash import DFlashDraftModel

HERE = Path(__file__).parent
TARGET = HERE.parent / "eagle/target"
PROMPT, NEW_TOKENS, BLOCK, MASK = [3, 41, 17, 8, 60, 22, 5, 39, 11], 10, 5, 63
SHAPE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "head_dim": 8}
SHAPE |= {"num_key_value_heads": 1, "max_position_embeddings": 64, "num_hidden_layers": 2}
WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40, "use_sliding_window": True}
HEADS = {
    "plain": ({}, {"draft_vocab_size": 64, "target_layer_ids": [2, 6]}),
    "reduced": (WINDOW | {"attention_bias": True}, {"draft_vocab_size": 40, "target_layer_ids": [7, 0, 3]}),
    "anchored": (
        WINDOW | {"rope_theta": 50.0},
        {
            "draft_vocab_size": 64,
            "target_layer_ids": [4],
            "sample_from_anchor": True,
            "sliding_window_non_causal": True,
        },
    ),
}


def new_head(layers, settings):
    size = settings["draft_vocab_size"]
    tokens = torch.randperm(64)[:size].sort().values
    mapping = {"t2d": torch.isin(torch.arange(64), tokens), "d2t": tokens - torch.arange(size)} if size < 64 else {}
    usual = {"block_size": BLOCK, "mask_token_id": MASK, "draft_attn_impl": "eager"}
    usual |= {"verifier_name_or_path": str(TARGET)}
    head = DFlashDraftModel.from_training_args(
        transformers.Qwen3Config(**SHAPE, **layers), **mapping, **usual, **settings
    )
    for name, parameter in head.named_parameters():
        if parameter.requires_grad:
            parameter.data = ("norm" in name) + 0.3 * torch.randn_like(parameter)
    return head.eval()


def draft_logits(head, layer_inputs, ids, anchor):
    """[drafts, draft_vocab_size]. The package's forward is for training, so it is given one anchor to learn from."""
    padded = torch.nn.functional.pad(ids, (0, BLOCK))
    streams = torch.cat([layer_inputs[layer] for layer in head.target_layer_ids], dim=-1)
    streams = torch.nn.functional.pad(streams, (0, 0, 0, BLOCK))
    is_anchor = (torch.arange(padded.shape[1]) == anchor)[None]
    seen = []
    hook = head.lm_head.register_forward_hook(lambda module, inputs, logits: seen.append(logits[0]))
    loss = resolve_loss_config("kl_div", "eager")
    head(streams, padded, is_anchor, streams[..., :16], torch.zeros_like(padded), loss_config=loss, max_anchors=1)
    hook.remove()
    return seen[0][0 if head.config.sample_from_anchor else 1 :]


@torch.no_grad()
def main():
    torch.manual_seed(0)
    target = transformers.LlamaForCausalLM.from_pretrained(TARGET).eval()
    ids = target.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=NEW_TOKENS)
    layer_inputs = target(ids, output_hidden_states=True).hidden_states
    reference = {"prompt": torch.tensor(PROMPT)}
    for name, settings in HEADS.items():
        head = new_head(*settings)
        head.save_pretrained(HERE / name)
        (HERE / name / "config.py").unlink(missing_ok=True)
        config = HERE / name / "config.json"
        config.write_text(config.read_text().replace(json.dumps(str(TARGET)), '"target"'))
        anchors = range(len(PROMPT), ids.shape[1] - 1)
        reference[name] = torch.stack([draft_logits(head, layer_inputs, ids, anchor) for anchor in anchors])
    save_file(reference, HERE / "logits.safetensors")


if __name__ == "__main__":
    main()
