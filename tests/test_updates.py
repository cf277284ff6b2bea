"""Rollouts for RL: `update_weights`, `sleep` and `wake_up`."""

import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from runtime import LLM, SamplingParams
from tests import schemes
from tests.families import FAMILIES
from tests.support import (
    ROOT,
    assert_same_drafts,
    assert_same_results,
    descendants,
    edit_json,
    edit_weights,
    hot_workload,
    loaded_model,
    mixed_workload,
    record_drafts,
    run_python,
    with_whole_rounds,
    write_checkpoint,
    write_dflash_head,
    write_eagle_head,
)
from tests.test_hybrid import add_mtp_head
from tests.test_layouts import PP, TP
from tests.test_lora import SOME, write_lora
from tests.test_pipeline import write_adapter
from tests.test_recovery import DRAFTS, POOL, named
from tests.test_torchrun import free_port

WORKLOAD = mixed_workload(6)
NORM = "model.norm.weight"


def tensors_of(folder):
    return load_file(Path(folder) / "model.safetensors")


def trained(folder, copy, only=""):
    """A copy of a checkpoint, with noise on each tensor that has `only` in its name."""
    noise = torch.Generator().manual_seed(2)

    def moved(name, tensor):
        return tensor + 0.1 * torch.randn(tensor.shape, generator=noise) if only in name else tensor

    edit_weights(shutil.copytree(folder, copy), lambda tensors: {name: moved(name, x) for name, x in tensors.items()})
    return copy


