"""Runs the lines of `runtime` that only a GPU reaches, against the double in `tests/cuda_double`."""

import ast
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from runtime import LLM, SamplingParams
from tests.families import FAMILIES
from tests.support import ROOT, run_python, write_checkpoint, write_dflash_head
from tests.test_hybrid import add_mtp_head
from tests.test_pipeline import write_adapter

pytestmark = pytest.mark.xdist_group("cuda-double")

PROMPTS = [{"prompt_token_ids": [1, 2, 3]}, {"prompt_token_ids": [7, 8, 7, 8]}]
SAMPLING = {"seed": 1, "max_tokens": 4, "top_k": 3, "logprobs": 1, "repetition_penalty": 1.2}
MASKED = {"allowed_token_ids": list(range(0, 256, 3)), "logit_bias": {6: 2}}
ENGINE = f"""
import json, logging, sys
logging.basicConfig()
logging.getLogger("runtime").setLevel(logging.INFO)
from runtime import LLM, SamplingParams
from runtime.costs import CostCurve, CostModel
from tests.support import engine_of
with LLM(**json.loads(sys.argv[1])) as llm:
    if hasattr(scheduler := getattr(engine_of(llm), "scheduler", None), "host"):
        scheduler.cache.costs = CostModel(CostCurve([(0, 1.0), (1, 2.0)]))  # Copies are free, so it always swaps.
    results = llm.generate({PROMPTS}, SamplingParams(**json.loads(sys.argv[2])))
    print(json.dumps([[each.outputs[0].token_ids for each in results], llm.stats(), engine_of(llm).description]))
"""
# What the double cannot reach. docs/gpu.md names each.
NOT_RUN = {"kernels/triton/matmul.py": "tl.extra.cuda.num_warps"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_checkpoint(folder, num_hidden_layers=2, max_position_embeddings=9, initializer_range=0.4, **shape)
    return folder


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("lines") / "log"


def on_the_double(log, *arguments, **env):
    paths = os.pathsep.join([str(ROOT / "tests/cuda_double"), str(ROOT)])
    return run_python(*arguments, env=os.environ | {"PYTHONPATH": paths, "LINES_RUN": str(log)} | env)


def start_engine(model, log, sampling, env, **options):
    options |= {"model": str(model), "max_num_seqs": 2, "max_num_batched_tokens": 4, "block_size": 4}
    return on_the_double(log, "-c", ENGINE, json.dumps(options, default=str), json.dumps(sampling), **env)


def plain_tokens(model, sampling, plain=None):
    with LLM(model, **plain or {"device": "cpu"}) as llm:
        return [each.outputs[0].token_ids for each in llm.generate(PROMPTS, SamplingParams(**sampling))]


def run_engine(model, log, plain=None, **options):
    sampling = SAMPLING if plain else SAMPLING | MASKED  # an emulated card takes no constraint
    done = start_engine(model, log, sampling, {}, **options)
    assert done.returncode == 0, done.stderr
    tokens, stats, description = json.loads(done.stdout)
    assert tokens == plain_tokens(model, sampling, plain)
    return stats, description


def with_faults(cache, *faults):
    env = {"OUTRIDER_PROOFS": "on", "XDG_CACHE_HOME": str(cache), "OUTRIDER_WORKER_TIMEOUT_S": "8"}
    return env | {"PLANTED_FAULTS": " ".join(faults)}


def run_proven(model, log, env, sampling=SAMPLING, **options):
    """The engine must give the CPU's tokens. Returns what it logged, and its description."""
    done = start_engine(model, log, sampling, env, **options)
    assert done.returncode == 0, done.stderr
    tokens, _, description = json.loads(done.stdout)
    assert tokens == plain_tokens(model, sampling)
    return done.stderr, description


@pytest.mark.parametrize(
    ("mistake", "objection"),
    [
        ("torch.empty(2, pin_memory=True).copy_(x, non_blocking=True).tolist()", "before its event"),
        ("Download(x).wait().tolist(); x + torch.ones(2)", "was given tensors on"),
        ("cuda_recorder(x.device)(x.tolist)", "a wait during a capture"),
    ],
)
def test_the_double_objects(tmp_path, mistake, objection):
    imports = "import torch; from runtime.model.graphs import *; from runtime.model.staging import *"
    done = on_the_double(tmp_path / "log", "-c", f"{imports}; x = torch.ones(2, device='cuda'); {mistake}")
    assert re.search(f"Objection: .*{objection}", done.stderr), done.stderr


def test_one_device_with_graphs_overlap_and_swapping(model, log):
    stats, description = run_engine(model, log, kv_cache_tokens=12, host_kv_gb=1e-4, dtype="float16")
    assert stats["d2h_bytes"] and "cuda:0 with triton kernels" in description and "by a process" in description


@pytest.mark.parametrize(
    "layout",
    [{}, {"pipeline_parallel_size": 2}, {"draft_workers": 1, "target_workers": 1}],
    ids=["whole rounds", "stages", "pool"],
)
def test_a_dflash_head(log, tmp_path, layout):
    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1}
    write_checkpoint(tmp_path, max_position_embeddings=10, num_hidden_layers=2, **one_head)
    own = {"block_size": 2, "mask_token_id": 255, "target_layer_ids": [0, 1, -1], "num_target_layers": 2}
    write_dflash_head(tmp_path / "head", dflash_config=own)
    script = """
import json, sys
from runtime import LLM, SamplingParams
from tests.support import engine_of
options = {"draft_model": sys.argv[1] + "/head", "num_speculative_tokens": 1, "max_num_seqs": 1}
options |= json.loads(sys.argv[2])
prompt, params = {"prompt_token_ids": [1, 2]}, SamplingParams(seed=0, temperature=9, max_tokens=7)
for device in ("cuda", "cpu"):
    with LLM(sys.argv[1], device=device, max_num_batched_tokens=2, block_size=4, **options) as llm:
        (result,) = llm.generate(prompt, params)
        print(result.outputs[0].token_ids, result.metrics.accepted_tokens, engine_of(llm).description, sep=";")
"""
    done = on_the_double(log, "-c", script, tmp_path, json.dumps(layout))
    assert done.returncode == 0, done.stderr
    (*on_the_gpu, description), (*on_the_cpu, _) = (line.split(";") for line in done.stdout.splitlines())
    assert on_the_gpu == on_the_cpu and int(on_the_cpu[1]) and ("whole rounds" in description) == (not layout)


