import random
import shutil

import pytest
import torch
import transformers

from runtime import LLM, SamplingParams
from runtime.kernels.reference import gumbel
from runtime.model.sampling.sampler import noise_key
from runtime.sequences.ngrams import LONGEST_MATCH
from runtime.sequences.sequence import Sequence
from runtime.speculation.speculator import Speculator
from tests import reference_round
from tests.support import (
    VOCAB,
    assert_same_results,
    edit_json,
    edit_weights,
    engine_of,
    frontend_of,
    loaded_model,
    mixed_workload,
    script_depths,
    write_tokenizer,
)

PRESSURE = {"kv_cache_tokens": 160, "max_num_batched_tokens": 20}


def some_right_some_wrong(stats):
    return 0 < stats["accepted_tokens"] < stats["verified_drafts"] <= stats["draft_tokens"]


@pytest.mark.parametrize("options", [{}, PRESSURE], ids=["roomy", "tight"])
@pytest.mark.parametrize("depth", [1, 2, 4, 7, 16])
@pytest.mark.parametrize("drafter", ["model", "ngram"])
def test_the_tokens_of_plain_decoding(tiny, tiny_draft, llm, drafter, depth, options):
    prompts, params = mixed_workload()
    # A reward for repeating gives prompt lookup something to find.
    prompts += [{"prompt_token_ids": [index, 2, 3]} for index in range(4)]
    params += [
        SamplingParams(seed=index, temperature=index % 2, max_tokens=60, presence_penalty=-2, repetition_penalty=0.5)
        for index in range(4)
    ]
    with LLM(
        tiny, draft_model=tiny_draft if drafter == "model" else "ngram", num_speculative_tokens=depth, **options
    ) as engine:
        results = engine.generate(prompts, params)
        stats = engine.stats()
    assert_same_results(results, llm.generate(prompts, params))
    assert some_right_some_wrong(stats) and (stats["preemptions"] > 0) == bool(options)
    assert stats["accepted_tokens"] == sum(result.metrics.accepted_tokens for result in results)
    assert stats["generated_tokens"] == sum(len(output.token_ids) for result in results for output in result.outputs)


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_the_engines_rounds_are_those_of_the_reference(tiny, tiny_draft, temperature):
    prompt, params = [1, 2, 3], SamplingParams(seed=0, temperature=temperature, max_tokens=40, ignore_eos=True)
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=2, device="cpu") as llm:
        engine = engine_of(llm)
        engine.speculator.looks_up = False
        llm.add_request("a", {"prompt_token_ids": prompt}, params)
        (sequence,), steps = engine.scheduler.waiting, []
        while llm.has_unfinished_requests():
            before = sequence.committed
            llm.step()
            steps.append(sequence.tokens[before : sequence.committed])

    def noise(position):
        key = torch.tensor([[noise_key(sequence.rule.noise_seed, position)]], dtype=torch.uint64)
        return gumbel(key.view(torch.int32), VOCAB)[0]

    models = map(transformers.AutoModelForCausalLM.from_pretrained, (tiny, tiny_draft))
    assert steps == list(reference_round.generate(*models, prompt, 40, 2, temperature, noise))
    assert set(map(len, steps[1:])) == {1, 2, 3}  # Rounds accepted no draft, one, and both.


@pytest.mark.parametrize("overlap", [False, True])
def test_auto_switches_depth_without_changing_tokens(tiny, tiny_draft, plain_results, monkeypatch, overlap):
    script_depths(monkeypatch, [0, 0, 3, 3, 0, 1, 0, 0, 0, 7], probes=[None, 1, None, 0, 2, None, None])
    with LLM(tiny, draft_model=tiny_draft, **PRESSURE) as llm:
        engine_of(llm).overlap = overlap
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        assert some_right_some_wrong(llm.stats())


@pytest.mark.parametrize("ending", ["stop token", "stop string", "max_tokens"])
def test_an_ending_inside_an_accepted_run(tiny, llm, ending):
    (whole,) = llm.generate("abc", SamplingParams(temperature=0, max_tokens=8))[0].outputs
    decode = frontend_of(llm).intake.tokenizer.hf.decode
    at = next(
        index
        for index in range(2, 7)
        if decode([whole.token_ids[index]]).isascii() and whole.token_ids[index] not in whole.token_ids[:index]
    )
    fields = {
        "stop token": {"stop_token_ids": [whole.token_ids[at]]},
        "stop string": {"stop": decode([whole.token_ids[at]])},
        "max_tokens": {"max_tokens": at + 1},
    }
    params = SamplingParams(temperature=0, logprobs=1, **fields[ending])
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=8) as engine:  # its own draft is always right
        results = engine.generate("abc", params)
        stats = engine.stats()
    assert_same_results(results, llm.generate("abc", params))
    assert (stats["generated_tokens"], stats["rounds"]) == (at + 1, 1)
    assert stats["accepted_tokens"] == stats["verified_drafts"] == at - (ending == "max_tokens")


