"""Requests share cached blocks only if they have the same `cache_salt`."""

import hashlib
from array import array

import pytest

from runtime import LLM, SamplingParams
from runtime.engine.data_parallel.messages import AddSequence, ReplicaSequence
from runtime.executor.processes.records import Decoder, encode
from runtime.paged_kv.block_pool import salt_hash
from runtime.sequences.sequence import Sequence
from tests.families import FAMILIES
from tests.support import engine_of, frontend_of, write_checkpoint

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
SECRET = "The merger with Halcyon closes on Friday, and nobody may know it before then. " * 2


def cache_hits(llm, salts):
    """Whether the same prompt hit the cache under each salt in turn. The salt must not change the tokens."""
    results = [llm.generate({"prompt": SECRET, "cache_salt": salt}, GREEDY)[0] for salt in salts]
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 1
    return [result.num_cached_tokens > 0 for result in results]


def test_a_salt_parts_the_cache(llm):
    assert cache_hits(llm, ["ann", "bob", None, "ann", "bob", "\ud800"]) == [False, False, False, True, True, False]


def test_a_salt_parts_saved_recurrent_states(tmp_path):
    write_checkpoint(tmp_path, **FAMILIES["qwen3.5"])
    with LLM(tmp_path) as llm:
        assert cache_hits(llm, [None, "ann", "bob", "ann"]) == [False, False, False, True]


def test_a_salt_parts_the_drafters_cache(tiny, tiny_draft, monkeypatch):
    with LLM(tiny, draft_model=tiny_draft, num_speculative_tokens=2) as llm:
        pool, hits = engine_of(llm).speculator.proposer.cache, []
        open_table = pool.open
        monkeypatch.setattr(
            pool, "open", lambda cached, tokens: hits.append(bool(cached)) or open_table(cached, tokens)
        )
        cache_hits(llm, ["ann", "bob", None, "ann"])
    assert hits == [False, False, False, True]


def test_a_chat_takes_a_salt(llm):
    messages = [{"role": "user", "content": SECRET}]
    hits = [llm.chat(messages, GREEDY, cache_salt=salt)[0].num_cached_tokens > 0 for salt in ("ann", "bob", "ann")]
    assert hits == [False, False, True]


def test_a_replica_gets_the_salt(llm):
    salted = frontend_of(llm).intake.prepare({"prompt": SECRET, "cache_salt": "ann"}, GREEDY).samples[0].sequence
    decoder = Decoder()
    decoder.feed(encode(AddSequence.of(1, salted)))
    copy = ReplicaSequence(next(decoder))
    assert copy.hashes(16) == salted.hashes(16) != Sequence(salted.tokens, 999).hashes(16)


def test_no_salt_stands_for_a_block_of_tokens():
    """Such a salt would let its prompt take, or supply, the KV of later positions."""
    first_block = array("i", range(16)).tobytes()
    assert Sequence(list(range(16)), 99).hashes(16) == [hashlib.sha256(first_block).digest()]
    assert salt_hash(first_block.decode()) != hashlib.sha256(first_block).digest()


@pytest.mark.parametrize("salt", ["", 7, b"ann", ["ann"]])
def test_a_salt_must_be_text(llm, salt):
    with pytest.raises(ValueError, match="cache_salt must be text"):
        llm.generate({"prompt": "a", "cache_salt": salt})