def test_whole_rounds_of_a_hybrid_and_its_mtp_head(log, tmp_path):
    shape = FAMILIES["qwen3.5"] | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    shape |= {
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    }
    write_checkpoint(tmp_path, max_position_embeddings=9, **shape)
    add_mtp_head(tmp_path, layer=1)
    script = """
import sys
from runtime import LLM, SamplingParams
from tests.support import engine_of
options = {"draft_model": "mtp", "num_speculative_tokens": 1, "max_num_seqs": 1}
prompt, params = {"prompt_token_ids": [1, 2]}, SamplingParams(seed=0, temperature=9, max_tokens=7)
for device in ("cuda", "cpu"):
    with LLM(sys.argv[1], device=device, max_num_batched_tokens=2, block_size=4, **options) as llm:
        (result,) = llm.generate(prompt, params)
        print(result.outputs[0].token_ids, result.metrics.accepted_tokens, engine_of(llm).description, sep=";")
"""
    done = on_the_double(log, "-c", script, tmp_path)
    assert done.returncode == 0, done.stderr
    (*on_the_gpu, description), (*on_the_cpu, _) = (line.split(";") for line in done.stdout.splitlines())
    assert on_the_gpu == on_the_cpu and int(on_the_cpu[1]) and "whole rounds" in description


def test_a_pool(model, log):
    options = {"draft_workers": 1, "target_workers": 1, "num_speculative_tokens": 1, "dma_placement": "thread"}
    unmasked = {"device": "cpu"}  # The drafter sees no mask, so only without one is its first guess sure to be right.
    stats, _ = run_engine(model, log, unmasked, draft_model=model, enforce_eager=True, draft_ahead="on", **options)
    assert stats["accepted_tokens"] and stats["ahead_hits"], stats


def test_stages_on_their_own_gpus(model, log, tmp_path):
    adapter = write_adapter(tmp_path, model, 2, layer=1)
    _, description = run_engine(model, log, pipeline_parallel_size=2, adapter=adapter, drop_ratio=0)
    assert "over NCCL" in description


