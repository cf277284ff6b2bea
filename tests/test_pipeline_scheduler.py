"""The pipeline's scheduler and Spexis's formulas, against direct simulation."""

import random

import numpy as np
import pytest

from runtime import LLM, SamplingParams
from runtime.costs import CostCurve, CostModel
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.lookahead import HORIZON, Lookahead, expected_memory, gain, progress
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.engine.startup import check_shards
from runtime.model.chunk import EarlyDrafts, SampledTokens
from runtime.model.loading.describe import load_config
from runtime.paged_kv.manager import KVCacheManager
from runtime.pipeline.scheduler import PipelineScheduler, Results
from runtime.pipeline.selection import Selector, rows_per_tick, tokens_per_tick
from runtime.pipeline.splitting import exit_layer_for, exit_layer_of_version_1, split_layers
from runtime.sequences.sequence import Sequence
from runtime.speculation.speculator import Speculator
from tests.fake_model import FakeCache, expected_tokens, groups_for, only_attention, random_sequence, with_room_for
from tests.support import ROOT, assert_same_results, engine_of

COST = CostModel(CostCurve([(1, 1.0), (100, 10.0)]))


def tick(pipeline, launch, results, may_plan_ahead=True):
    """As the engine's step. `launch` gets each run with all its chunks, and `results` gives the tick's."""
    ahead = pipeline.prepare() and may_plan_ahead
    run = pipeline.plan(ahead=True) if ahead else None
    settle = pipeline.settle(ended := results(pipeline.batches[0].run, pipeline.batches[-1].run))
    advanced = pipeline.end_tick(ended)
    if run := run if ahead else pipeline.plan(ahead=False):
        assert (settle is None) == (not run.placeholders)
        launch(run, [*run.chunks, *(settle.chunks(run.placeholders) if settle else ())])
    pipeline.begin_tick()
    return advanced


@pytest.mark.parametrize("seed", range(300))
def test_every_stage_reads_the_right_kv(seed, monkeypatch):
    """Through rejections, dropped drafts, rounds of lookup, preemption, aborts, failures and the prefix cache."""
    draw, groups = random.Random(seed), groups_for(seed, monkeypatch)
    stages, pool = draw.randint(2, 4), KVCacheManager(with_room_for(groups, draw.randint(12, 30)), groups)
    lookahead = Lookahead(stages, COST) if draw.random() < 0.3 else None
    scheduler = Scheduler(pool, draw.randint(1, 6), draw.randint(1, 20), EngineStats(), lookahead)
    selector = draw.choice([None, None, Selector(stages, 0.0), Selector(stages, 0.4), Selector(stages, None, COST)])
    speculator = scheduler.speculator if selector is None and seed % 2 else None
    pipeline = PipelineScheduler(scheduler, stages, selector)
    cache, drawn, placeholders = FakeCache(groups), {}, 0  # every stage does the same work in the same order
    arriving, finished = [random_sequence(draw, groups) for _ in range(20)], []

    def launch(run, chunks):
        nonlocal placeholders
        placeholders += len(run.placeholders)
        assert sum(len(chunk.tokens) for chunk in chunks) <= scheduler.max_tokens
        drawn[run.ticket] = [token for chunk in chunks for token in cache.run(chunk).tokens]

    def results(first, last):
        drafts = [token if draw.random() < 0.7 else 1 for token in drawn[first.ticket]] if first else []
        return Results(
            EarlyDrafts(drafts, [-draw.random() for _ in drafts]), SampledTokens(drawn[last.ticket] if last else [])
        )

    for _ in range(10000):
        if arriving and draw.random() < 0.3:
            scheduler.add(arriving.pop())
        if (live := [*scheduler.running, *scheduler.waiting]) and draw.random() < 0.01:
            scheduler.remove(draw.choice(live))
        if draw.random() < 0.005:
            pipeline.preempt_all()
            cache.slots.clear()
        if speculator and draw.random() < 0.1:
            speculator.depth = draw.choice([0, 0, 3])
        advanced = tick(pipeline, launch, results, may_plan_ahead=draw.random() < 0.9)
        finished += [sequence for sequence in advanced if sequence.finish_reason]
        if not (arriving or scheduler.running or scheduler.waiting):
            break
    assert not (arriving or scheduler.running or scheduler.waiting) and pool.num_free == pool.num_blocks
    assert finished and all(sequence.tokens == expected_tokens(sequence) for sequence in finished)
    assert placeholders or speculator


