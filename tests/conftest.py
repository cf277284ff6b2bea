import os
import shutil

import pytest
import torch

# With no GPU, the Triton kernels run in its interpreter. This must be set before they are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from runtime import LLM
from tests.support import edit_weights, mixed_workload, write_checkpoint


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