def test_kernels_that_are_wrong_or_racy_or_hang_give_way(model, log, tmp_path):
    env = with_faults(tmp_path, "wrong_norm", "sample_wrong_once_in_ten", "hanging_mask")
    logged, description = run_proven(model, log, env, SAMPLING | MASKED)
    warnings = re.findall("warning: on cuda:0, (.*)", logged)
    assert len(warnings) == 3 and "proving the kernels" in logged and "without graphs" not in description
    assert re.match(r"Triton \(norm .* its error is 2.*PyTorch's own operations run instead, in .* times", warnings[0])
    assert re.match(r"Triton \(mask .* it made no progress for 8 s; PyTorch's own", warnings[1])
    assert re.match(r"Triton \(sample .* 1 of 10 runs differ from the first; PyTorch's own", warnings[2])

    logged, _ = run_proven(model, log, env, SAMPLING | MASKED)
    assert re.findall("warning: on cuda:0, (.*)", logged) == warnings and "proving" not in logged


def test_unproven_the_wrong_kernel_gives_wrong_tokens(model, log):
    done = start_engine(model, log, SAMPLING, {"PLANTED_FAULTS": "wrong_norm"}, enforce_eager=True)
    assert json.loads(done.stdout)[0] != plain_tokens(model, SAMPLING)


def test_features_that_fail_are_turned_off(model, log, tmp_path):
    (tmp_path / "read-only").touch()  # No folder can be made under a file, even by root.
    env = with_faults(tmp_path / "read-only", "crashing_early_launch", "stale_rounds", "refused_ipc")
    options = {"draft_model": model, "num_speculative_tokens": 1, "host_kv_gb": 1e-4}
    logged, description = run_proven(model, log, env, {"seed": 1, "max_tokens": 4}, **options)
    failed = re.findall("warning: on cuda:0, (.*) failed its proof", logged)
    assert failed == ["early launch", "whole rounds", "CUDA IPC (KV copies)"]
    assert "copied by a thread" in description and not re.search("whole rounds|without graphs", description)


@pytest.mark.parametrize(("fault", "cause"), [("stale_graphs", "its error"), ("wrong_attention", "cannot be captured")])
def test_graphs_that_cannot_be_trusted_are_not_used(model, log, tmp_path, fault, cause):
    logged, description = run_proven(model, log, with_faults(tmp_path, fault))
    assert re.search(f"graphs failed its proof: .*{cause}", logged) and "without graphs" in description


def test_shards_share_a_proof_and_agree_on_an_all_reduce(model, log, tmp_path):
    env = with_faults(tmp_path, "one_shot_hangs_on_one_rank")
    logged, description = run_proven(model, log, env, tensor_parallel_size=2)
    cause = "(no progress|Connection closed by peer)"  # Whichever child is given up first ends the other's wait.
    assert re.search(rf"symmetric memory in graphs \(all-reduce\) failed .*{cause}.*; NCCL in graphs runs", logged)
    assert "over NCCL" in description and "without graphs" not in description
    assert len(list(tmp_path.rglob("*.json"))) == 3  # the kernels', and each rank's of the all-reduces


def test_batch_invariance_is_proven_on_every_stage(model, log, tmp_path):
    logged, _ = run_proven(model, log, with_faults(tmp_path), pipeline_parallel_size=2, batch_invariant=True)
    assert logged.count("proving the kernels") == 2
    stages = [json.loads(path.read_text())["findings"] for path in tmp_path.rglob("*.json")]
    assert [findings[-1][:3] for findings in stages] == [["batch invariance", "on", ""]] * 2


def test_batch_invariance_is_refused_without_a_right_kernel(model, log, tmp_path):
    env = with_faults(tmp_path, "wrong_attention")
    flags = ["--batch-invariant", "--max-num-seqs", "2", "--max-num-batched-tokens", "4", "--block-size", "4"]
    done = on_the_double(log, "-m", "runtime", "check", model, *flags, **env)
    assert done.returncode == 1 and "card: double" in done.stdout, done.stderr
    assert re.search(r"\n  tile matmul: .* \d\.\de-\d\d +[\d,.]+ +\d+%  used\n", done.stdout)
    assert "FAILED: its error is 2" in done.stdout and "no right path is proven for attention" in done.stdout
    refused = start_engine(model, log, SAMPLING, env, batch_invariant=True)
    assert re.search("ValueError: attention .* failed its proof", refused.stderr) and "proving" not in refused.stderr


@pytest.mark.parametrize("ranks", [2, 3])
def test_all_reduces_between_gpus(log, tmp_path, ranks):
    with ThreadPoolExecutor(ranks) as pool:
        runs = pool.map(partial(on_the_double, log, "-m", "tests.cuda_double.sums", tmp_path, ranks), range(ranks))
    for done in runs:
        assert done.stdout == "passed\n", done.stderr


