"""`processed_logprobs` are those of the distribution that transformers' own processors would sample from."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from runtime import LLM, SamplingParams
from tests.support import assert_same_results

PROMPT = [5, 6, 7, 5, 6]
CASES = [
    ({"temperature": 0.7}, [transformers.TemperatureLogitsWarper(0.7)]),
    ({"temperature": 0, "top_k": 2, "repetition_penalty": 1.5}, [transformers.RepetitionPenaltyLogitsProcessor(1.5)]),
    ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
    (
        {"temperature": 1.3, "top_k": 20, "top_p": 0.8},
        [
            transformers.TemperatureLogitsWarper(1.3),
            transformers.TopKLogitsWarper(20),
            transformers.TopPLogitsWarper(0.8),
        ],
    ),
    ({"allowed_token_ids": list(range(100))}, [transformers.SuppressTokensLogitsProcessor(list(range(100, 258)))]),
]
PARAMS = [
    SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=2, prompt_logprobs=0, **own) for own, _ in CASES
]


@pytest.fixture(scope="module")
def processed(tiny):
    with LLM(tiny, logprobs_mode="processed_logprobs") as llm:
        together = llm.generate([PROMPT] * (len(PARAMS) + 1), [*PARAMS, SamplingParams()])[:-1]
        assert_same_results([llm.generate(PROMPT, params)[0] for params in PARAMS], together)
    return together


def test_they_come_after_penalties_masks_temperature_and_filters(tiny, llm, processed):
    model = AutoModelForCausalLM.from_pretrained(tiny)
    for (_, processors), result, raw in zip(CASES, processed, llm.generate([PROMPT] * 5, PARAMS), strict=True):
        output = result.outputs[0]
        assert output.token_ids == raw.outputs[0].token_ids
        for position, entries in enumerate(output.logprobs):
            context = torch.tensor([PROMPT + output.token_ids[:position]])
            with torch.no_grad():
                logits = transformers.LogitsProcessorList(processors)(context, model(context).logits[:, -1])
            expected = logits[0].log_softmax(0).clamp(min=-9999)[list(entries)]
            assert [entry.logprob for entry in entries.values()] == pytest.approx(expected.tolist(), abs=1e-3)
        ours, theirs = (each.prompt_logprobs[-1][PROMPT[-1]].logprob for each in (result, raw))
        assert ours == pytest.approx(theirs, abs=1e-4)  # A prompt is not sampled, so its logprobs stay raw.


def test_rows_are_filtered_a_few_at_a_time(tiny, processed, monkeypatch):
    monkeypatch.setattr("runtime.model.sampling.sampler._SORTED_ROWS", 2)
    with LLM(tiny, logprobs_mode="processed_logprobs") as llm:
        assert_same_results(llm.generate([PROMPT] * len(PARAMS), PARAMS), processed)


@pytest.mark.parametrize("layout", ["one device", "shards", "pool"])
def test_drafts_and_layouts_give_the_same(tiny, tiny_draft, processed, layout):
    options = {"shards": {"tensor_parallel_size": 2}, "pool": {"draft_workers": 1, "target_workers": 1}}.get(layout, {})
    with LLM(
        tiny, logprobs_mode="processed_logprobs", draft_model=tiny_draft, num_speculative_tokens=3, **options
    ) as llm:
        assert_same_results(llm.generate([PROMPT] * len(PARAMS), PARAMS), processed)
