"""What keeps the event loop responsive in a crowd."""

import asyncio
import gc
import weakref
from collections import Counter

import pytest

from fedserve.runs.pacing import LoopPacer
from fedserve.runs.polls import WaitingPolls
from fedserve.server import allocator


def test_a_crowd_of_woken_polls_is_answered_in_order_and_a_few_at_a_time():
    async def scenario():
        polls, answered, passes = WaitingPolls(), {}, 0

        async def poll(client):
            await polls.wait(client, 600)
            answered[client] = passes

        clients = [f"site-{index}" for index in range(200)]
        tasks = [asyncio.create_task(poll(client)) for client in clients]
        await asyncio.sleep(0)
        polls.wake()
        while not all(task.done() for task in tasks):
            passes += 1
            await asyncio.sleep(0)
        assert list(answered) == clients
        assert max(Counter(answered.values()).values()) <= 8

    asyncio.run(scenario())


def test_cancelled_and_stalled_callers_do_not_block_the_pacer():
    async def scenario():
        pacer = LoopPacer()

        async def stall():
            await pacer.step(1000)
            await asyncio.Event().wait()

        tasks = [asyncio.create_task(stall()) for _ in range(100)]
        await asyncio.sleep(0)
        for task in tasks[::2]:
            task.cancel()
        await asyncio.wait_for(pacer.step(1000), 60)

    asyncio.run(scenario())


def test_reads_that_end_together_resume_a_few_at_a_time_with_their_results_and_errors():
    async def scenario():
        pacer, resumed, passes = LoopPacer(), [], 0
        arrivals = [asyncio.get_running_loop().create_future() for _ in range(100)]

        async def read(arrival):
            try:
                return await arrival
            finally:
                resumed.append(passes)

        async def transfer(arrival):
            return await pacer.paced(read(arrival), len(arrivals))

        tasks = [asyncio.create_task(transfer(arrival)) for arrival in arrivals]
        await asyncio.sleep(0)
        arrivals[0].set_exception(OSError())
        for index, arrival in enumerate(arrivals[1:], 1):
            arrival.set_result(index)
        await asyncio.sleep(0)
        tasks[-1].cancel()  # as it waits for its step
        while not all(task.done() for task in tasks):
            passes += 1
            await asyncio.sleep(0)
        assert isinstance(tasks[0].exception(), OSError) and tasks[-1].cancelled()
        assert [task.result() for task in tasks[1:-1]] == list(range(1, 99))
        assert len(resumed) == 100 and max(Counter(resumed).values()) <= 9

    asyncio.run(scenario())


@pytest.mark.parametrize(("seconds_per_task", "freed"), [(0, True), (3600, False)])
def test_old_cycles_are_collected_when_due_and_only_then(monkeypatch, seconds_per_task, freed):
    monkeypatch.setattr(allocator, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(allocator, "_SECONDS_PER_TASK", seconds_per_task)

    class Cycle:
        def __init__(self):
            self.me = self

    async def scenario():
        collector, cycle = asyncio.create_task(allocator.collect_garbage()), Cycle()
        gc.collect()  # moves it to the oldest generation
        reference = weakref.ref(cycle)
        del cycle
        for _ in range(3):
            await asyncio.sleep(0)
        collector.cancel()
        return reference() is None

    thresholds = gc.get_threshold()
    try:
        assert asyncio.run(scenario()) == freed
    finally:
        gc.set_threshold(*thresholds)