def test_shards_that_share_a_gpu(model, log):
    _, description = run_engine(model, log, tensor_parallel_size=2, device="cuda:0")
    assert "over gloo, without graphs" in description


def test_emulated_stages_with_the_embedding_on_the_host(model, log):
    card = {"device": "emulated:h100", "load_format": "dummy"}
    stats, _ = run_engine(model, log, plain=card, pipeline_parallel_size=2, adapter="scripted", drop_ratio=0, **card)
    assert stats["verified_drafts"]


def test_a_profile_names_the_card(model, log):
    script = f"""
from runtime.engine.config.options import EngineOptions
from runtime.engine.config.target import config_for
from runtime.planning.profiler import Profiler
from runtime.training import distil
options = EngineOptions({str(model)!r})
print(Profiler(options, config_for(options), 4, 64).profile.hardware)
"""
    done = on_the_double(log, "-c", script)
    assert "2 × double" in done.stdout, done.stderr


def test_a_plan_for_several_gpus_does_not_name_the_one_that_was_profiled(log):
    script = """
from argparse import Namespace
from runtime.engine.config.options import EngineOptions
from runtime.plan import shared_options
for devices in (1, 2):
    arguments = Namespace(model="m", device="cuda:1", devices=devices)
    shared = shared_options(arguments, EngineOptions("m", device="cuda:1"), 0.7)
    print(*(f"--{name} {value}" for name, value in shared.items()))
"""
    done = on_the_double(log, "-c", script)
    assert done.stdout == "--model m --device cuda:1\n--model m\n", done.stderr


def test_logits_of_many_rows_are_not_rounded(log):
    script = """
import torch
from runtime.kernels import kernels_for
x, kernels = torch.full((100, 16), 1.001, dtype=torch.float16, device="cuda"), kernels_for(torch.device("cuda"))
print(kernels.linear(x, kernels.pack(x), float_out=True)[0, 0].item() == 16 * x[0, 0].item() ** 2)
"""
    done = on_the_double(log, "-c", script)
    assert done.stdout == "True\n", done.stderr


def test_many_rows_meet_fp8_weights_in_fp8(log):
    script = """
import torch
from runtime.kernels import kernels_for
from runtime.kernels.interface import Numerics
from runtime.kernels.quantised import WeightFormat, random_quantised
x = torch.randn(257, 128, dtype=torch.float16, device="cuda")
kernels = kernels_for(x.device, numerics=Numerics(fp8_activations=True))
kernels.gpu = kernels.gpu._replace(generation=9, may_launch_early=False)
weights = random_quantised(WeightFormat(8, 128, is_float=True), (16, 128), x.dtype, x.device)
exact = x.float() @ weights.dequantised().T
print(((kernels.linear(x, kernels.pack(weights)) - exact).norm() / exact.norm()).item())
"""
    done = on_the_double(log, "-c", script)
    assert done.returncode == 0 and 0.01 < float(done.stdout) < 0.04, done.stderr


def lines_for_cuda(path):
    """Statements that name CUDA or pinned memory, and those directly under a condition that does."""
    source, lines = path.read_text(), set()
    for node in ast.walk(ast.parse(source)):
        own = node.test if isinstance(node, ast.If) else node
        simple = isinstance(node, ast.Assign | ast.Expr | ast.Return | ast.If)
        code = re.sub(r"^(['\"]).*", "", ast.unparse(own), flags=re.S) if simple else ""
        if re.search(r"cuda|pin_memory|_gpu\b|\bgpu <|_fence|use_nccl|_on_host", code):
            negated = re.search(r"^not |gpu <", code)
            branch = (node.orelse if negated else node.body) if isinstance(node, ast.If) else []
            lines |= {each.lineno for each in (node, *branch) if not isinstance(each, ast.Raise)}
    return {number: source.splitlines()[number - 1].strip() for number in lines}


def test_every_line_for_cuda_has_run(log):
    """It comes last, and needs the tests above."""
    run, package = set(log.read_text().split()), ROOT / "runtime"
    wanted = {
        f"{name}:{number}": line
        for path in package.rglob("*.py")
        for name in [str(path.relative_to(package))]
        for number, line in lines_for_cuda(path).items()
        if NOT_RUN.get(name, "\0") not in line
    }
    assert len(wanted) > 60
    assert not (missed := {where: line for where, line in wanted.items() if where not in run}), str(missed)
