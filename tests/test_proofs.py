"""The proofs' judgements and their cache. `test_cuda_double.py` has whole engines with planted faults."""

import dataclasses
import itertools
import json
import re
import shutil
import threading
import time
from dataclasses import replace

import pytest
import torch

from runtime import LLM
from runtime.engine.config.limits import limits_of
from runtime.engine.config.options import EngineOptions
from runtime.executor.devices import ReplicaPlacement
from runtime.executor.devices.real import CpuDevice
from runtime.executor.proofs import prover
from runtime.executor.proofs.attempts import Outcome
from runtime.executor.proofs.cache import CachedFindings
from runtime.executor.proofs.features import ModelProofs, SwitchedRecorder
from runtime.executor.proofs.findings import Finding, agreed, choices_of, fallbacks, without_a_path
from runtime.executor.proofs.kernels import CaseProof
from runtime.executor.proofs.measuring import compared, repeated
from runtime.executor.proofs.rehearsal import run_once
from runtime.executor.proofs.site import Site
from runtime.executor.proofs.stand_in import CaseCollector, load_stand_in
from runtime.executor.proofs.trials import REFERENCE, TRIALS
from runtime.executor.spec import ExecutorSpec, RankPlacement
from runtime.kernels import cases, kernels_for
from runtime.kernels.interface import Activation, AttentionRule, DeltaShape, Gate, Numerics, Routing
from runtime.kernels.native import NativeKernels
from runtime.kernels.quantised import NVFP4, WeightFormat
from runtime.model.loading.describe import load_config
from runtime.model.runner import computing_on
from tests.families import FAMILIES
from tests.schemes import gptq, quantise_checkpoint
from tests.support import (
    GPU,
    mixed_workload,
    run_python,
    with_whole_rounds,
    write_checkpoint,
    write_dflash_head,
    write_eagle_head,
)
from tests.test_hybrid import add_mtp_head
from tests.test_lora import write_lora
from tests.test_quantised import SHAPE

CPU = torch.device("cpu")
BLANK = Finding("matmul a", "ours")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_result_fails_by_its_norm_by_one_element_or_by_nan():
    expected = torch.randn(40, 5000, generator=torch.Generator().manual_seed(0))
    assert not compared(BLANK, [expected.bfloat16()], [expected], 0.03).failure
    assert "its error is 0.1" in compared(BLANK, [1.1 * expected], [expected], 0.03).failure
    for wrong, cause in ((9.0, "some of its results"), (torch.nan, "its error is inf"), (-torch.inf, "is inf")):
        result = expected.clone()
        result[3, 77] = wrong
        assert cause in compared(BLANK, [expected, result], [expected, expected], 0.03).failure
    tokens = torch.arange(100_000, 100_500)
    assert compared(BLANK, [tokens + (tokens == 100_007)], [tokens], 0.03).failure


def test_a_kernel_that_sometimes_writes_nothing_is_caught():
    """An allocator hands out the memory of the last result, which holds the right values."""
    first, reused, calls = torch.empty(4), torch.empty(4), itertools.count()

    def run():
        call = next(calls)
        out = reused if call else first
        return [out if call == 7 else out.fill_(1)]

    assert repeated(BLANK, run, 10).is_general
    assert not repeated(BLANK, run, 10).failure


def test_the_fastest_right_variant_is_chosen_unless_it_raced_elsewhere():
    findings = [
        Finding("matmul a", "tile: 1", seconds=10),
        Finding("matmul a", "tile: 2", seconds=9.9),
        Finding("matmul a", "row", "its error is 1", seconds=5),
        Finding("matmul a", "cuBLAS", seconds=12),
        Finding("norm a", "tile: 1", seconds=1),
    ]
    assert choices_of(findings) == {"matmul a": "tile: 1", "norm a": "tile: 1"}
    assert list(fallbacks(findings)) == [
        "row (matmul a) failed its proof: its error is 1; tile: 1 runs instead, in 2 times the time"
    ]
    findings.append(race := Finding("matmul b", "tile: 3", "it raced", is_general=True))
    assert choices_of(findings) == {"matmul a": "cuBLAS", "norm a": "tile: 1"} and without_a_path(findings) == [race]


