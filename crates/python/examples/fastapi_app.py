"""On FastAPI: a request queues a job, a worker process does it, and a long poll waits for the result.

uvicorn fastapi_app:app --workers 4    # the service
python fastapi_app.py                  # a job worker; start as many as you like
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from pydantic import BaseModel

from latchwork import aio

PATH = "app.db"


class Text(BaseModel):
    text: str


class Report(BaseModel):
    words: int


class Store:
    def __init__(self, db: aio.Database[bytes, bytes]) -> None:
        self.texts = db.queue("texts", values=(Text.model_dump_json, Text.model_validate_json))
        self.reports = db.table(
            "reports", keys="int", values=(Report.model_dump_json, Report.model_validate_json)
        )


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Store]]:
    async with aio.open(PATH) as db:
        yield {"store": Store(db)}


app = FastAPI(lifespan=lifespan)


@app.post("/texts")
async def submit(text: Text, request: Request) -> int:
    store: Store = request.state.store
    return await store.texts.push(text)  # on disk when it returns


@app.get("/reports/{number}")
async def report(number: int, request: Request) -> Report | None:
    """A long poll. Any number may wait at once, with no thread for each."""
    store: Store = request.state.store
    watcher = store.reports.watch()
    while (found := await store.reports.get(number)) is None and await watcher.wait(timeout=60):
        pass
    return found


async def work() -> None:
    async with aio.open(PATH) as db:
        store = Store(db)
        while True:
            job = await store.texts.claim()
            async with db.transaction() as tx:
                await tx.table(store.reports).set(job.id, Report(words=len(job.value.text.split())))
                await job.ack(tx)


if __name__ == "__main__":
    asyncio.run(work())