def results_of(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.generate(*WORKLOAD)


def tokens_of(results):
    return [output.token_ids for result in results for output in result.outputs]


def check_update(folder, new, source, **options):
    with LLM(folder, **options) as llm:
        before = llm.generate(*WORKLOAD)
        llm.update_weights(source)
        after = llm.generate(*WORKLOAD)
    assert_same_results(after, results_of(new, **options))
    assert tokens_of(after) != tokens_of(before)


@pytest.fixture(scope="module")
def new(tiny, tmp_path_factory):
    return trained(tiny, tmp_path_factory.mktemp("new") / "model")


@pytest.fixture(scope="module")
def expected(new):
    return results_of(new)


@pytest.mark.parametrize(
    ("options", "victim"),
    [
        (DRAFTS | {"host_kv_gb": 0.01, "kv_cache_tokens": 256}, None),
        (TP, "rank 1"),
        (PP | {"adapter": True}, "rank 0"),
        (POOL | {"target_workers": 2}, "worker target 0"),
        ({"data_parallel_size": 2}, "replica 1"),
    ],
    ids=["one device", "shards", "stages", "pool", "replicas"],
)
def test_every_mode_and_a_replaced_worker_serve_the_new_weights(
    tiny, tiny_draft, new, expected, tmp_path, monkeypatch, options, victim
):
    folder = shutil.copytree(tiny, tmp_path / "model")
    files = {
        "draft_model": shutil.copytree(tiny_draft, tmp_path / "draft"),
        "adapter": write_adapter(tmp_path, tiny, 2),
    }
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with LLM(folder, **options | {name: files[name] for name in files.keys() & options}) as llm:
        assert tokens_of(llm.generate(*WORKLOAD)) != tokens_of(expected)
        workers = descendants()
        llm.update_weights(tensors_of(new).items())
        assert_same_results(llm.generate(*WORKLOAD), expected)
        assert descendants() == workers
        shutil.rmtree(tmp_path)  # the checkpoints, and the temporary folder itself
        choice = SamplingParams(max_tokens=8, structured_outputs={"choice": ["yes", "no"]})
        assert {result.outputs[0].text for result in llm.generate(["a", "b", "c"], choice)} <= {"yes", "no"}
        if victim:
            named(victim).send_signal(signal.SIGKILL)
            while not llm.stats()["worker_restarts"] or len(descendants()) < len(workers):
                assert_same_results(llm.generate(*WORKLOAD), expected)
            llm.reset_prefix_cache()
            assert_same_results(llm.generate(*WORKLOAD), expected)


@pytest.mark.parametrize(("options", "victim"), [(PP, "rank 1"), ({"data_parallel_size": 2}, "replica 0")])
def test_a_worker_that_died_before_an_update(tiny, new, expected, options, victim):
    with LLM(tiny, **options) as llm:
        named(victim).send_signal(signal.SIGKILL)
        llm.update_weights(new)
        assert_same_results(llm.generate(*WORKLOAD), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_from_a_trainers_own_parameters(tmp_path, name):
    write_checkpoint(tmp_path / "old", **FAMILIES[name])
    policy = write_checkpoint(tmp_path / "new", **FAMILIES[name] | {"seed": 1})
    with LLM(tmp_path / "old") as llm:
        has_buffers = any(name in policy.state_dict() for name, _ in policy.named_buffers())
        llm.update_weights(policy if has_buffers else policy.named_parameters())
        assert_same_results(llm.generate(*WORKLOAD), results_of(tmp_path / "new"))
        llm.update_weights(tmp_path / "old")
        assert_same_results(llm.generate(*WORKLOAD), results_of(tmp_path / "old"))


@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_it_is_converted_as_loading_would(tiny, new, options):
    check_update(tiny, new, new, **options)


def test_some_tensors_alone(tiny, tmp_path):
    new = trained(tiny, tmp_path / "new", only="k_proj")
    check_update(tiny, new, {name: x for name, x in tensors_of(new).items() if "k_proj" in name})


def test_a_lora_stays_merged(tmp_path):
    write_lora(tmp_path, {}, SOME)
    new = trained(tmp_path / "base", tmp_path / "new")
    check_update(tmp_path / "base", new, new, lora=tmp_path / "lora")


@pytest.mark.parametrize("drafter", ["mtp", "eagle", "dflash"])
@pytest.mark.parametrize("layout", ["graphs", "stages", "pool"])
def test_a_head_drafts_from_the_new_weights(tmp_path, monkeypatch, drafter, layout):
    write_checkpoint(old := tmp_path / "old", **FAMILIES["qwen3.5"] if drafter == "mtp" else {})
    options = {"draft_model": "mtp", "draft_vocab_size": 128, "num_speculative_tokens": 3}
    if drafter == "mtp":
        add_mtp_head(old)
    else:
        write_head = write_eagle_head if drafter == "eagle" else write_dflash_head
        options |= {"draft_model": write_head(tmp_path / "head"), "draft_vocab_size": None}
    options |= {"stages": {"pipeline_parallel_size": 2}, "pool": {"draft_workers": 1, "target_workers": 1}}.get(
        layout, {}
    )
    options |= {} if layout == "graphs" else {"draft_vocab_size": None}  # A worker's vocabulary follows its timing.
    new, drafts = trained(old, tmp_path / "new"), record_drafts(monkeypatch)
    with_whole_rounds(monkeypatch)
    with LLM(new, **options) as llm:
        wanted, wanted_drafts = llm.generate(*hot_workload()), dict(drafts)
    drafts.clear()
    with LLM(old, **options) as llm:
        rounds = layout == "graphs" and loaded_model(llm).rounds
        llm.update_weights(new)
        assert_same_results(llm.generate(*hot_workload()), wanted)
        assert not rounds or loaded_model(llm).rounds is rounds
    assert_same_drafts(drafts, wanted_drafts)


def broken_trainer(tensors):
    yield from list(tensors.items())[:5]
    raise ValueError("the trainer broke")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: tensors | {"model.layers.9.mlp.up_proj.weight": tensors[NORM]}, "has no tensor"),
        (lambda tensors: tensors | {NORM: torch.ones(3)}, r"has shape \[3\], and must have \[64\]"),
        (lambda tensors: tensors | {NORM: torch.ones(64, dtype=torch.int8)}, "floats"),
        (lambda tensors: [*tensors.items(), (NORM, torch.ones(64))], "given twice"),
        (lambda tensors: list(tensors.values()), "pair"),
        (lambda tensors: {}, "no tensors"),
        (lambda tensors: "/no/such/folder", "no config.json"),
        (broken_trainer, "the trainer broke"),
    ],
)
def test_a_refused_update_changes_nothing(tiny, new, plain_results, spoil, cause):
    with LLM(tiny) as llm:
        with pytest.raises(ValueError, match=cause):
            llm.update_weights(spoil(tensors_of(new)))
        llm.update_weights({NORM: tensors_of(tiny)[NORM]})
        llm.sleep()
        llm.wake_up()
        assert_same_results(llm.generate(*mixed_workload()), plain_results)


def test_not_while_requests_are_unfinished(tiny, new):
    with LLM(tiny) as llm:
        llm.add_request("a", "text")
        for call in (lambda: llm.update_weights(new), llm.sleep):
            with pytest.raises(ValueError, match="while requests are unfinished"):
                call()
        assert not llm.reset_prefix_cache()