def test_graphs_that_pass_only_without_early_launch_turn_it_off():
    findings = [
        Finding("early launch", "on"),
        Finding("graphs", "on", "stale"),
        Finding("graphs", "without early launch"),
    ]
    assert "early launch" in choices_of(findings[:2]) and "early launch" not in choices_of(findings)
    assert not without_a_path(findings[:2])


def test_shards_take_the_first_ones_times_and_anyones_failures():
    first = [Finding("matmul a", name, seconds=seconds) for name, seconds in (("x", 1), ("y", 2), ("z", 3))]
    second = [Finding("matmul a", "x", "wrong"), first[1]._replace(seconds=9), first[2]._replace(seconds=1)]
    assert choices_of(agreed([first, second])) == {"matmul a": "y"}


def test_any_damage_to_the_cache_reads_as_no_cache(caplog):
    cached, findings = CachedFindings("key"), [BLANK._replace(error=0.5), Finding("norm ×", "Triton", "it hung", True)]
    assert cached.read() is None
    cached.write(findings)
    assert cached.read() == findings and CachedFindings("another").read() is None
    text = cached.path.read_text()
    later = json.dumps(json.loads(text) | {"version": 99})
    for damaged in (text[:-9], text.replace("it hung", ""), text.replace("findings", "x"), later, "[]", "", "\0\udcff"):
        cached.path.write_bytes(damaged.encode(errors="surrogateescape"))
        assert cached.read() is None
    cached.path.unlink()
    cached.path.mkdir()
    with cached.locked():
        cached.write(findings)
    assert cached.read() is None and "each start will prove again" in caplog.text


def spec_of(folder, dtype="auto", options={}, **fields):  # noqa: B006
    config = load_config(str(folder), dtype, **options)
    limits = limits_of(EngineOptions("m", max_num_batched_tokens=80), config, None, ReplicaPlacement(["cpu"], 0))
    return ExecutorSpec(config, limits, [config.layers], **fields)


def prover_of(spec, identity="gpu 0"):
    return prover.Prover(spec, RankPlacement("cpu"), CPU, identity, None)


@pytest.fixture
def children(monkeypatch):
    """Stands in for the child, which finds another time on each run."""
    runs = []

    def run_child(*_):
        runs.append(time.sleep(0.05))
        return Outcome([BLANK._replace(seconds=len(runs))], True)

    monkeypatch.setattr(prover, "run_child", run_child)
    return runs


def test_ranks_that_start_together_share_one_proof(tiny, children):
    found = []
    provers = [prover_of(spec_of(tiny), f"gpu {rank}") for rank in range(4)]
    threads = [threading.Thread(target=lambda each=each: found.append(each.findings())) for each in provers]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(children) == 1 and found == [[BLANK._replace(seconds=1)]] * 4


def test_a_proof_is_made_again_only_for_other_shapes_or_software(tiny, tiny_draft, children, monkeypatch):
    spec = spec_of(tiny)
    for same in (spec, spec_of(tiny_draft), replace(spec, kv_tokens=64, load_format="dummy")):
        prover_of(same).findings()
    assert len(children) == 1
    others = spec_of(tiny, "float16"), replace(spec, batch_invariant=True), replace(spec, host_tokens=64)
    for other in others:
        prover_of(other).findings()
    monkeypatch.setattr(torch, "__version__", "9.0")
    prover_of(spec).findings()
    assert len(children) == 5