def test_a_round_is_depth_draft_forwards_even_after_full_acceptance(tiny):
    with LLM(tiny, draft_model=tiny, num_speculative_tokens=3, enforce_eager=True) as llm:
        runner, lengths = loaded_model(llm).drafter.runner, []
        runner.forward = lambda chunks, unread, run=runner.forward: (
            lengths.append(len(chunks[0].tokens)) or run(chunks, unread)
        )
        llm.generate({"prompt_token_ids": [1, 2, 3, 4]}, SamplingParams(seed=3, max_tokens=13, ignore_eos=True))
    assert lengths == [5, 1, 1, 2, 1, 1, 2, 1, 1]


@pytest.fixture
def draft(tiny_draft, tmp_path):
    return shutil.copytree(tiny_draft, tmp_path / "draft")


def test_context_limits(tiny, draft):
    edit_json(draft / "config.json", max_position_embeddings=30)
    prompts = [{"prompt_token_ids": list(range(length))} for length in (5, 28, 47)]
    params = SamplingParams(temperature=0, ignore_eos=True)
    with (
        LLM(tiny, max_model_len=48) as plain,
        LLM(tiny, max_model_len=48, draft_model=draft, num_speculative_tokens=5) as llm,
    ):
        results = llm.generate(prompts, params)
        assert_same_results(results, plain.generate(prompts, params))
        assert llm.stats()["accepted_tokens"] > 0
    assert [(len(result.outputs[0].token_ids), result.outputs[0].finish_reason) for result in results] == [
        (43, "length"),
        (20, "length"),
        (1, "length"),
    ]


@pytest.mark.parametrize("padded", ["draft", "target"])
def test_vocabularies_padded_differently(tiny, draft, padded):
    def pad(tensors):  # the padding is often drawn, to show that it does no harm
        return {name: torch.cat([x, 1.5 * x[:30]]) if len(x) == VOCAB else x for name, x in tensors.items()}

    edit_weights(draft, pad)
    edit_json(draft / "config.json", vocab_size=VOCAB + 30)
    target, drafter = (tiny, draft) if padded == "draft" else (draft, tiny)
    with LLM(target) as plain, LLM(target, draft_model=drafter, num_speculative_tokens=3) as llm:
        assert_same_results(llm.generate(*mixed_workload()), plain.generate(*mixed_workload()))
        assert some_right_some_wrong(llm.stats())


def test_unusable_drafts_are_refused(tiny, draft):
    edit_json(draft / "config.json", intermediate_size=2**31)
    with pytest.raises(ValueError, match=r"the draft .* does not fit in memory"):
        LLM(tiny, draft_model=draft)
    write_tokenizer(draft, reverse=True)
    with pytest.raises(ValueError, match="another tokenizer"):
        LLM(tiny, draft_model=draft)


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3], [4, 5, 9]),
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3], []),
        ([256, 512, 0, 9, 1, 2], []),
        ([7], []),
    ],
)
def test_prompt_lookup(tokens, drafts):
    sequence = Sequence(tokens, 99)
    Speculator().join(sequence, most=3)
    assert sequence.tokens == tokens + drafts


@pytest.mark.parametrize("seed", range(20))
def test_prompt_lookup_finds_the_latest_longest_match_as_the_tokens_grow(seed):
    draw = random.Random(seed)
    sequence = Sequence([draw.randrange(5)], 999)
    for _ in range(120):
        tokens = sequence.tokens
        lengths = range(LONGEST_MATCH, 1, -1)
        places = ((length, end) for length in lengths for end in range(len(tokens) - 1, length - 1, -1))
        length, end = next(
            (each for each in places if tokens[each[1] - each[0] : each[1]] == tokens[-each[0] :]), (0, 0)
        )
        assert Speculator().look_up(sequence, 3) == (length, (tokens[end:] * 3)[:3] if length else [])
        sequence.tokens += draw.choices(range(5), k=draw.randint(1, 3))
        sequence.committed = len(sequence.tokens)


def test_prompt_lookup_reads_only_what_is_new():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            Counted.reads += 1
            return super().__getitem__(index)

    sequence = Sequence([1], 10**6)
    sequence.tokens, sequence.committed = Counted(random.Random(0).choices(range(4), k=50_000)), 50_000
    Speculator().look_up(sequence, 1)
    Counted.reads = 0
    sequence.tokens.append(1)
    sequence.committed += 1
    assert Speculator().look_up(sequence, 1)[0] > 0 and Counted.reads < 200


def test_a_penalised_history_is_sent_once(tiny, tiny_draft):
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=3, max_num_batched_tokens=64) as llm:
        executor, runs, draftings = engine_of(llm).executor, [], []
        executor.draft = lambda asked, draft=executor.draft: draftings.append(asked.drafting) or draft(asked)
        executor.submit = lambda run, submit=executor.submit: runs.append(run) or submit(run)
        llm.generate("a" * 300, SamplingParams(seed=0, max_tokens=100, ignore_eos=True, frequency_penalty=1))
    assert sum(len(chunk.history) for run in runs for chunk in run.chunks) == 256
    assert 0 < sum(len(chunk.history) for drafting in draftings for chunk in drafting.chunks) < 400