def run_with_zeros(pipeline, ticks, accuracy=0.0, arrivals=()):
    """The model always draws 0. Returns each batch's chunks."""
    batches, by_ticket = [], {}

    def launch(run, chunks):
        batches.append(chunks)
        by_ticket[run.ticket] = sum(chunk.sampled for chunk in chunks)

    def results(first, last):
        drafts = [int(random.random() >= accuracy) for _ in range(by_ticket[first.ticket] if first else 0)]
        return Results(
            EarlyDrafts(drafts, [0.0] * len(drafts)), SampledTokens([0] * (by_ticket[last.ticket] if last else 0))
        )

    for number in range(ticks):
        if number in arrivals:
            pipeline.scheduler.add(arrivals[number])
        tick(pipeline, launch, results)
        assert all(each.tail <= len(pipeline.batches) for each in pipeline.scheduler.running)  # the only extra KV
    return batches


def test_a_prompt_is_spread_level_over_the_stages():
    scheduler = Scheduler(KVCacheManager(200, only_attention(16)), 8, 2048, EngineStats())
    pipeline = PipelineScheduler(scheduler, 4, None)
    for token in range(4):
        scheduler.add(Sequence([token], 99))
    batches = run_with_zeros(pipeline, 14, arrivals={8: Sequence([9] * 1000, 1001)})
    assert [sum(len(chunk.tokens) for chunk in chunks) for chunks in batches[8:]] == [251] * 4 + [1] * 2


class CoinToss(Selector):
    """Drops drafts independently, as the formulas assume."""

    def keeps(self, confidence):
        return random.random() >= self.drop


@pytest.mark.parametrize(
    ("stages", "accuracy", "drop"), [(2, 0.785, 0), (4, 0.634, 0), (4, 0.7, 0.3), (3, 0.3, 0.5), (3, 0, 1)]
)
def test_equations_2_to_4(stages, accuracy, drop):
    random.seed(0)
    batch, ticks, pool = 24, 1500, KVCacheManager(24 * 100, only_attention(16), prefix_caching=False)
    scheduler = Scheduler(pool, batch, 999, EngineStats(), speculator=Speculator(looks_up=False))
    pipeline = PipelineScheduler(scheduler, stages, CoinToss(stages, drop))
    sequences = [Sequence([0], 9999) for _ in range(batch)]
    for sequence in sequences:
        scheduler.add(sequence)
    rows = sum(map(len, run_with_zeros(pipeline, ticks, accuracy)))
    measured = sum(sequence.committed - 1 for sequence in sequences) / ticks
    assert measured == pytest.approx(tokens_per_tick(batch, stages, accuracy, drop), rel=0.02)
    assert rows / ticks == pytest.approx(rows_per_tick(batch, stages, accuracy, drop), rel=0.02)
    # The paper's equations 3 and 4 are exact with no dropping, and otherwise near.
    equation_3 = batch / (1 + drop * (stages - 1))
    equation_4 = drop * equation_3 + (1 - drop) * equation_3 / (stages - accuracy * (stages - 1))
    assert rows / ticks == pytest.approx(equation_3, rel=0.2 if drop else 0.02)
    assert measured == pytest.approx(equation_4, rel=0.15 if drop else 0.02)


def test_the_selector_drops_its_share_and_tunes_it():
    draw, fixed = random.Random(0), Selector(2, 0.3)
    confidences = (draw.random() for _ in range(5000))
    assert sum((not fixed.keeps(each), fixed.rank([each]))[0] for each in confidences) == pytest.approx(1500, rel=0.05)
    free_rows = Selector(2, None, CostModel(CostCurve([(1, 1.0)])))
    costly_rows = Selector(2, None, CostModel(CostCurve([(1, 2.0), (100, 101.0)])))
    for selector in (free_rows, costly_rows):
        for _ in range(1000):
            confidence = draw.random()
            selector.observe(confidence, draw.random() < confidence, True, 32)
    assert free_rows.drop == 0 and costly_rows.drop >= 0.5


@pytest.mark.parametrize(("row_seconds", "context", "drops"), [(0.004, 0, False), (0, 10, False), (0, 8000, True)])
def test_dropping_needs_a_clear_gain_which_long_contexts_give(row_seconds, context, drops):
    draw = random.Random(0)
    selector = Selector(2, None, CostModel(CostCurve([(0, 1.0), (1, 1 + row_seconds)]), key_seconds=1e-5))
    ratios = set()
    for _ in range(4000):
        confidence = draw.random()
        selector.observe(confidence, draw.random() < confidence, True, 32, context)
        ratios.add(selector.drop)
    assert (ratios != {0}) == drops


