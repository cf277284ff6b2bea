import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from unittest import mock

import pytest

from runtime import LLM, AsyncLLM, EngineError, SamplingParams
from runtime.api.request import Request, Sample
from tests.support import assert_same_results, engine_of, frontend_of, mixed_workload, run_python

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


def run_with(model, scenario, **options):
    async def main():
        async with AsyncLLM(model, **options) as engine:
            return await scenario(engine)

    return asyncio.run(main())


async def tokens_of(updates):
    return [token async for update in updates for token in update.outputs[0].token_ids]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("mode", ["plain", "speculative", "pool", "pipeline"])
def test_every_mode_gives_the_plain_results(mode, tiny, tiny_draft, plain_results):
    options = {
        "plain": {},
        "speculative": {"draft_model": tiny_draft, "num_speculative_tokens": 3},
        "pool": {"draft_model": tiny_draft, "draft_workers": 1, "target_workers": 1},
        "pipeline": {"pipeline_parallel_size": 2},
    }[mode]
    results = run_with(tiny, lambda engine: asyncio.gather(*map(engine.generate, *mixed_workload())), **options)
    assert_same_results(results, plain_results)


def test_updates_add_up_to_the_result(tiny, plain_results):
    async def scenario(engine):
        for prompt, params, expected in zip(*mixed_workload(), plain_results, strict=True):
            updates = [update async for update in engine.stream(prompt, params)]
            assert [update.finished for update in updates] == [False] * (len(updates) - 1) + [True]
            for index, output in enumerate(expected.outputs):
                assert "".join(update.outputs[index].text for update in updates) == output.text
                assert [token for update in updates for token in update.outputs[index].token_ids] == output.token_ids

    run_with(tiny, scenario)


def test_200_streams_with_a_third_cancelled(tiny, llm):
    draw = random.Random(0)
    prompts = [{"prompt_token_ids": draw.choices(range(256), k=draw.randint(1, 40))} for _ in range(200)]
    params = [SamplingParams(seed=index, max_tokens=20, ignore_eos=True) for index in range(200)]
    cancel_after = {index: draw.randrange(12) for index in draw.sample(range(200), 67)}

    async def read(engine, index):
        tokens = []
        async for update in engine.stream(prompts[index], ENDLESS if index in cancel_after else params[index]):
            tokens += update.outputs[0].token_ids
            if len(tokens) >= cancel_after.get(index, 1000):
                asyncio.current_task().cancel()
        return tokens

    async def scenario(engine):
        tasks = [asyncio.create_task(read(engine, index)) for index in range(200)]
        await asyncio.sleep(0)
        for index in (index for index, tokens in cancel_after.items() if tokens == 0):
            tasks[index].cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        await until(lambda: not len(engine.engine_thread))
        pool = engine_of(engine).scheduler.cache
        assert pool.num_free == pool.num_blocks
        assert engine.stats()["generated_tokens"] < 133 * 20 + 67 * 200  # the cancelled ones did not run on
        return outcomes

    outcomes = run_with(tiny, scenario, kv_cache_tokens=2048)
    for index, (outcome, expected) in enumerate(zip(outcomes, llm.generate(prompts, params), strict=True)):
        if index in cancel_after:
            assert isinstance(outcome, asyncio.CancelledError)
        else:
            assert outcome == expected.outputs[0].token_ids


def test_a_slow_reader_stalls_nobody(tiny):
    params = SamplingParams(seed=1, max_tokens=60, ignore_eos=True)

    async def scenario(engine):
        slow = engine.stream("a", params)
        first = await anext(slow)
        prompt = await tokens_of(engine.stream("a", params))
        assert engine.stats()["requests"] == 2  # the unread one has finished too
        assert first.outputs[0].token_ids + await tokens_of(slow) == prompt

    run_with(tiny, scenario)


@pytest.mark.parametrize("early", [True, False], ids=["while tokenising", "while running"])
def test_abort_gives_a_last_update(tiny, early):
    async def scenario(engine):
        task = asyncio.create_task(engine.generate("a", ENDLESS, request_id="a"))
        await (asyncio.sleep(0) if early else until(lambda: frontend_of(engine).busy))
        await engine.abort("a")
        await engine.abort("unknown")
        assert (await task).outputs[0].finish_reason == "abort"
        assert (await engine.generate("a", SamplingParams(max_tokens=1), request_id="a")).finished

    run_with(tiny, scenario)


