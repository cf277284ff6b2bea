import importlib.util
import os
import shutil
import subprocess
import sysconfig

import pybind11
import pytest
import torch

# With no GPU, the Triton kernels run in its interpreter. This must be set before they are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Each tiny model would have a proof of its own. tests/test_proofs.py turns them on.
os.environ.setdefault("OUTRIDER_PROOFS", "off")

from runtime import LLM
from runtime.garbage import collect_garbage_rarely
from runtime.kernels import kernels_for, native
from tests.interpreter import is_broken_for, patch_once_a_launch
from tests.support import CPU_BACKENDS, GPU, ROOT, edit_weights, mixed_workload, write_checkpoint
from tests.tiers import tier_of

if not torch.cuda.is_available():
    patch_once_a_launch()


def pytest_collection_finish():
    collect_garbage_rarely()  # Thousands of tests, and all that they import, would be traversed again and again.


def pytest_itemcollected(item):
    if tier := tier_of(item.nodeid):
        item.add_marker(tier)
    if not torch.cuda.is_available() and is_broken_for(item.nodeid):
        item.add_marker(pytest.mark.skip("Triton 3.6's interpreter needs numpy 2.3 or older"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a four-layer float32 Llama with a byte tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    write_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_draft(tiny, tmp_path_factory):
    """The same model with noise on its weights: a draft that is sometimes right and sometimes wrong."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("draft") / "model")
    noise = torch.Generator().manual_seed(1)
    edit_weights(
        folder, lambda tensors: {name: x + 0.01 * torch.randn(x.shape, generator=noise) for name, x in tensors.items()}
    )
    return folder


@pytest.fixture(scope="session")
def llm(tiny):
    with LLM(tiny) as engine:
        yield engine


@pytest.fixture(scope="session")
def plain_results(tiny):
    """What plain decoding gives for `mixed_workload()`, one request at a time."""
    with LLM(tiny, max_num_seqs=1, enable_prefix_caching=False) as engine:
        return engine.generate(*mixed_workload())


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    """The AVX-512 kernels' source, tiles and pair products, on whatever CPU this is."""
    is_shared = "PYTEST_XDIST_WORKER" in os.environ  # the test processes build it once between them
    folder = tmp_path_factory.getbasetemp().parent if is_shared else tmp_path_factory.getbasetemp()
    path = folder / "emulated_cpu.so"
    if not path.exists():
        own = tmp_path_factory.mktemp("emulated") / path.name
        flags = ["-std=c++17", "-O0", "-w", "-fopenmp", "-shared", "-fPIC", "-fvisibility=hidden"]
        includes = [f"-I{each}" for each in (ROOT / "csrc/cpu", pybind11.get_include(), sysconfig.get_path("include"))]
        sources = [ROOT / "csrc/cpu/module.cpp", ROOT / "tests/native/isa_emulated.cpp"]
        subprocess.run(["g++", *flags, *includes, *sources, "-o", own], check=True)
        own.replace(path)
    spec = importlib.util.spec_from_file_location("emulated._cpu", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(params=[*CPU_BACKENDS, "triton"])
def backend(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "triton":
        return kernels_for(GPU, "triton"), GPU
    if "emulated" in request.param:
        monkeypatch.setattr(native, "_cpu", request.getfixturevalue("emulated"))
        return native.NativeKernels("portable"), torch.device("cpu")
    return kernels_for(torch.device("cpu"), request.param), torch.device("cpu")
