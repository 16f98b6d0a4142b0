"""A task may be cancelled at any await."""

import asyncio
import os
import random

import pytest

from latchwork import aio
from support import LONG, PATIENCE

SEEDS = [int(os.environ["LATCHWORK_SEED"])] if "LATCHWORK_SEED" in os.environ else range(100 if LONG else 2)


class CancelledAt:
    """Runs a coroutine, and cancels its task at its `count`th suspension: as that begins, or as it ends."""

    def __init__(self, coroutine, count, is_late):
        self.coroutine, self.count, self.is_late = coroutine, count, is_late

    def __await__(self):
        step, argument = self.coroutine.send, None
        while True:
            try:
                awaited = step(argument)
            except StopIteration as end:
                return end.value
            self.count -= 1
            if self.count == 0 and not self.is_late:
                asyncio.current_task().cancel()
            try:
                step, argument = self.coroutine.send, (yield awaited)
                if self.count == 0:
                    raise asyncio.CancelledError
            except asyncio.CancelledError as error:
                step, argument = self.coroutine.throw, error


async def at_every_await(rng, make):
    """Runs `make()` again and again, and cancels each run one await later, until one gets to its end."""

    async def cancelled_at(count):
        return await CancelledAt(make(), count, rng.random() < 0.5)

    for count in range(1, 1000):
        task = asyncio.create_task(cancelled_at(count))
        await asyncio.wait([task])
        if not task.cancelled():
            return task.result()
    raise AssertionError("it never ends")


async def live(path, rng):
    # Cramped, so that calls also await helpers.
    async with aio.open(path, keys="int", cache_size=512 << 10) as db:
        queue, effects = db.queue("q", values="text", max_attempts=1), db.table("effects")
        holders, pushes, received = [], iter(range(1 << 30)), []

        async def push():
            async def work(tx):
                await tx.get(rng.randrange(number + 1))
                await tx.set(number, bytes(rng.randrange(30_000)))
                await queue.push(f"{number:<{rng.randrange(30_000)}}", tx)

            number = next(pushes)
            await db.transact(work)

        async def claim():
            # With no await between the claim's end and this.
            if job := await queue.claim(0.005):
                received.append(job)

        async def hold():
            async with db.lock("l"):
                holders.append(None)
                try:
                    await asyncio.sleep(0)
                    assert len(holders) == 1
                finally:
                    holders.pop()

        async def repeat(make):
            for _ in range(25):
                await at_every_await(rng, make)

        await asyncio.gather(*map(repeat, [push, push, claim, claim, claim, hold, hold, hold]))

        async def has_settled():
            await claim()
            return len(received) == await db.count() and not await db.locks()

        async def settle():
            while not await has_settled():
                pass

        await asyncio.wait_for(settle(), PATIENCE)
        assert {job.attempts for job in received} == {1}
        for job in received:
            await effects.add(job.value.strip())
            await job.ack()

        entries, numbers = db.items(), []
        while entry := await at_every_await(rng, lambda: next_of(entries)):
            numbers.append(entry[0])
        assert dict([item async for item in effects.items()]) == {b"%d" % number: b"1" for number in numbers}
        assert len(numbers) >= 50 and next(pushes) > 100
        await db.check()


async def next_of(entries):
    return await anext(entries, None)


@pytest.mark.parametrize("seed", SEEDS)
def test_cancelling_at_every_await_loses_no_job_no_entry_and_no_lock_and_tears_no_commit(path, seed):
    asyncio.run(live(path, random.Random(seed)))