def test_what_says_nothing_of_the_card_is_not_kept(tiny, monkeypatch, caplog):
    with monkeypatch.context() as broken:
        broken.setattr("runtime.executor.processes.child.python_executable", lambda: "false")
        assert prover_of(spec_of(tiny)).choices() == {} and "exited with status 1; what is not yet" in caplog.text
        with pytest.raises(ValueError, match="loading failed its proof"):
            prover_of(spec_of(tiny, batch_invariant=True)).choices()
    no_compiler = [Finding("norm a", "Triton", "no C compiler"), Finding("norm a", "PyTorch")]
    monkeypatch.setattr(prover, "run_child", lambda *_: Outcome(no_compiler, True))
    assert prover_of(spec_of(tiny)).choices() == {"norm a": "PyTorch"}
    short_of_memory = [BLANK._replace(failure="CUDA out of memory"), Finding(BLANK.case, "PyTorch")]
    monkeypatch.setattr(prover, "run_child", lambda *_: Outcome(short_of_memory, True))
    assert prover_of(spec_of(tiny)).choices() == {BLANK.case: "PyTorch"}
    monkeypatch.setattr(prover, "run_child", lambda *_: Outcome([BLANK], True))
    assert prover_of(spec_of(tiny)).choices() == {BLANK.case: "ours"}


def test_triton_runs_an_unproven_case_on_pytorch_and_says_so(caplog):
    x = torch.randn(2, 8, device=GPU)
    kernels = kernels_for(GPU, "triton", choices={"sample 3": "Triton"})
    assert (
        torch.equal(kernels.gated(x, x, Gate.SIGMOID), x * x.sigmoid())
        and "no kernel is proven for sigmoid" in caplog.text
    )
    with pytest.raises(ValueError, match="batch_invariant needs a proven kernel"):
        kernels_for(GPU, "triton", Numerics(batch_invariant=True), {}).gated(x, x, Gate.SIGMOID)


HEADS, MATRIX = cases.Heads(torch.float16, 4, 2, 16), cases.MatrixShape(32, 64)
CODES = cases.MatrixShape(64, 96, WeightFormat(4, 32), is_reordered=True)
DOWN = cases.MatrixShape(64, 32)
BIASED = MATRIX._replace(is_biased=True), DOWN._replace(inputs=16, is_biased=True)
EXAMPLES = [
    cases.NormCase(torch.float16, 24, adds=True),
    cases.LinearCase(1, torch.float16, CODES._replace(is_biased=True, scale=0.2), has_norm=True, adds=True),
    cases.LinearCase(16, torch.float16, cases.MatrixShape(32, 96, NVFP4)),
    cases.NormCase(torch.float16, 24, groups=2),
    cases.ExpertsCase(16, torch.float16, 3, Routing(2), CODES, CODES._replace(outputs=96, inputs=32), adds=True),
    cases.ExpertsCase(16, torch.float16, 6, Routing(2, True, True, 3, 2), MATRIX, DOWN, Activation(Gate.RELU, False)),
    cases.ExpertsCase(16, torch.float16, 3, Routing(2), *BIASED, Activation(Gate.SILU, True, 1.0, 1.7), False, True),
    cases.AttentionCase(128, HEADS._replace(has_int8_kv=True), AttentionRule(0.25, window=20)),
    cases.AttentionCase(64, HEADS, AttentionRule(0.25, causal=False, has_sinks=True, shares_kv=True)),
    cases.DeltaCase(256, torch.float16, DeltaShape(1, 1, 16, 16), 1024, 2, 2),
    cases.DeltaCase(64, torch.float16, DeltaShape(1, 1, 16, 16, is_mamba=True), 1024, 2, 2),
    cases.RopeCase(HEADS._replace(has_int8_kv=True), 8, norms=3, scales_queries=True),
    cases.RopeCase(HEADS, 8, norms=1, shares_kv=True),
    cases.ColumnsNormCase(torch.float16, 64, 16, 32),
    cases.GatingCase(torch.float16, 32, 1, Gate.SIGMOID),
    cases.GatingCase(torch.float16, 32, 0, Gate.IDENTITY),
    cases.PenaltiesCase(50, 4),
    cases.MaskCase(50),
    cases.SampleCase(50),
    cases.ScaleSearchCase(torch.float16, WeightFormat(4, 32)),
]


