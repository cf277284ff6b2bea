"""The planner under shuffled events, the simulator against the paper, and the mailbox."""

import json
import os
import random
from collections import Counter, deque

import pytest

from bench.pool_profile import PoolProfile, SideProfile
from bench.simulator import Scenario, Simulation
from runtime.costs import CostCurve, CostModel
from runtime.executor.commands import Draft, Run
from runtime.executor.processes.channel import readable
from runtime.executor.processes.mailbox import Mailbox
from runtime.executor.processes.records import Decoder, encode
from runtime.model.chunk import Chunk, Proposal, SampledTokens
from runtime.model.drafters.branches import branches_of
from runtime.paged_kv.extents import Extents
from runtime.paged_kv.groups import without_copies
from runtime.paged_kv.manager import KVCacheManager
from runtime.pool import admission
from runtime.pool.chunks import drafting_of, run_of
from runtime.pool.planner import Planner
from runtime.pool.policies import make_policy
from runtime.pool.state import DRAFT, TARGET, PoolBatch, PoolState, SideSpec, Worker, share_devices
from runtime.pool.transfers import segments_of
from runtime.pool.tuning import round_seconds
from runtime.speculation.depth import best_depth
from tests.fake_model import FakeCache, expected_tokens, groups_for, random_sequences, with_room_for
from tests.support import ROOT

SIZE = 3
PAPER = ROOT / "bench/profiles/nebulasd-rtx4090.json"


class FakeWorker:
    """Three queues, as a real one has, each of which moves only when the test says."""

    def __init__(self, host, extents, state):
        self._state = state
        self.cache, self.host, self._extents = FakeCache(extents.groups), host, extents
        self.queues = {"run": deque(), True: deque(), False: deque()}
        self._last = None  # the chunks that it verified last, and their tokens

    def accept(self, command):
        if isinstance(command, PoolBatch):  # What is sent no longer changes with the planner's tables.
            work = run_of(command) if command.worker.side == TARGET else Draft(0, drafting_of(self._state, command))
            (decoder := Decoder()).feed(encode(work))
            self.queues["run"].append((command, next(decoder)))
            return
        segments = segments_of(self._state, command)
        assert sum(tokens for *_, tokens in segments) == command.tokens
        self.queues[command.to_host].append((command, segments))

    def copy(self, transfer, segments):
        self.cache.copy(segments, self.host, transfer.to_host)

    def die(self):
        """In the middle of its first write-back."""
        for transfer, segments in list(self.queues[True])[:1]:
            self.copy(transfer, segments[::-2])
        return FakeWorker(self.host, self._extents, self._state)

    def verify(self, run):
        chunks = (run.after(*self._last) if run.followers else run).chunks
        self._last = chunks, [token for chunk in chunks for token in self.cache.run(chunk).tokens]
        return SampledTokens(self._last[1])

    def _drafts(self, chunk, sampled, depth, draw):
        drafts = []
        for _ in range(depth):
            drafts.append(sampled[0] if draw.random() < 0.7 else 1)
            if len(drafts) < depth:
                others = without_copies(chunk.other_groups)
                chunk = chunk._replace(tokens=drafts[-1:], start=chunk.end, other_groups=others)
                sampled = self.cache.run(chunk).tokens
        return drafts

    def draft(self, work, draw):
        """Every guess is one of the three usual tokens, so some come true."""
        sampled = [self.cache.run(chunk).tokens for chunk in work.chunks]
        branches, copy = branches_of(work, self.cache.groups) if work.guesses else ([], [])
        self.cache.copy_blocks(copy)
        depths = [0 if work.guesses and work.guesses[index].counts else each for index, each in enumerate(work.depths)]
        proposals = [self._drafts(*each, draw) for each in zip(work.chunks, sampled, depths, strict=True)]
        for branch in branches:
            chunk = branch.before._replace(tokens=[(branch.row + branch.rank) % 3])
            proposals.append([*chunk.tokens, *self._drafts(chunk, self.cache.run(chunk).tokens, branch.depth, draw)])
        return [Proposal(tokens, [draw.random() for _ in tokens]) for tokens in proposals]


