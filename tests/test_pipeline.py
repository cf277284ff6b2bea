"""Pipelines of real processes, and the adapters that they draft with."""

import itertools
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from runtime import LLM, SamplingParams
from runtime.api.frontend import Frontend
from runtime.engine.config.options import EngineOptions
from runtime.engine.recorder import Tap
from runtime.model.chunk import Chunk
from runtime.model.drafters.adapter import Adapter
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.fingerprint import fingerprint
from runtime.model.loading.lora import open_weights
from runtime.model.loading.weights import SafetensorsWeights
from runtime.model.sampling.rule import SamplingRule
from runtime.pipeline.adapter import AdapterConfig
from runtime.training import distil, lengths
from runtime.training.data import Answer, Collector, Recorder
from runtime.training.prompts import PromptWriter
from runtime.training.student import Student, initial_weights
from tests.families import FAMILIES
from tests.support import (
    ROOT,
    VOCAB,
    assert_same_results,
    edit_weights,
    engine_of,
    loaded_model,
    mixed_workload,
    wait_until,
    write_checkpoint,
)

TIGHT = {"kv_cache_tokens": 192, "max_num_batched_tokens": 24}


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """A tied, biased model whose later layers change little, so that even an untrained adapter is often right."""
    folder = tmp_path_factory.mktemp("shallow")
    write_checkpoint(folder, tie_word_embeddings=True, attention_bias=True, mlp_bias=True, vocab_size=259)
    later = tuple(
        f"model.layers.{index}.{part}" for index in (1, 2, 3) for part in ("self_attn.o_proj", "mlp.down_proj")
    )
    edit_weights(
        folder, lambda tensors: {name: x * 0.1 if name.startswith(later) else x for name, x in tensors.items()}
    )
    with LLM(folder) as llm:
        return folder, llm.generate(*mixed_workload())


def write_adapter(folder, model, stages, useless=False, layer=None):
    config = load_config(str(model))
    layer = config.attention_layers[-1] if layer is None else layer
    tensors = initial_weights(config, open_weights(config, "safetensors", torch.device("cpu")), layer)
    tensors["norm.weight"] *= -1 if useless else 1
    save_file(tensors, folder / "adapter.safetensors")
    (folder / "adapter.json").write_text(
        AdapterConfig(config.name, fingerprint(config, "safetensors"), stages, 1, like_layer=layer).to_json()
    )
    return folder


@pytest.mark.parametrize(
    ("stages", "shards", "adapter"),
    [(2, 1, None), (3, 1, None), (4, 1, None), (1, 2, None), (2, 2, None), (1, 4, None),
     (2, 1, "good"), (3, 1, "good"), (4, 1, "good"), (2, 2, "good"), (2, 1, "useless"), (4, 1, "useless")],
)  # fmt: skip
def test_the_tokens_of_plain_decoding(shallow, tmp_path, stages, shards, adapter):
    model, expected = shallow
    options = (
        {
            "adapter": write_adapter(tmp_path, model, stages, adapter == "useless"),
            "drop_ratio": "auto" if stages == 3 else 0.2,
        }
        if adapter
        else {}
    )
    with LLM(model, pipeline_parallel_size=stages, tensor_parallel_size=shards, **TIGHT, **options) as llm:
        if adapter == "useless":
            engine_of(llm).speculator.looks_up = False
        assert_same_results(llm.generate(*mixed_workload()), expected)
        stats = llm.stats()
        assert stats["preemptions"] > 0 and stats["cached_prompt_tokens"] > 0
        llm.add_request("aborted", "hello", SamplingParams(max_tokens=8, ignore_eos=True))
        llm.step()
        llm.abort("aborted")
        assert llm.step()[0].finished
        if adapter:
            assert stats["accepted_tokens"] < stats["verified_drafts"]
            assert (stats["accepted_tokens"] > 0.3 * stats["verified_drafts"]) == (adapter == "good")
        else:
            llm.generate("x", SamplingParams(max_tokens=11, ignore_eos=True))
            assert llm.stats()["ticks"] - stats["ticks"] == 10 * stages


def test_an_adapter_for_another_model_or_split_is_refused(tiny, tiny_draft, tmp_path):
    write_adapter(tmp_path, tiny, 2)
    for model, stages, cause in ((tiny_draft, 2, "other weights"), (tiny, 3, "2 pipeline stages, not 3")):
        with pytest.raises(ValueError, match=cause):
            LLM(model, pipeline_parallel_size=stages, adapter=tmp_path)


