"""`auto`, on made-up clocks."""

import itertools
import random

import pytest

from runtime.costs import CostCurve, CostModel
from runtime.engine.measuring import measure_rows
from runtime.executor.commands import Ran
from runtime.speculation.depth import DepthController

TARGET, DRAFT = [(1, 0.1), (4, 0.1), (6, 0.11), (8, 0.15), (16, 0.25)], [(1, 0.01), (6, 0.01), (12, 0.02)]


def new_controller():
    return DepthController(7, CostModel(CostCurve(TARGET)), CostModel(CostCurve(DRAFT)))


def run_rounds(controller, count, acceptance, batch=1, target_slowed=1, draft_slowed=1, seed=0):
    """The speed-up over plain decoding on that machine."""
    target, draft, draw = CostCurve(TARGET), CostCurve(DRAFT), random.Random(seed)
    seconds = tokens = 0
    for _ in range(count):
        choice = controller.probe(controller.choose(batch), backlog=0)
        depth, drafting = choice.depth, choice.probing or batch
        step, rows = draft(drafting) * draft_slowed * draw.uniform(0.9, 1.1), batch + drafting * depth
        if depth:
            controller.observe_drafting(drafting, step)
        if choice.probing:
            controller.pay_for_probe(choice, depth * step)
        for _ in range(drafting):
            accepted = next((index for index in range(depth) if draw.random() > acceptance), depth)
            controller.observe_acceptance(accepted, min(accepted + 1, depth))
            tokens += accepted
        forward = target(rows) * target_slowed * draw.uniform(0.9, 1.1)
        controller.target.observe(rows, forward)
        seconds, tokens = seconds + forward + depth * step, tokens + batch
    return tokens / seconds / (batch / target(batch) / target_slowed)


def test_the_depth_follows_the_acceptance():
    controller = new_controller()
    assert run_rounds(controller, 200, acceptance=0.8) > 2
    run_rounds(controller, 300, acceptance=0)
    assert run_rounds(controller, 2000, acceptance=0) > 0.97
    run_rounds(controller, 200, acceptance=0.8)  # the draft has become good, and only probes can tell
    assert run_rounds(controller, 200, acceptance=0.8) > 2


@pytest.mark.parametrize("batch", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("acceptance", [0.3, 0.7])
def test_no_batch_loses(batch, acceptance):
    assert run_rounds(new_controller(), 1000, acceptance, batch) > 0.97


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("target_slowed", "draft_slowed"), [(3, 3), (2, 30), (5, 1), (1, 20)])
def test_it_recovers_from_a_busy_spell(seed, target_slowed, draft_slowed):
    """A drafter's short kernels wait for a descheduled thread as long as the target's long ones do."""
    controller = new_controller()
    before = run_rounds(controller, 500, 0.75, seed=seed)
    run_rounds(controller, 300 + seed, 0.75, target_slowed=target_slowed, draft_slowed=draft_slowed, seed=seed)
    run_rounds(controller, 150, 0.75, seed=seed)
    assert run_rounds(controller, 500, 0.75, seed=seed) > 0.93 * before


@pytest.mark.parametrize("seed", range(5))
def test_it_recovers_from_a_busy_start(seed):
    bent = [(rows, seconds * (1 if rows == 1 else 4)) for rows, seconds in TARGET]
    controller = DepthController(7, CostModel(CostCurve(bent)), CostModel(CostCurve(DRAFT)))
    run_rounds(controller, 600, 0.75, seed=seed)
    assert run_rounds(controller, 500, 0.75, seed=seed) > 0.9 * run_rounds(new_controller(), 500, 0.75, seed=seed)


def test_a_draft_is_verified_if_its_chance_pays_for_its_row():
    controller = new_controller()
    assert controller.worth_a_row([0.9, 0.5, 0.3, 0.2, 0.15, 0.1, 0.05], rows=1, token_seconds=0.05) == 5
    assert controller.worth_a_row([0.9, 0.5, 0.3, 0.2], rows=16, token_seconds=0.02) == 1
    assert controller.worth_a_row([], rows=1, token_seconds=0.05) == 0


def test_only_a_likely_tail_is_drafted_on():
    controller = new_controller()
    assert controller.worth_a_forward([0.9], rows=2, token_seconds=0.05) == 1
    assert controller.worth_a_forward([0.1], rows=2, token_seconds=0.05) == 0
    assert controller.worth_a_forward([0.95, 0.9, 0.01], rows=6, token_seconds=0.05) == 2


def test_a_cost_curve_learns():
    curve = CostCurve([(1, 1.0), (4, 1.0)])
    for _ in range(100):
        curve.observe(1, 1.0)
        curve.observe(16, 3.0)
    assert curve(1) == pytest.approx(1, rel=0.05) and curve(16) == pytest.approx(3, rel=0.05)


def test_a_cost_model_learns_what_rows_and_contexts_each_take():
    truth, costs = CostModel(CostCurve(TARGET), 2e-5), CostModel(CostCurve(TARGET), 0.5e-5)
    for keys in [100, 20_000] * 200:
        costs.observe(4, truth.forward(4, keys), keys)
    assert [costs.forward(4, keys) for keys in (100, 20_000)] == pytest.approx([0.102, 0.5], rel=0.05)


def test_a_stall_at_start_up_leaves_no_mark():
    truth, calls = CostCurve([*TARGET, (64, 1.0)]), itertools.count()

    class StallingExecutor:
        stages = 1

        def submit(self, profile_run):
            self.seconds = truth(profile_run.rows) * (5 if next(calls) in (2, 3, 4, 12) else 1)

        def collect(self):
            return [Ran(0, 0, 0.0, self.seconds, self.seconds)]

    measured = measure_rows(StallingExecutor(), most_rows=2048)
    assert measured.seconds == pytest.approx([truth(rows) for rows in measured.sizes], rel=0.06)