def test_a_quantised_checkpoint_is_refused(tiny, tmp_path):
    codes, exact = (shutil.copytree(tiny, tmp_path / name) for name in ("codes", "floats"))
    schemes.quantise_checkpoint(codes, exact, schemes.compressed(8, 16), "lm_head")
    with LLM(codes, quantization="compressed-tensors") as llm, pytest.raises(ValueError, match="stored quantised"):
        llm.update_weights(tiny)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}, "rotary embedding has .*500"),
        ({"rms_norm_eps": 0.01}, "norm_eps is 0.01"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "activation is gelu"),
        ({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}, "heads is 2, not 4"),
        ({"model_type": "mistral", "sliding_window": 9}, "sliding window of 9, not None"),
        ({"model_type": "granite", "attention_multiplier": 0.25, "logits_scaling": 2.0}, "logit_scale is 0.5"),
    ],
    ids=str,
)
def test_a_folder_of_another_model_is_refused(llm, new, tmp_path, change, cause):
    edit_json(shutil.copytree(new, tmp_path / "other") / "config.json", **change)
    with pytest.raises(ValueError, match=f"needs a new engine: .*{cause}"):
        llm.update_weights(tmp_path / "other")


def nameless_files_in(folder):
    links = (path for path in Path("/proc/self/fd").iterdir() if path.is_symlink())
    return [link.stat() for link in links if link.readlink().is_relative_to(folder) and not link.stat().st_nlink]