def run_shuffled(seed, monkeypatch, drafts_ahead):
    """No deadlock, starvation or leak, and every forward reads exactly its own request's KV."""
    draw, groups = random.Random(seed), groups_for(seed, monkeypatch, SIZE)
    longest = 90 if groups.have_windows else 40
    monkeypatch.setattr(admission, "RESERVED_AHEAD", (1, 256)[seed % 2])
    policy = draw.choice(
        [
            "pooled",
            "pooled",
            "pooled",
            "paired",
            "colocated",
            "runtime.pool.policies:PairedTwoCohorts",
            "examples.pool_policy:ShortestFirst",
        ]
    )
    policy = "pooled" if drafts_ahead else policy
    counts = [draw.randint(1, 3), draw.randint(1, 3)] if policy == "pooled" else [2, 2]
    residency, contexts, costs = (
        draw.random() < 0.7,
        (draw.choice((14, longest)), longest),
        CostCurve([(1, 1.0), (9, 3.0)]),
    )
    stores = [Extents(with_room_for(groups, draw.choice((14, 90))), groups) for _ in contexts]
    monkeypatch.setattr(CostModel, "restoring_pays", lambda *_: True)
    specs = [
        SideSpec(CostModel(costs, copy=costs), 1, *each, draw.randint(1, 5), 2.0, 1.0, keeps_prefixes=seed % 5 < 3)
        for each in zip(contexts, stores, strict=True)
    ]

    def new_pool():
        return KVCacheManager(with_room_for(groups, draw.choice((14, 40))), groups, residency)

    workers = [[Worker(side, index, new_pool()) for index in range(counts[side])] for side in (DRAFT, TARGET)]
    if policy == "colocated":
        share_devices(workers)
    planner = Planner(
        PoolState(specs, workers, draw.choice((5, 12, 99)), draw.randint(1, 4), residency), make_policy(policy)
    )
    hosts = ({}, {})
    fakes = {
        worker: FakeWorker(hosts[worker.side], stores[worker.side], planner.state)
        for pool in workers
        for worker in pool
    }
    arriving, finished, failure_rate = random_sequences(draw, groups, 20), [], draw.choice((0, 0.02))

    planner.state.num_guesses, followed = 5 * drafts_ahead, 0

    for now in range(20000):
        live, worker = [*planner.requests, *planner.waiting], draw.choice(list(fakes))
        pending = [(fake, kind) for fake in fakes.values() for kind, queue in fake.queues.items() if queue]
        if not (arriving or pending) and all(each.up for each in fakes):
            break
        if seed % 3 == 0 and draw.random() < 0.05:
            planner.state.depth, planner.state.probes = draw.randint(0, planner.state.max_depth), draw.randint(0, 1)
            planner.state.least_chance = draw.choice((None, 0.0, 0.3))
        if drafts_ahead and seed % 4 == 0 and draw.random() < 0.05:
            planner.state.num_guesses = draw.choice((0, 1, 9))
        if arriving and draw.random() < 0.2:
            planner.add(arriving.pop())
        elif live and draw.random() < 0.005:
            sequence = draw.choice(live)
            sequence.end(sequence.committed - sequence.prompt_len, "abort")
            planner.remove(sequence)
        elif not worker.up and draw.random() < 0.3:
            worker.up = True
        elif live and draw.random() < failure_rate:
            planner.failed(worker, now)
            fakes[worker] = fakes[worker].die()
        elif pending:
            fake, kind = draw.choice(pending)
            command, work = fake.queues[kind].popleft()
            if kind == "run" and command.worker.side == DRAFT:
                planner.drafted(command, fake.draft(work.drafting, draw), now)
            elif kind == "run":
                results = fake.verify(work).by_chunk([item.chunk for item in command.items.values()])
                advanced = planner.verified(command, results, now)
                followed += len(work.followers)
                finished += [sequence for sequence in advanced if sequence.finish_reason]
            else:
                fake.copy(command, work)
                planner.copied(command)
            if draw.random() < failure_rate:  # in the same step as its last event
                planner.failed(worker, now)
                fakes[worker] = fakes[worker].die()
        for command in planner.plan(now):
            fakes[(command if isinstance(command, PoolBatch) else command.batch).worker].accept(command)
        for each in fakes:
            assert len(each.batches) <= 2 and all(batch.rows <= planner.state.max_tokens for batch in each.computing)
            assert not (each.computing and each.shares_device_with and each.shares_device_with.computing)

    assert not (arriving or planner.requests or planner.waiting)
    assert all(each.cache.num_free == each.cache.num_blocks and not each.batches for each in fakes)
    assert all(spec.host.num_free == spec.host.num_blocks for spec in specs)
    assert finished and all(sequence.tokens == expected_tokens(sequence) for sequence in finished)
    assert not planner.state.verifying
    return Counter(followed=followed, hits=planner.stats.ahead_hits, late=planner.stats.ahead_late)


@pytest.mark.parametrize("seed", range(300))
def test_shuffled_completions_aborts_and_failures(seed, monkeypatch):
    assert not run_shuffled(seed, monkeypatch, drafts_ahead=False).total()