@pytest.mark.parametrize(
    ("stages", "theta", "tokens"), [(2, 0.785, 52.7), (2, 0.596, 45.5), (4, 0.634, 30.5), (1, 1.0, 64), (3, 0.0, 21)]
)
def test_the_memory_estimate_against_monte_carlo(stages, theta, tokens):
    assert progress(stages, theta).sum(1) == pytest.approx(1)
    assert progress(stages, theta)[-1] @ np.arange(HORIZON + 1) == pytest.approx(tokens, rel=0.01)
    draw, runs = np.random.default_rng(0), 10000
    requests = [(100, 500, 0, 0.0), (40, 10, 0, 0.0), (200, 300, 16, 0.8), (70, 30, 8, 0.7)]
    simulated = np.zeros(HORIZON + 1)
    for length, limit, bound, precision in requests:
        arrivals = np.where(draw.random((runs, HORIZON)) < theta, 1, stages).cumsum(1)
        made = (arrivals[:, :, None] <= np.arange(HORIZON + 1)).sum(1)
        ends_after = np.where(draw.random((runs, 1)) < precision, bound, limit)
        simulated += np.where(made < ends_after, length + made, 0).mean(0)
    assert expected_memory(requests, stages, theta) == pytest.approx(simulated, rel=0.02)


@pytest.mark.parametrize(("evictions", "delay"), [([(10, 5)], 20), ([(5, 3), (20, 9)], 4), ([(30, 1)], 60)])
def test_the_gain_against_a_tick_by_tick_count(evictions, delay):
    interval, batch, prefill_ratio = 64, 6, 3.0

    def throughput(admitted_at, evictions):
        tokens = seconds = 0
        for tick in range(interval):
            tokens += batch + (tick >= admitted_at) - sum(start <= tick < start + wait for start, wait in evictions)
            seconds += (
                prefill_ratio if tick == admitted_at or any(tick == start + wait for start, wait in evictions) else 1
            )
        return tokens / seconds

    expected = throughput(delay, []) / throughput(0, evictions)
    assert gain(
        interval, batch, prefill_ratio, len(evictions), sum(wait for _, wait in evictions), delay
    ) == pytest.approx(expected)


def test_lookahead_avoids_recomputation_and_delays_nothing_when_memory_is_ample(tiny):
    draw = random.Random(0)
    prompts = [{"prompt_token_ids": draw.choices(range(256), k=30)} for _ in range(30)]
    params = [SamplingParams(seed=index, max_tokens=draw.randint(20, 70)) for index in range(30)]
    outcomes = {}
    for lookahead, capacity in (("off", 400), ("on", 400), ("on", 9000)):
        with LLM(tiny, kv_cache_tokens=capacity, block_size=4, lookahead=lookahead, enable_prefix_caching=False) as llm:
            policy = engine_of(llm).scheduler.lookahead
            if policy:
                policy.costs = COST
            outcomes[lookahead, capacity] = (
                llm.generate(prompts, params),
                llm.stats()["recomputed_tokens"],
                policy and policy.delays,
            )
    (eager, eager_recomputed, _), (careful, recomputed, delays), (_, _, ample_delays) = outcomes.values()
    assert_same_results(careful, eager)
    assert recomputed <= eager_recomputed / 2 and delays > 0 and ample_delays == 0


def test_layers_split_to_balance_the_heads():
    config = load_config(str(ROOT / "bench/models/qwen3-0.6b"))  # its head costs as much as 10 layers
    assert [len(each) for each in split_layers(config, 2)] == [19, 9]
    assert [len(each) for each in split_layers(config, 3, drafting=True)] == [10, 14, 4]
    assert exit_layer_of_version_1(config, 3) == 6
    assert split_layers(config, 2, drafting=True, first=20) == [range(20), range(20, 28)]
    level = load_config(str(ROOT / "bench/models/qwen3-8b"), load_format="dummy")
    assert (split_layers(level, 2, drafting=True)[0].stop, exit_layer_for(level, 2)) == (19, 18)
    with pytest.raises(ValueError, match="too few"):
        split_layers(config, 29)
    with pytest.raises(ValueError, match="does not divide the attention heads"):
        check_shards(config, 3)