def test_updates_have_no_name_and_do_not_pile_up(tiny, new, expected, tmp_path, monkeypatch):
    """A file with no name goes with its process, so not even SIGKILL leaves it behind."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with LLM(tiny) as llm:
        sizes = []
        for folder in (tiny, new) * 3:
            llm.update_weights(folder)
            sizes += [file.st_size for file in nameless_files_in(tmp_path)]
        assert not list(tmp_path.iterdir()) and len(sizes) == 6 and max(sizes) < 2.1 * sizes[0]
        llm.sleep()
        llm.wake_up()
        assert_same_results(llm.generate(*WORKLOAD), expected)
    assert not nameless_files_in(tmp_path)


def test_a_full_disk_is_named_and_changes_nothing(tiny, new, expected):
    with LLM(tiny) as llm:
        llm.update_weights(new)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 * (new / "model.safetensors").stat().st_size // 2, limits[1]))
        try:
            with pytest.raises(ValueError, match=r"cannot keep new weights in .*TMPDIR"):
                llm.update_weights(tiny)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        llm.sleep()
        llm.wake_up()
        assert_same_results(llm.generate(*WORKLOAD), expected)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_saving_over_the_checkpoint_changes_nothing(tiny, llm, tmp_path, shard_size):
    write_checkpoint(tmp_path, shard_size=shard_size)
    with LLM(tmp_path) as engine:
        engine.sleep()
        write_checkpoint(tmp_path, seed=1, rms_norm_eps=0.01)
        engine.wake_up()
        engine.update_weights({"model.layers.1.input_layernorm.weight": torch.ones(64)})  # the layer is read again
        engine.update_weights({name: x for name, x in tensors_of(tiny).items() if "norm" in name})
        assert_same_results(engine.generate(*WORKLOAD), llm.generate(*WORKLOAD))


def test_a_lora_outlives_its_folder(tmp_path):
    write_lora(tmp_path, {}, SOME)
    with LLM(tmp_path / "lora") as llm:
        before = llm.generate(*WORKLOAD)
        llm.sleep()
        shutil.rmtree(tmp_path)
        llm.wake_up()
        assert_same_results(llm.generate(*WORKLOAD), before)


def test_a_checkpoint_that_is_overwritten_in_place_is_refused(tiny, new, expected, tmp_path):
    with LLM(folder := shutil.copytree(tiny, tmp_path / "model")) as llm:
        shutil.copyfile(new / "model.safetensors", folder / "model.safetensors")
        with pytest.raises(ValueError, match="overwritten in place"):
            llm.update_weights({"model.layers.1.input_layernorm.weight": torch.ones(64)})
        llm.sleep()
        with pytest.raises(ValueError, match="overwritten in place"):
            llm.wake_up()
        llm.update_weights(folder)
        llm.wake_up()
        assert_same_results(llm.generate(*WORKLOAD), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="an engine on a GPU does not survive a fork")
def test_after_a_fork_each_process_has_its_own_updates(tiny, new, expected):
    def tokens_after_sleep():
        llm.sleep()
        llm.wake_up()
        return tokens_of(llm.generate(*WORKLOAD))

    with LLM(tiny) as llm:
        before = tokens_of(llm.generate(*WORKLOAD))
        llm.update_weights(new)
        parent_has_updated = multiprocessing.Event()
        if not (child := os.fork()):
            try:
                assert parent_has_updated.wait(60) and tokens_after_sleep() == tokens_of(expected)
                llm.update_weights({NORM: tensors_of(new)[NORM]})
                os._exit(tokens_after_sleep() != tokens_of(expected))
            finally:
                os._exit(2)
        llm.update_weights(tiny)
        parent_has_updated.set()
        assert os.waitpid(child, 0)[1] == 0
        assert tokens_after_sleep() == before


def test_a_whole_folder_may_store_what_loading_leaves_out(tiny, new, expected, tmp_path):
    extras = {"v_head.summary.weight": torch.ones(1, 64), "model.layers.0.self_attn.k_scale": torch.ones(())}
    edit_weights(folder := shutil.copytree(new, tmp_path / "model"), lambda tensors: tensors | extras)
    with LLM(tiny) as llm:
        llm.update_weights(folder)
        assert_same_results(llm.generate(*WORKLOAD), expected)
        edit_weights(
            folder, lambda tensors: {name.replace(NORM, "model.ln_f.weight"): x for name, x in tensors.items()}
        )
        with pytest.raises(ValueError, match="has no tensor"):  # In a part of a model, it may be a misnamed weight.
            llm.update_weights(folder)


def test_a_worker_that_torchrun_started_is_sent_the_update(tiny, new, expected, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""import json
from runtime import LLM
from tests.support import mixed_workload
with LLM({str(tiny)!r}, data_parallel_size=2, max_num_seqs=1) as llm:
    for folder in {[str(new), str(tiny), str(new)]}:
        llm.update_weights(folder)
    print(json.dumps([output.token_ids for result in llm.generate(*mixed_workload(6)) for output in result.outputs]))"""
    )
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    done = run_python(
        *torchrun, f"--master-port={free_port()}", tmp_path / "script.py", env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == 0 and json.loads(done.stdout) == tokens_of(expected), done.stderr


def test_sleep_keeps_updates_and_statistics(tiny, new, expected):
    with LLM(tiny, enable_sleep_mode=True) as llm:
        llm.generate("a")
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
        llm.update_weights(new)
        with pytest.raises(ValueError, match="asleep"):
            llm.generate("a")
        llm.wake_up(tags=["kv_cache"])
        assert_same_results(llm.generate(*WORKLOAD), expected)
        assert llm.stats()["requests"] == 1 + len(expected)


def test_a_step_while_asleep_loses_no_last_update(tiny):
    with LLM(tiny) as llm:
        llm.add_request("aborted", "a")
        llm.abort("aborted")
        llm.sleep()
        with pytest.raises(ValueError, match="asleep"):
            llm.step()
        llm.wake_up()
        assert [update.outputs[0].finish_reason for update in llm.step()] == ["abort"]


def test_sleep_gives_the_memory_back(tmp_path):
    transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, num_attention_heads=16, vocab_size=1024
    ).save_pretrained(tmp_path)
    weight_bytes = 4 * 4 * 16 * 1024**2
    with LLM(tmp_path, load_format="dummy", dtype="float32", device="cpu") as llm:
        before = llm.generate([1, 2, 3], SamplingParams(seed=0, max_tokens=3))
        awake = psutil.Process().memory_info().rss
        llm.sleep()
        assert awake - psutil.Process().memory_info().rss > 0.9 * weight_bytes
        llm.wake_up()
        assert_same_results(llm.generate([1, 2, 3], SamplingParams(seed=0, max_tokens=3)), before)


def test_the_rl_example_learns_from_rollouts_of_its_own_policy(tiny):
    done = run_python(ROOT / "examples/rl_loop.py", tiny, "--steps=12", "--rate=0.01")
    assert done.returncode == 0, done.stderr
    steps = [tuple(map(float, each)) for each in re.findall(r"reward (\S+), .* (\S+)\n", done.stdout)]
    rewards, gaps = zip(*steps, strict=True)
    assert len(steps) == 12 and rewards[-1] > rewards[0] + 0.3 and max(gaps) < 1e-3