def test_training_resumes_after_a_kill_and_its_adapter_drafts_well(shallow, tmp_path):
    model, expected = shallow
    command = [
        sys.executable,
        "-m",
        "runtime.train",
        "--model",
        model,
        "--stages=2",
        "-o",
        tmp_path,
        "--minutes=0.4",
        "--max-model-len=96",
        "--max-num-seqs=32",
        "--max-tokens=80",
        '--chat-template-kwargs={"mood": "!"}',
    ]
    with subprocess.Popen(command, cwd=ROOT) as first:
        wait_until(lambda: (tmp_path / "in-progress/state.json").exists() or first.poll() is not None, 120)
        first.send_signal(signal.SIGKILL)
    changed = subprocess.run([*command, "--max-tokens=70"], cwd=ROOT, capture_output=True, text=True)
    assert changed.returncode == 2 and "an unfinished run with --max-tokens 80" in changed.stderr
    second = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert second.returncode == 0 and "resuming after" in second.stderr and "draft accuracy" in second.stdout, (
        second.stderr
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter.json", "adapter.safetensors"]
    assert load_file(tmp_path / "adapter.safetensors")["input.weight"].any()
    assert "--overwrite" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr

    with LLM(model, pipeline_parallel_size=2, adapter=tmp_path, drop_ratio=0, **TIGHT) as llm:
        assert engine_of(llm).scheduler.lookahead
        assert_same_results(llm.generate(*mixed_workload()), expected)
        (result,) = llm.generate("x", SamplingParams(temperature=0.4, seed=0, max_tokens=90, ignore_eos=True))
    assert result.metrics.accepted_tokens > 0.5 * result.metrics.verified_drafts


@pytest.mark.parametrize(("stages", "shards"), [(1, 2), (3, 1), (2, 2)])
def test_any_layout_collects_the_same_answers(tiny, stages, shards):
    def collect(**layout):
        options, draw = (
            EngineOptions(str(tiny), enable_prefix_caching=False, max_num_batched_tokens=8, **layout),
            Random(0),
        )
        recorder, prompts = Recorder(load_config(str(tiny))), iter([{"prompt": "one"}, {"prompt": "another"}])
        with closing(Frontend(options, tap=Tap(2, recorder.receive))) as frontend:
            collector = Collector(frontend, recorder, PromptWriter(None, None, 258, prompts, draw), 5, draw)
            collector.submit_next(), collector.submit_next()
            answers = []
            while frontend.busy:
                answers += collector.step()
        return sorted(answers, key=lambda answer: len(answer.hidden))

    expected = collect()
    assert [(len(answer.hidden), len(answer.top_tokens)) for answer in expected] == [(4 + 4, 5), (8 + 4, 5)]
    answers = collect(pipeline_parallel_size=stages, tensor_parallel_size=shards)
    torch.testing.assert_close(answers, expected, atol=1e-2, rtol=1e-3)


def first_stage(llm, like_layer=0):
    stage = loaded_model(llm).runner.stage
    layout = CacheLayout(replace(stage.config, keeps_all_kv=True), 16, adapter_like=like_layer)
    return stage, KVCache.allocate(layout, 32, stage.device)


@pytest.mark.parametrize("family", ["qwen3", "gemma 3", "olmo 3", "phi-4", "granite moe", "mixtral", "qwen3.5 moe"])
def test_the_trained_form_and_the_served_form_agree(tmp_path, family):
    write_checkpoint(tmp_path, **FAMILIES[family])
    config, cpu = load_config(str(tmp_path)), torch.device("cpu")
    student = Student(config, "safetensors", cpu)
    student.like_layer = layer = 3 if config.kinds[2].recurrent else 2
    student.weights = initial_weights(config, open_weights(config, "safetensors", cpu), layer) | {
        "input.weight": torch.randn(64, 64) / 8
    }
    save_file(student.weights, tmp_path / "adapter.safetensors")
    with LLM(tmp_path, device="cpu") as llm, torch.inference_mode():
        adapter = Adapter(
            *first_stage(llm, layer),
            SafetensorsWeights(config, cpu, tmp_path / "adapter.safetensors"),
            layer,
            False,
            VOCAB,
        )
        hidden = torch.randn(20, 64)
        served = adapter.runner.stage.logits(adapter.forward(adapter.runner.scratch_chunks(1, 20), hidden))
        trained = student.logits(student.hidden([Answer(hidden, torch.zeros(7), None, None)]))
    torch.testing.assert_close(served[-7:], trained, atol=1e-4, rtol=1e-4)
    student = Student(config, "safetensors", cpu)
    student.like_layer = layer
    student.weights = load_file(tmp_path / "adapter.safetensors")
    for tensor in student.weights.values():
        tensor.requires_grad_()
    student.loss([Answer(torch.randn(40, 64), torch.randint(200, (30, 4)), torch.randn(30, 4), None)]).backward()
    assert all(tensor.grad.isfinite().all() and tensor.grad.any() for name, tensor in student.weights.items())


def test_the_predictor_learns_endings_and_is_served_as_trained(tiny):
    torch.manual_seed(0)

    def answer(prompt):  # as long as its prompt, and nothing in the hidden states says so
        return Answer(torch.randn(2 * prompt - 1, 64), torch.zeros(prompt), None, torch.tensor(True))

    answers = (answer(int(torch.randint(8, 100, ()))) for _ in itertools.count())
    layers = lengths.train_predictor(answers, 10000, 256, torch.device("cpu"), time.monotonic() + 1e6)
    scores, truth = lengths.scores_and_labels(layers, list(itertools.islice(answers, 50)), 256)[2]
    assert min(lengths.precision_and_recall(scores, truth, 0.5)) > 0.8

    config, cpu, one = load_config(str(tiny)), torch.device("cpu"), answer(10)
    tensors = initial_weights(config, open_weights(config, "safetensors", cpu), 2)
    for index, (weight, bias) in enumerate(layers):
        tensors |= {f"length.{index}.weight": weight, f"length.{index}.bias": bias}
    with LLM(tiny, device="cpu") as llm, torch.inference_mode():
        stored = SimpleNamespace(read=lambda name, *_: tensors[name], read_matrix=lambda name, *_: tensors[name])
        stored.layer = lambda prefix, kind, load: load(kind)
        adapter = Adapter(*first_stage(llm), stored, 2, True, VOCAB)
        drafts = adapter.draft([Chunk([0] * 14, 0, [0], 1, SamplingRule(prompt_len=10))], one.hidden[:14])
        (served,) = drafts().length_scores
    assert served == pytest.approx(
        [score[4].item() for score, _ in lengths.scores_and_labels(layers, [one], 256)], abs=1e-5
    )


def test_a_cut_off_answer_is_not_an_ending():
    truth, known = lengths.labels(
        [Answer(None, torch.zeros(6), None, torch.tensor(ended)) for ended in (True, False)], 256
    )
    assert truth[:, 0].tolist() == [0, 0, 1, 1, 1, 1] + [0] * 6
    assert known[:, 0].tolist() == [1] * 6 + [1, 1, 0, 0, 0, 0]
    _, known = lengths.labels([Answer(None, torch.zeros(250), None, torch.tensor(True))], 256)
    assert known.sum(0).tolist() == [250, 248, 240, 224, 192]
    assert lengths.labels([Answer(None, torch.zeros(600), None, torch.tensor(True))], 1000)[1].all()
    scores, truth = torch.linspace(1, 0, 100), torch.arange(100) < 40
    assert lengths.precision_and_recall(scores, truth, lengths.calibrate(scores, truth)) == (40 / 48, 1)
    assert lengths.calibrate(scores, ~truth) == lengths.NEVER


def test_a_long_answer_trains_in_pieces_that_see_all_before_them(tiny, monkeypatch):
    config, cpu = load_config(str(tiny)), torch.device("cpu")
    student = Student(config, "safetensors", cpu)
    student.weights = initial_weights(config, open_weights(config, "safetensors", cpu), 2)
    answers = [Answer(torch.randn(prompt + 20, 64), torch.zeros(20), torch.zeros(20), None) for prompt in (0, 3, 17)]
    whole = student.hidden(answers)
    for module in ("student", "distil"):
        monkeypatch.setattr(f"runtime.training.{module}.PIECE_ROWS", 8)
    pieces = list(distil.in_pieces(answers))
    assert [len(piece.top_tokens) for piece in pieces] == [8, 8, 4] * 3
    torch.testing.assert_close(student.hidden(pieces), whole, atol=1e-4, rtol=1e-4)
