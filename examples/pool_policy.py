"""A pool policy of your own: shortest remaining output first.

python -m bench.simulate --policies pooled examples.pool_policy:ShortestFirst
python -m runtime.generate ... --draft-workers 2 --target-workers 2 --pool-policy examples.pool_policy:ShortestFirst
"""

import heapq

from runtime.pool.policies import Opportunity


class ShortestFirst:
    def fill(self, opportunity: Opportunity) -> None:
        for request in heapq.nsmallest(opportunity.room, opportunity.eligible, key=lambda each: each.sequence.room):
            opportunity.add(request, opportunity.start_alone(request) + opportunity.spec.slack)
