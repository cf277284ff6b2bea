import random
import re
import shutil
import subprocess

import pytest
import torch

from runtime import LLM, SamplingParams
from runtime.costs import CostCurve
from runtime.executor.copier import check_migration
from runtime.kernels import kernels_for
from runtime.migration import HostStore, KVLayout, MigratingCache
from runtime.model.chunk import Chunk
from runtime.model.decoder import Stage
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.describe import load_config
from runtime.model.loading.weights import SafetensorsWeights
from runtime.model.runner import Runner
from runtime.paged_kv import _dma
from runtime.paged_kv.extents import Extents
from tests.fake_model import only_attention
from tests.support import ROOT, always_swap, assert_same_results, engine_of, mixed_workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUT = KVLayout(layers=2, kv_heads=2, head_dim=6, dtype=torch.float16, block_size=4)
placements = pytest.mark.parametrize("placement", ["thread", "process"])


def positions(blocks, start, end):
    at = torch.arange(start, end)
    return torch.tensor(blocks)[at // 4], slice(None), slice(None), slice(None), at % 4


@placements
@pytest.mark.parametrize("seed", range(4))
def test_kv_survives_any_sequence_of_moves(placement, seed):
    draw, store = random.Random(seed), HostStore(LAYOUT, 200)
    caches = [MigratingCache(store, 16, DEVICE, placement, *windows) for windows in ((1, 500), (None, None))]
    store.reserve(9)  # so that the extent is not at offset 0
    extent, truth = store.reserve(64), torch.empty(0, 2, 2, 2, 6, dtype=torch.float16, device=DEVICE)
    tables, held, here, moves = [draw.sample(range(16), 16) for _ in caches], [0, 0], 0, 0
    for _ in range(300):
        action, cache = draw.choice(["append", "append", "roll back", "write back", "move", "evict"]), caches[here]
        if action == "append":
            new = torch.randn(min(draw.randint(1, 9), 64 - len(truth)), 2, 2, 2, 6).to(truth)
            cache.tensor[positions(tables[here], len(truth), len(truth) + len(new))] = new
            truth = torch.cat([truth, new])
            held[here] = len(truth)
        elif action == "roll back":  # perhaps into a block already copied, or still being copied
            truth = truth[: max(0, len(truth) - draw.randint(1, 12))]
            extent.roll_back(len(truth))
            held = [min(length, len(truth)) for length in held]
        elif action == "write back":
            cache.write_back(extent, tables[here], len(truth))
        elif action == "evict":
            caches[1 - here].tensor.fill_(torch.nan)
            tables[1 - here], held[1 - here] = draw.sample(range(16), 16), 0
        else:
            cache.write_back(extent, tables[here], len(truth))
            here, moves = 1 - here, moves + 1
            copy = caches[here].restore(extent, tables[here], held[here]).wait()
            assert copy.bytes == (len(truth) - held[here]) * LAYOUT.token_bytes
            held[here] = copy.length
        assert held[here] == len(truth) and torch.equal(
            caches[here].tensor[positions(tables[here], 0, len(truth))], truth
        )
    assert moves > 20
    for cache in caches:
        cache.close()


@placements
def test_a_request_moved_every_step_gives_the_same_tokens(tiny, llm, placement):
    config, tokens = load_config(str(tiny)), list(range(21))
    (expected,) = llm.generate(
        {"prompt_token_ids": tokens}, SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    )
    store = HostStore(config.kv_layout(16), 64)
    stage = Stage(config, SafetensorsWeights(config, torch.device(DEVICE)), kernels_for(torch.device(DEVICE)))
    with MigratingCache(store, 4, DEVICE, placement) as first, MigratingCache(store, 4, DEVICE, placement) as second:
        sides = [
            (cache, Runner(stage, KVCache(CacheLayout(config, 16), cache.tensor)), blocks)
            for cache, blocks in ((first, [0, 1, 2, 3]), (second, [2, 0, 3, 1]))
        ]
        extent, written = store.reserve(64), []
        for step in range(30):
            cache, runner, blocks = sides[step % 2]
            cache.tensor.fill_(torch.nan)
            start = cache.restore(extent, blocks).wait().length
            chunks = [Chunk(tokens[start:], start, blocks, 1)]
            samples = runner.sample(runner.forward(chunks), chunks)
            written.append(cache.write_back(extent, blocks, len(tokens)).bytes)
            tokens += samples.tokens.tolist()
    assert tokens[21:] == expected.outputs[0].token_ids
    assert set(written[1:]) == {store.layout.token_bytes}  # however long the context


@placements
def test_an_out_of_range_plan_moves_nothing(placement):
    store = HostStore(LAYOUT, 16)
    with MigratingCache(store, 4, DEVICE, placement) as cache:
        cache.tensor.fill_(1)
        extent = store.reserve(8)
        for blocks, length in (([0, 4], 8), ([0, -1], 8), ([0], 8), ([0, 1, 2], 12)):
            with pytest.raises(ValueError, match=r"outside|cannot copy"):
                cache.write_back(extent, blocks, length)
        cache.write_back(extent, [], 0).wait()
        assert not any(store.memory.buffer[:]) and extent.valid == 0


def test_host_space_is_reused_once_a_request_and_its_copies_retire():
    draw, extents, live = random.Random(0), Extents(40, only_attention(4)), []
    for _ in range(500):
        if extent := extents.reserve(draw.randint(1, 40)):
            live.append(extent)
        else:
            extents.release(live.pop(draw.randrange(len(live))))
        blocks = [block for each in live for block in each.blocks]
        assert len(set(blocks)) == len(blocks) == 40 - extents.num_free
    live[0].copies = 1
    for extent in live:
        extents.release(extent)
    assert extents.reserve(160) is None
    extents.copy_retired(live[0])
    assert extents.reserve(160).blocks == list(range(40))


@pytest.mark.parametrize(
    ("placement", "overlap", "drafts"), [("thread", False, False), ("process", True, False), ("thread", False, True)]
)
def test_preemption_by_swapping(tiny, tiny_draft, plain_results, placement, overlap, drafts):
    options = {"draft_model": tiny_draft, "num_speculative_tokens": 2} if drafts else {}
    with LLM(
        tiny, kv_cache_tokens=128, block_size=4, host_kv_gb=300 * 1024 / 2**30, dma_placement=placement, **options
    ) as llm:
        engine = engine_of(llm)
        engine.overlap = overlap
        always_swap(llm)
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        stats = llm.stats()
        assert stats["preemptions"] and stats["d2h_bytes"] and stats["h2d_bytes"] and not stats["recomputed_tokens"]
        assert engine.scheduler.host.num_free == engine.scheduler.host.num_blocks
        engine.scheduler.cache.costs.copy = CostCurve([(1, 1e9)])  # now recomputing is cheaper
        assert_same_results(llm.generate(*mixed_workload()), plain_results)
        assert llm.stats()["recomputed_tokens"] and llm.stats()["d2h_bytes"] == stats["d2h_bytes"]


def test_the_cuda_part_is_built_where_nvcc_is(monkeypatch):
    assert hasattr(_dma, "Fence") or not shutil.which("nvcc")
    monkeypatch.setattr(_dma, "no_cuda_reason", "nvcc is old", raising=False)
    with pytest.raises(ValueError, match="since nvcc is old: install a CUDA toolkit"):
        check_migration(torch.device("cuda"))


def test_every_cuda_return_code_is_checked():
    calls = [
        line
        for path in (ROOT / "csrc/dma").iterdir()
        for line in path.read_text().splitlines()
        if re.search(r"\bcuda[A-Z]\w+\(", line)
    ]
    unchecked = [
        line
        for line in calls
        if not re.search(r"CUDA_(CHECK|REPORT)\(cuda|cudaGetErrorString|return cudaGetLastError", line)
    ]
    assert len(calls) > 20 and not unchecked


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_native_queue_under_sanitizers(tmp_path, sanitizer):
    includes = [f"-I{ROOT / folder}" for folder in ("tests/native/cuda_double", "csrc/dma", "csrc/ipc")]
    sources = [
        "tests/native/queue_test.cpp",
        "tests/native/cuda_double/runtime.cpp",
        "csrc/dma/queue.cpp",
        "csrc/dma/cuda_link.cpp",
    ]
    unit, program = tmp_path / "all.cpp", tmp_path / "queue_test"
    unit.write_text("".join(f'#include "{ROOT / source}"\n' for source in sources))
    subprocess.run(
        [
            "g++",
            "-std=c++17",
            "-g1",
            "-pthread",
            f"-fsanitize={sanitizer}",
            "-fno-sanitize-recover=all",
            *includes,
            unit,
            "-o",
            program,
        ],
        check=True,
    )
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    done = subprocess.run(["setarch", "-R", program], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    mutated = subprocess.run(["setarch", "-R", program, "without event waits"], capture_output=True, text=True)
    assert mutated.returncode != 0 and re.search("data race|rig.host == host", mutated.stderr)
