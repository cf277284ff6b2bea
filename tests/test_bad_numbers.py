"""A request whose numbers go bad fails with the cause, and its neighbours finish."""

import json
import shutil

import pytest
import torch

from runtime import LLM, SamplingParams
from tests.support import assert_same_results, edit_weights, engine_of, loaded_model, mixed_workload, run_python
from tests.test_embed import OK, Host
from tests.test_http import serving
from tests.test_pipeline import write_adapter

CURSED = 200
GOOD, BAD = {"prompt_token_ids": [1, 2, 3]}, {"prompt_token_ids": [*range(20), CURSED, 4]}


def with_a_bad_row(model, folder, row=CURSED, value=torch.nan):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][row, 3] = value
        return tensors

    edit_weights(shutil.copytree(model, folder), spoil)
    return folder


@pytest.fixture(scope="module")
def damaged(tiny, tmp_path_factory):
    return with_a_bad_row(tiny, tmp_path_factory.mktemp("damaged") / "model")


@pytest.mark.parametrize("mode", ["plain", "overlapped", "draft", "pool", "pipeline", "adapter", "shards"])
def test_a_nan_weight(damaged, tiny_draft, llm, tmp_path, mode):
    drafting = {"draft_model": tiny_draft, "num_speculative_tokens": 3}
    options = {
        "draft": drafting,
        "pool": drafting | {"draft_workers": 1, "target_workers": 1},
        "pipeline": {"pipeline_parallel_size": 2},
        "adapter": {"pipeline_parallel_size": 2, "adapter": write_adapter(tmp_path, damaged, 2), "drop_ratio": 0},
        "shards": {"tensor_parallel_size": 2},
    }.get(mode, {})
    greedy = SamplingParams(temperature=0, max_tokens=8, logprobs=1)
    healthy = llm.generate([GOOD, {"prompt_token_ids": list(range(20))}], greedy)
    forced = SamplingParams(n=3, min_tokens=5, top_k=1, stop_token_ids=[t for t in range(257) if t != CURSED][:256])
    prompts = [BAD, GOOD, BAD, GOOD, {"prompt_token_ids": list(range(20))}]
    with LLM(damaged, max_num_batched_tokens=22, **options) as engine:
        if mode == "overlapped":
            engine_of(engine).overlap = True
        results = engine.generate(prompts, [greedy, greedy, SamplingParams(prompt_logprobs=1), forced, greedy])
    assert_same_results([results[1], results[4]], healthy)
    for result, tokens, position in ((results[0], [], 22), (results[2], [], 21), (results[3], [CURSED], 4)):
        assert result.finished and result.outputs[0].token_ids == tokens
        assert all(each.finish_reason == "error" for each in result.outputs)
        assert f"position {position} are NaN" in result.outputs[0].stop_reason


def test_an_overflow_in_float16(tiny, tmp_path):
    with LLM(with_a_bad_row(tiny, tmp_path / "model", value=1e6), dtype="float16") as llm:
        bad, good = llm.generate([BAD, GOOD], SamplingParams(temperature=0, max_tokens=3))
    assert "float16" in bad.outputs[0].stop_reason and good.outputs[0].finish_reason == "length"


@pytest.mark.parametrize("options", [{}, {"draft_workers": 1, "target_workers": 1}], ids=str)
def test_a_damaged_draft_changes_nothing(tiny, tiny_draft, plain_results, tmp_path, options):
    draft = with_a_bad_row(tiny_draft, tmp_path / "draft", row=5)
    with LLM(tiny, draft_model=draft, num_speculative_tokens=3, **options) as llm:
        assert_same_results(llm.generate(*mixed_workload()), plain_results)


def test_a_job_writes_an_error_row(damaged):
    rows = [BAD | {"n": 2, "page": 1}, GOOD]
    flags = "--model", damaged, "--temperature=0", "--max-tokens=3", "--logprobs=1"
    done = run_python("-m", "runtime.generate", *flags, "-i", "-", input="\n".join(map(json.dumps, rows)))
    failed, finished = (json.loads(line, parse_constant=pytest.fail) for line in done.stdout.splitlines())
    assert "NaN" in failed["error"] and failed["metadata"] == {"page": 1} and len(finished["token_ids"]) == 3
    assert done.returncode == 3 and "1 rows done, 1 failed" in done.stderr


def test_the_server_answers_with_the_cause(damaged):
    with serving(damaged) as server:
        for stream in (False, True):
            status, text = server.fetch("/v1/completions", {"prompt": BAD["prompt_token_ids"], "stream": stream})
            assert status == 500 and "NaN" in json.loads(text)["error"]["message"]
        late = {"prompt": [1], "min_tokens": 5, "top_k": 1, "stop_token_ids": [t for t in range(257) if t != CURSED]}
        status, text = server.fetch("/v1/completions", late | {"stream": True})
        assert status == 200 and "generation_failed" in text.split("\n\n")[-3]
        assert server.fetch("/health")[0] == 200


def test_a_c_host_gets_a_last_event_with_the_cause(damaged):
    host = Host()
    assert host.create({"model": str(damaged)}) == host.submit(1, BAD | {"n": 2}) == OK
    (event,) = host.events_of(1)
    assert event.status != OK and event.finish_reason == b"error" and b"NaN" in event.error
    assert host.submit(2, GOOD | {"max_tokens": 1}) == host.events_of(2)[-1].status == OK
    host.library.outrider_destroy(host.engine)


def test_a_logprob_of_minus_infinity_is_a_number(llm, monkeypatch):
    stage = loaded_model(llm).runner.stage
    impossible = torch.tensor([2], device=stage.device)
    monkeypatch.setattr(stage, "logits", lambda x, head=stage.logits: head(x).index_fill_(1, impossible, -torch.inf))
    (result,) = llm.generate(GOOD, SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert result.prompt_logprobs[1][2].logprob == -9999