def test_bad_input_leaves_the_engine_usable(tiny):
    async def scenario(engine):
        with pytest.raises(ValueError, match="empty"):
            await engine.generate_many(["fine", ""])
        with pytest.raises(ValueError, match="must be a list"):
            await engine.generate_many("fine")
        assert not len(engine.engine_thread)
        async with aclosing(engine.stream("a", ENDLESS, "taken")) as updates:
            await anext(updates)
            with pytest.raises(ValueError, match="already in use"):
                await engine.generate("b", request_id="taken")
        results = await engine.generate_many(["a", "b"], SamplingParams(max_tokens=2))
        assert [result.prompt for result in results] == ["a", "b"]

    run_with(tiny, scenario)
    with pytest.raises(ValueError, match="missing"):
        AsyncLLM(tiny / "missing")


def test_every_waiter_gets_the_engines_failure(tiny):
    entered, fail = threading.Event(), threading.Event()

    def broken_step():
        entered.set()
        fail.wait()
        raise RuntimeError("the device is gone")

    async def scenario(engine):
        engine_of(engine).step = broken_step
        waiters = asyncio.gather(
            *(engine.generate("a") for _ in range(5)),
            *(tokens_of(engine.stream("a")) for _ in range(5)),
            return_exceptions=True,
        )
        await until(lambda: entered.is_set() and len(engine.engine_thread) == 10)  # the loop runs while a step is stuck
        fail.set()
        for error in [*await waiters, engine.failure]:
            assert isinstance(error, EngineError) and "the device is gone" in str(error)
        with pytest.raises(EngineError, match="the device is gone"):
            await engine.generate("a")

    run_with(tiny, scenario)


def test_closing_fails_what_is_unfinished(tiny):
    async def scenario(engine):
        updates = engine.stream("a", ENDLESS)
        await anext(updates)
        await engine.close()
        with pytest.raises(EngineError, match="closed"):
            await tokens_of(updates)

    run_with(tiny, scenario)


def test_the_library_is_quiet_and_may_be_left_open(tiny):
    script = f"""
import asyncio, signal
from runtime import AsyncLLM, SamplingParams
handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
before = handlers()
llm = AsyncLLM({str(tiny)!r})
updates = llm.stream("a", SamplingParams(n=32, max_tokens=None, ignore_eos=True))
asyncio.new_event_loop().run_until_complete(anext(updates))
assert handlers() == before
"""
    done = run_python("-c", script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_async_example(tiny, llm):
    done = run_python("-m", "examples.async_streams", tiny)
    expected = llm.generate("Once upon a time", SamplingParams(temperature=0, max_tokens=24))[0].outputs[0].text
    assert f"'Once upon a time' -> {expected!r}" in done.stdout, done.stderr


def test_the_step_loop_example(tiny):
    done = run_python("-m", "examples.step_loop", tiny)
    assert [line.partition(":")[0] for line in done.stdout.splitlines()] == ["short (length)", "long (abort)"]


def test_threads_can_share_a_blocking_llm(llm):
    params = SamplingParams(temperature=0, max_tokens=20)
    prompts = ["Once", "upon", "a", "time"]
    with ThreadPoolExecutor(len(prompts)) as threads:
        results = list(threads.map(lambda prompt: llm.generate(prompt, params)[0], prompts))
    assert_same_results(results, llm.generate(prompts, params))


def test_a_caller_hears_of_a_failure_in_making_its_output(tiny):
    async def scenario(engine):
        with mock.patch.object(Request, "output", side_effect=RuntimeError("gone")), pytest.raises(EngineError):
            await asyncio.wait_for(engine.generate("a", SamplingParams(max_tokens=1)), 60)

    run_with(tiny, scenario)


def test_every_call_after_a_failure_names_it(tiny):
    with LLM(tiny) as llm, mock.patch.object(type(engine_of(llm)), "step", side_effect=RuntimeError("gone")):
        for _ in range(2):
            with pytest.raises(EngineError, match="gone"):
                llm.generate("a")


def test_an_interrupt_outside_the_model_closes_the_engine_too(tiny):
    with LLM(tiny) as llm:
        with mock.patch.object(Sample, "catch_up", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            llm.generate("a")
        with pytest.raises(EngineError, match="KeyboardInterrupt"):
            llm.generate("a")
