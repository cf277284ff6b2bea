"""A server collects garbage rarely, so its finished requests must be freed without the collector."""

import asyncio
import weakref

from runtime import AsyncLLM, SamplingParams
from runtime.garbage import no_collection
from tests.support import wait_until


def test_a_finished_request_is_freed_without_the_collector(tiny):
    async def run():
        async with AsyncLLM(tiny) as llm:
            updates = llm.stream("Once", SamplingParams(max_tokens=500, ignore_eos=True), request_id="a")
            await anext(updates)
            request = weakref.ref(llm.engine_thread.find("a"))
            await updates.aclose()
            await llm.generate("upon", SamplingParams(max_tokens=2))
            wait_until(lambda: request() is None, seconds=10)

    with no_collection():
        asyncio.run(run())
