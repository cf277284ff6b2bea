"""The router, and its engine over simulated replicas that fail."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from runtime.api.replica_process import ForwardedTrace, ReplicaServer
from runtime.engine.data_parallel.engine import ReplicaEngine
from runtime.engine.data_parallel.messages import Ready
from runtime.engine.data_parallel.router import Replica, Router
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.engine.trace import Trace
from runtime.executor.processes.records import Decoder, encode
from runtime.executor.processes.supervisor import Lost
from runtime.paged_kv.manager import KVCacheManager
from runtime.sequences.sequence import Sequence
from tests.fake_model import FakeCache, expected_tokens, only_attention, random_sequence


def through_the_wire(record):
    decoder = Decoder()
    decoder.feed(encode(record))
    return next(decoder)


class FakeEngine:
    kv_usage = 0.0

    def __init__(self):
        self.scheduler, self.cache = (
            Scheduler(KVCacheManager(14, only_attention(3)), 3, 12, EngineStats()),
            FakeCache(only_attention(3)),
        )
        self.stats, self.capacity = self.scheduler.stats, self.scheduler.capacity
        self.add, self.remove = self.scheduler.add, self.scheduler.remove

    def step(self):
        work = self.scheduler.issue(self.scheduler.plan())
        for sequence, _, chunk in work:
            sequence.verify(chunk, self.cache.run(chunk))
            if sequence.finish_reason:
                self.remove(sequence)
        return [sequence for sequence, _, chunk in work if chunk.sampled]


class FakeTeam:
    """The real server, with messages that are late in both directions."""

    def __init__(self):
        self.members, self.news = [SimpleNamespace(send=lambda record: self.inbox.append(through_the_wire(record)))], []
        self.start()

    def start(self):
        self.inbox, self.outbox, self.engine = [], [Ready(42, 42, 3, "")], FakeEngine()
        line = SimpleNamespace(send=lambda record: self.outbox.append(through_the_wire(record)))
        self.server = ReplicaServer(line, self.engine, ForwardedTrace(False), compiler=None)

    def take_news(self):
        news, self.news = self.news, []
        return [(0, record) for record in news]

    def pass_time(self, draw, failure_chance):
        for _ in range(draw.randint(0, 3)):
            while self.inbox and draw.random() < 0.8:
                self.server.handle(self.inbox.pop(0))
            self.server.step()
        while self.outbox and draw.random() < 0.7:
            self.news.append(self.outbox.pop(0))
        if draw.random() < failure_chance:
            self.news.append(Lost("killed"))
            self.start()


@pytest.mark.parametrize("seed", range(100))
def test_routing_and_failures_lose_and_repeat_nothing(seed):
    draw, failure_chance = random.Random(seed), 0
    teams = [FakeTeam() for _ in range(draw.randint(1, 4))]
    supervisor = SimpleNamespace(teams=teams, wait=lambda _: [team.pass_time(draw, failure_chance) for team in teams])
    engine, failure_chance = ReplicaEngine(supervisor, 3, True, Trace()), draw.choice([0, 0.02, 0.1])
    arriving = [random_sequence(draw) for _ in range(40)]
    everyone, live, endings, aborted = list(arriving), [], Counter(), set()
    for _ in range(20000):
        while arriving and draw.random() < 0.5:
            live.append(arriving.pop())
            engine.add(live[-1])
        if live and draw.random() < 0.03:
            aborted.add(sequence := live.pop(draw.randrange(len(live))))
            engine.remove(sequence)
        for sequence in engine.step():
            assert sequence in live and sequence.tokens == expected_tokens(sequence)[: sequence.committed]
            if sequence.finish_reason:
                endings[sequence] += 1
                live.remove(sequence)
        if not (arriving or live):
            break
    assert endings == Counter(set(everyone) - aborted)
    assert all(sequence.tokens == expected_tokens(sequence) for sequence in endings)
    assert not engine.router.places and not any(replica.load for replica in engine.router.replicas)
    for team in teams:
        for record in team.inbox:
            team.server.handle(record)
        assert team.engine.scheduler.cache.num_free == 14 and not team.engine.scheduler.waiting


def place(router, *prompts, new_tokens=8, caller=None):
    for prompt in prompts:
        sequence = Sequence(prompt, len(prompt) + new_tokens)
        sequence.caller = caller
        router.add(sequence)
    return [replica.index for _, replica in router.place()]


def router(slots=100, prefix_caching=True):
    return Router([Replica(index, slots, 1000) for index in range(2)], 16, prefix_caching)


def test_the_least_loaded_takes_a_request():
    assert place(router(), [1] * 500, [2] * 100, [3] * 100, [4] * 300, [5] * 9) == [0, 1, 1, 1, 0]


def test_a_prefix_draws_requests_until_waiting_costs_more():
    first, second = [1] * 400, [2] * 400
    assert place(router(), *([*each, index] for index in range(3) for each in (first, first, second))) == [0, 0, 1] * 3
    assert place(router(prefix_caching=False), first, first) == [0, 1]
    assert Counter(place(router(), *[first] * 40, new_tokens=256)) == {0: 20, 1: 20}


def test_a_full_replica_gets_no_more_but_for_a_caller_that_has_none():
    full = router(slots=2)
    assert len(place(full, *[[1]] * 9, caller="job")) == 4
    assert len(place(full, [2], caller="chat")) == 1 and len(full.waiting) == 5
