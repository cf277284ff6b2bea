"""On a CPU, 16-bit and quantised results too are the same whatever the batch, the threads and the mode."""

import pytest
import torch

from runtime import LLM
from runtime.kernels import cores
from runtime.kernels.native import instruction_sets
from runtime.model.decoder import Stage
from tests.support import mixed_workload, write_checkpoint
from tests.test_pipeline import write_adapter

WORKLOAD = mixed_workload(longest=150)
QUANTISED = {"quantization": "int4", "kv_cache_dtype": "int8"}


def exact_results(model, **options):
    """Tokens and the very bits of their logprobs."""
    with LLM(model, device="cpu", **{"dtype": "bfloat16"} | options) as llm:
        results = llm.generate(*WORKLOAD)
    return [(each.prompt_logprobs, each.outputs) for each in results]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough that every kernel divides its work among threads."""
    folder = tmp_path_factory.mktemp("wide")
    write_checkpoint(folder, "qwen3", hidden_size=256, intermediate_size=600, head_dim=64, initializer_range=0.06)
    return folder


@pytest.fixture(scope="module", params=[{}, QUANTISED], ids=["bfloat16", "quantised"])
def precision(request):
    return request.param


@pytest.fixture(scope="module")
def alone(wide, precision):
    return exact_results(wide, max_num_seqs=1, enable_prefix_caching=False, **precision)


@pytest.mark.parametrize("kernels", instruction_sets())
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float32"}, QUANTISED], ids=str)
def test_any_number_of_threads(wide, monkeypatch, kernels, options):
    monkeypatch.setenv("OUTRIDER_KERNELS", kernels)
    results, teams, head = [], set(), Stage.logits
    monkeypatch.setattr(Stage, "logits", lambda *given: teams.add(torch.get_num_threads()) or head(*given))
    for threads in (1, 2, 3):
        monkeypatch.setattr(cores.FreeCores, "threads", lambda *_, threads=threads: threads)
        with LLM(wide, device="cpu", **options) as llm:
            results.append([each.outputs for each in llm.generate(*mixed_workload(longest=150, new_tokens=12))])
    assert teams == {1, 2, 3} and results[0] == results[1] == results[2]


@pytest.mark.parametrize("mode", ["batch", "chunks", "swapping", "lookup", "draft", "pool", "pipeline", "adapter"])
def test_any_batch_and_mode(wide, precision, alone, tiny_draft, tmp_path, mode):
    drafting = {"draft_model": wide, "num_speculative_tokens": 3}
    options = {
        "batch": {},
        "chunks": {"max_num_batched_tokens": 7, "kv_cache_tokens": 256, "block_size": 8},
        "swapping": {"kv_cache_tokens": 256, "host_kv_gb": 0.01},
        "lookup": drafting | {"draft_model": "ngram"},
        "draft": drafting,
        "pool": drafting | {"draft_model": tiny_draft, "draft_workers": 1, "target_workers": 2},
        "pipeline": {"pipeline_parallel_size": 3},
        "adapter": {"pipeline_parallel_size": 2, "adapter": write_adapter(tmp_path, wide, 2), "drop_ratio": 0},
    }[mode]
    assert exact_results(wide, **options, **precision) == alone
