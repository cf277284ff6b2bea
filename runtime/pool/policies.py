"""Which requests go into a worker's next batch. The planner sees to it that any choice is safe."""

import math
import pkgutil
from itertools import islice
from typing import Protocol

from runtime.pool.batching import Opportunity
from runtime.pool.state import DRAFT, TARGET, PoolRequest


class Policy(Protocol):
    """Experimental: this protocol, and the state that it exposes, may change in any release."""

    def fill(self, opportunity: Opportunity) -> None: ...


class Pooled:
    """Worker-triggered batch reconstruction: Algorithm 1."""

    def fill(self, opportunity: Opportunity) -> None:
        room = opportunity.room
        slack = opportunity.spec.slack
        # Requests whose predecessor has finished go first, oldest first, which ages those passed over. Waits within
        # one slack count as equal, so that a worker prefers the requests whose KV it holds.
        ranks = {}
        ready_now = 0
        for request in islice(opportunity.eligible, 2 * room):
            start = opportunity.start_alone(request)
            wait = start - opportunity.free_at
            if request.running:
                ranks[request] = True, start, request.arrival, start
                continue
            ranks[request] = False, request.ready_at + (wait if wait < slack else slack), request.arrival, start
            ready_now += wait == 0
            if ready_now == room:  # Later ones could do no better.
                break
        for request in sorted(ranks, key=ranks.__getitem__)[:room]:
            start = ranks[request][-1]
            due = request.ready_at + opportunity.spec.service_interval
            added = opportunity.add(request, (due if due > start else start) + slack)  # equation 7
            if not added and request.running:  # The rest would start later still.
                return


def _awaits_verification(request: PoolRequest) -> bool:
    is_being_drafted = request.running is not None and request.running.depth > 0
    return request.side == TARGET and (request.sequence.tail > 0 or is_being_drafted)


class Paired:
    """The paper's Native Distributed baseline: draft i and target i keep a cohort of requests between them.

    A cohort is drafted as one batch, once all of it has been verified. With one cohort a pair, the two
    workers strictly alternate.
    """

    cohorts_a_pair = 1
    sized_by = DRAFT  # A cohort is at most this side's batch.

    def __init__(self) -> None:
        self._cohorts: dict[int, list[list[PoolRequest]]] = {}
        self._assigned: set[PoolRequest] = set()

    def fill(self, opportunity: Opportunity) -> None:
        worker = opportunity.worker
        cohorts = self._cohorts.setdefault(worker.index, [[] for _ in range(self.cohorts_a_pair)])
        for cohort in cohorts:
            self._assigned.difference_update(request for request in cohort if request.ended)
            cohort[:] = [request for request in cohort if not request.ended]
            if worker.side == TARGET:
                self._recruit(cohort, opportunity)
        for cohort in sorted(cohorts, key=lambda cohort: min((request.ready_at for request in cohort), default=0)):
            if worker.side == DRAFT and any(map(_awaits_verification, cohort)):
                continue
            members = [request for request in cohort if request in opportunity.eligible]
            members.sort(key=lambda request: request.ready_at)
            standby = worker.standby
            holds_another_cohort = standby and standby.items and next(iter(standby.items)) not in cohort
            if not holds_another_cohort:
                for request in members[: opportunity.room]:
                    opportunity.add(request)

    def _recruit(self, cohort: list[PoolRequest], opportunity: Opportunity) -> None:
        newcomers = [request for request in opportunity.eligible if request not in self._assigned]
        requests = len(self._assigned) + len(newcomers)
        fair_share = math.ceil(requests / (opportunity.pool_size * self.cohorts_a_pair))
        size = min(opportunity.specs[self.sized_by].max_batch, fair_share)
        for request in newcomers[: max(0, size - len(cohort))]:
            cohort.append(request)
            self._assigned.add(request)


class PairedTwoCohorts(Paired):
    """One cohort is drafted while the other is verified."""

    cohorts_a_pair = 2


class Colocated(Paired):
    """Each pair shares one device, and drafts and verifies one batch in turn."""

    sized_by = TARGET


def make_policy(name: str) -> Policy:
    built_in: dict[str, type[Policy]] = {"pooled": Pooled, "paired": Paired, "colocated": Colocated}
    if name in built_in:
        return built_in[name]()
    if ":" not in name:
        raise ValueError(f"pool_policy must be {', '.join(built_in)} or module:Class, not {name!r}")
    try:
        policy = pkgutil.resolve_name(name)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load the pool policy {name}: {error}") from error
    if not callable(getattr(policy, "fill", None)):
        raise ValueError(f"the pool policy {name} has no fill method")
    return policy