def changed(value):
    """Values that differ from this one in one field."""
    if dataclasses.is_dataclass(value):
        return [replace(value, **{name: each}) for name, own in vars(value).items() for each in changed(own)]
    if isinstance(value, tuple):
        return [value._replace(**{name: each}) for name, own in value._asdict().items() for each in changed(own)]
    if isinstance(value, Gate):
        return [Gate.GELU]
    if isinstance(value, bool | torch.dtype) or value is None:
        return [{True: False, False: True, None: Gate.SILU}.get(value, torch.bfloat16)]
    return [32 if value == 1 else value // 2 or value + 3]


@pytest.mark.parametrize("case", EXAMPLES, ids=lambda case: case.operation)
def test_a_cases_text_names_every_field(case):
    assert set(map(type, EXAMPLES)) == set(TRIALS)
    assert all(str(other) != str(case) for other in changed(case))


@pytest.mark.parametrize("case", EXAMPLES, ids=lambda case: case.operation)
def test_triton_passes_each_kind_of_trial_and_fails_with_one_wrong_row(case, monkeypatch):
    monkeypatch.setattr("runtime.executor.proofs.kernels.repeated", lambda finding, *_: finding)
    monkeypatch.setattr("runtime.executor.proofs.kernels.timed", lambda finding, *_: finding)
    with computing_on(GPU):
        kernels = kernels_for(GPU, "triton")
        proof = CaseProof(case, kernels, Site(GPU, context=40, requests=2, tokens=8), torch.float16)
        variant = kernels.variants(case)[0]
        assert not proof.prove(variant, None, BLANK).failure

        def spoilt(*arguments):
            result = variant.run(*arguments)
            if callable(result):
                return lambda *inputs: result(*inputs).index_fill_(0, torch.tensor([0], device=GPU), 0)
            (arguments[0] if result is None else result)[0] = 77
            return result

        assert proof.prove(variant._replace(run=spoilt), None, BLANK).failure


@pytest.mark.parametrize("scale", [1 / 128, 128**-0.5])
def test_attention_fails_if_only_its_longest_context_is_wrong(scale, monkeypatch):
    monkeypatch.setattr("runtime.executor.proofs.kernels.repeated", lambda finding, *_: finding)
    monkeypatch.setattr("runtime.executor.proofs.kernels.timed", lambda finding, *_: finding)
    case, kernels = (
        cases.AttentionCase(16, cases.Heads(torch.bfloat16, 4, 1, 128), AttentionRule(scale)),
        kernels_for(CPU),
    )
    proof, (variant,) = CaseProof(case, kernels, Site(CPU, 9000, 32, 8), torch.bfloat16), kernels.variants(case)

    def missing_a_hundredth(batch, *others):
        kv_lens = torch.cat([batch.kv_lens[:1] - 90, batch.kv_lens[1:]])
        return variant.run(replace(batch, kv_lens=kv_lens), *others)

    assert not proof.prove(variant, None, BLANK).failure
    assert proof.prove(variant._replace(run=missing_a_hundredth), None, BLANK).failure


class NotingKernels(CaseCollector):
    """The reference kernels, which note the cases that they meet."""

    def operation_for(self, case):
        self.cases[case] = None
        return getattr(REFERENCE, case.operation)


def engine_options(form, folder):
    if form == "gptq under a LoRA":
        write_lora(folder, SHAPE, {"target_modules": ["q_proj"], "layers_to_transform": [1]})
        quantise_checkpoint(shutil.copytree(folder / "base", folder / "codes"), folder / "base", gptq(ordered=True))
        return {"model": folder / "codes", "lora": folder / "lora"}
    write_checkpoint(folder, **{"max_position_embeddings": 1200} | FAMILIES.get(form, {}))
    if write_head := {"eagle": write_eagle_head, "dflash": write_dflash_head}.get(form):
        return {"model": folder, "draft_model": write_head(folder / "head")}
    if form == "qwen3.5 moe":
        add_mtp_head(folder)
        return {"model": folder, "draft_model": "mtp"}
    return {"model": folder, "draft_model": folder, "quantization": "int4", "kv_cache_dtype": "int8"}


@pytest.mark.parametrize("form", ["gemma 3", "olmo 3", "qwen3.5 moe", "eagle", "dflash", "gptq under a LoRA"])
def test_a_rehearsal_meets_every_case_that_requests_do_and_passes_a_sound_model(tmp_path, monkeypatch, form):
    options = engine_options(form, tmp_path) | {"device": "cpu", "max_num_batched_tokens": 80, "max_num_seqs": 4}
    options |= {"num_speculative_tokens": 2} if "draft_model" in options else {}
    native, specs = kernels_for(CPU), []
    met, rehearsed = NotingKernels(native), CaseCollector(native)
    with_whole_rounds(monkeypatch)
    monkeypatch.setattr(CpuDevice, "kernels", met)
    monkeypatch.setattr(CpuDevice, "prove", lambda device, *_: specs.append(device.spec))
    with LLM(**options) as llm, computing_on(CPU):
        llm.generate(*mixed_workload(count=5, new_tokens=12))
        (spec,) = specs
        layers = load_stand_in(spec, RankPlacement("cpu"), rehearsed, run_once).runner.stage.layers
        assert len(met.cases) > 15 and met.cases.keys() <= rehearsed.cases.keys()
        assert "LoRA" in form or len(set(map(id, layers))) == len(set(map(repr, spec.model.kinds)))

        recorder = SwitchedRecorder(run_once)
        proofs = ModelProofs(load_stand_in(spec, RankPlacement("cpu"), native, recorder), recorder, spec)
        for prove in (proofs.graphs, *[proofs.whole_rounds] * bool(spec.round_depths), proofs.batch_invariance):
            assert prove(BLANK) == BLANK._replace(error=0)


@pytest.mark.parametrize("context", [1, 2])
def test_the_shortest_contexts_are_rehearsed(tiny, context):
    collector = CaseCollector(kernels_for(CPU))
    with computing_on(CPU):
        load_stand_in(spec_of(tiny, options={"max_model_len": context}), RankPlacement("cpu"), collector, None)
    assert cases.SampleCase(258) in collector.cases


def test_kernels_that_depend_on_the_batch_fail_the_proof_of_invariance(tiny):
    class ByBatch(NativeKernels):
        def replayed(self, forward, *_):
            return forward

        def rms_norm(self, x, *others):
            return super().rms_norm(x, *others).mul_(1 + 2**-22 * (len(x) == 1))

    with computing_on(CPU):
        model = load_stand_in(spec_of(tiny), RankPlacement("cpu"), ByBatch("portable"), None)
        assert "depend on how it is batched" in ModelProofs(model, None, spec_of(tiny)).batch_invariance(BLANK).failure


def test_check_on_a_cpu_prints_each_kernels_error_time_and_share(tmp_path):
    write_checkpoint(tmp_path, **FAMILIES["qwen3.5 moe"])
    done = run_python("-m", "runtime", "check", tmp_path, "--dtype", "bfloat16", "--quantization", "int8")
    assert done.returncode == 0 and done.stdout.endswith("0 failed: every case has a right path\n"), done.stderr
    name = kernels_for(CPU).name
    for case in ("matmul", "experts", "attention", "delta rule", "sample", "quantise"):
        assert re.search(rf"\n{case} .*\n  {name} +\d\.\de.\d\d +[\d,.]+ +\d+%  used\n", done.stdout), case


@pytest.mark.parametrize(
    ("words", "cause"), [(["--device", "emulated:h100"], "emulated card"), (["/no/such/folder"], "/no/such/folder")]
)
def test_check_refuses_bad_input(words, cause):
    done = run_python("-m", "runtime", "check", *words)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr
