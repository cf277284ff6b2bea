"""A model that no process is allowed the memory for."""

import json
import resource
import shutil

import pytest
import torch
from safetensors.torch import save_file

from runtime import LLM, SamplingParams
from runtime.model.loading.describe import load_config
from runtime.model.loading.tensors import stored_tensors
from runtime.model.loading.weights import DummyWeights
from tests.support import edit_json, run_python

pytestmark = pytest.mark.xdist_group("big")
LIMIT = 1400 * 2**20


@pytest.fixture(scope="module")
def big(tiny, tmp_path_factory):
    """1.5 GiB in one file."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("big") / "model")
    edit_json(folder / "config.json", hidden_size=512, intermediate_size=8192, num_hidden_layers=32)
    config = load_config(str(folder), load_format="dummy")
    shapes = {"model.embed_tokens.weight": (258, 512), "lm_head.weight": (258, 512), "model.norm.weight": (512,)}
    for index, kind in enumerate(config.kinds):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in stored_tensors(config, kind)}
    weights = DummyWeights(config, torch.device("cpu"))
    save_file({name: weights.read(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    assert config.weight_bytes > LIMIT
    yield folder
    shutil.rmtree(folder)


def limited(*arguments):
    return run_python("-m", *arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (LIMIT, LIMIT)))


def test_one_process_is_refused(big):
    done = limited("runtime.generate", "--model", big, "--prompt=a")
    assert done.returncode == 2 and "does not fit in memory" in done.stderr, done.stderr


def test_it_is_trained_for_and_then_generates(big, tmp_path):
    training = "--stages=2", "--minutes=0.6", "--max-tokens=4", "--max-num-seqs=8"
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": str(index)}) + "\n" for index in range(200)))
    done = limited("runtime.train", "--model", big, "-i", tmp_path / "in.jsonl", "-o", tmp_path, *training)
    assert done.returncode == 0 and "layers split 16+16" in done.stderr, done.stderr

    layout = "--pipeline-parallel-size=2", "--tensor-parallel-size=2", "--adapter", tmp_path, "--drop-ratio=0"
    sampling = "--prompt=a", "--temperature=0", "--max-tokens=6", "-o", tmp_path / "out.jsonl"
    done = limited("runtime.generate", "--model", big, *layout, "--lookahead=off", *sampling)
    assert done.returncode == 0, done.stderr
    with LLM(big) as llm:
        (expected,) = llm.generate("a", SamplingParams(temperature=0, max_tokens=6))[0].outputs
    assert json.loads((tmp_path / "out.jsonl").read_text())["token_ids"] == expected.token_ids


def test_it_is_planned_for(big):
    done = limited("runtime.plan", "--model", big, "--devices=4", "--prompt-tokens=8", "--new-tokens=16")
    assert done.returncode == 0 and "scaled from 8 of 32 layers" in done.stdout, done.stderr
    assert "Left out, plain decoding: the model and one request do not fit" in done.stdout