@pytest.mark.parametrize("first_seed", range(0, 144, 18))
def test_the_same_while_drafting_ahead(first_seed, monkeypatch):
    """Any 18 seeds in a row have each kind of cache."""
    counts = sum((run_shuffled(first_seed + each, monkeypatch, drafts_ahead=True) for each in range(18)), Counter())
    assert counts["followed"] > 0 and counts["hits"] > counts["late"] > 0


@pytest.mark.parametrize(
    ("workers", "requests", "batches", "policy", "published", "tolerance"),
    [((4, 4), 512, (128, 32), "colocated", 1109, 0.1), ((2, 2), 512, (128, 32), "paired", 1273, 0.1),
     ((2, 2), 512, (128, 32), "pooled", 2219, 0.05), ((3, 16), 2048, (512, 32), "pooled", 17408, 0.05)],
)  # fmt: skip
def test_the_simulator_gives_the_papers_rates(workers, requests, batches, policy, published, tolerance):
    outcome = Simulation(
        PoolProfile.read(PAPER), Scenario(workers, requests, batches, policy, prefill=False, window=(1, 2.5))
    ).run()
    assert outcome.rounds_per_second == pytest.approx(published, rel=tolerance)


def test_profiles_round_trip_and_are_checked(tmp_path):
    path, profile = tmp_path / "profile.json", PoolProfile.read(PAPER)
    profile.write(path)
    assert PoolProfile.read(path) == profile
    stored = json.loads(path.read_text())
    for change, cause in (
        ({"version": 3}, "format version 3"),
        ({"draft": {}}, "not a valid"),
        ({"format": "x"}, "not an outrider"),
    ):
        path.write_text(json.dumps(stored | change))
        with pytest.raises(ValueError, match=cause):
            PoolProfile.read(path)


def test_a_full_ring_holds_records_back_and_loses_none(monkeypatch):
    monkeypatch.setattr("runtime.executor.processes.mailbox.RING_BYTES", 256)
    driver = Mailbox()
    worker = Mailbox(list(map(os.dup, driver.fds)))
    sent, received = [Run(size, chunks=[Chunk(list(range(size)), 0, [])]) for size in range(0, 600, 50)], []
    for record in sent:
        driver.send(record)
    while ready := readable([driver, worker], 0):  # only doorbells move it on
        received += (worker if worker.fileno() in ready else driver).receive()
    assert [(run.ticket, run.chunks[0].tokens) for run in received] == [
        (run.ticket, run.chunks[0].tokens) for run in sent
    ]
    worker.publish(7, 8)
    assert driver.status() == (1, [7, 8, 0, 0, 0, 0, 0])


def test_a_measured_profile_needs_no_activity(tmp_path):
    side = SideProfile([(1, 0.01), (16, 0.02)], [(0, 1e-4), (1024, 1e-3)], 64)
    PoolProfile("measured", side, side).write(tmp_path / "profile.json")
    assert Simulation(PoolProfile.read(tmp_path / "profile.json"), Scenario((1, 1), 4)).run().rounds_per_second > 0


def test_the_simulator_charges_the_drivers_time():
    scenario = Scenario((3, 16), 2048, (512, 32), prefill=False, window=(1, 2.5), driver_seconds=2e-4)
    assert Simulation(PoolProfile.read(PAPER), scenario).run().rounds_per_second == pytest.approx(5000, rel=0.1)


def test_the_depth_follows_the_load_and_the_contexts():
    def spec(seconds, key_seconds):  # bound by its weights up to 256 rows
        costs = CostModel(CostCurve([(1, seconds), (256, seconds), (512, 2 * seconds)]), key_seconds)
        return SideSpec(costs, 1, 1, None, 256, 1, 1)

    def depth(requests, context, acceptance):
        specs = [spec(0.001, 1e-9), spec(0.01, 1e-7)]
        return best_depth([round_seconds(specs, (1, 2), requests, context, each) for each in range(8)], acceptance)[0]

    assert depth(8, 100, 0.7) > 2
    assert depth(2000, 10, 0.7) == depth(8, 100, 0.02) == 0
    assert depth(2000, 8000, 0.7) > 2  # Drafts share the reading of a long context.


def test_a_probe_is_not_starved_on_a_shared_device():
    simulation = Simulation(PoolProfile.read(PAPER), Scenario((1, 1), 8, policy="colocated", new_tokens=200))
    planner, longest_lead = simulation.planner, 0
    planner.state.depth, planner.state.probes = 0, 1

    def verified(*arguments, usual=planner.verified):
        nonlocal longest_lead
        lengths = [sequence.committed for sequence in planner.requests]
        longest_lead = max(longest_lead, max(lengths) - min(lengths))
        return usual(*arguments)

    planner.verified = verified
    simulation.run()
    assert planner.state.probes == 0 and longest_lead < 5
