"""Streams tokens from worker processes as server-sent events.

pip install fastapi uvicorn
cd examples/serving/fastapi_tokens
uvicorn app:app
curl -N 'http://127.0.0.1:8000/generate?prompt=the&tokens=30'
"""

import contextlib
import dataclasses
import json
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import StreamingResponse

import pbbackend as pb


@contextlib.asynccontextmanager
async def lifespan(app):
    async with pb.StubPool("writer.py:Writer", name="writer", stubs=2, concurrency=16, max_queue=100) as pool:
        yield {"pool": pool}


app = FastAPI(lifespan=lifespan)


@app.get("/generate")
async def generate(request: Request, prompt: str, tokens: Annotated[int, Query(ge=1, le=100_000)] = 20):
    try:
        stream = request.state.pool.astream("generate", prompt, tokens, timeout_s=30)
    except pb.PoolFull:
        raise HTTPException(503, "too many requests are waiting") from None
    return StreamingResponse(events(stream), media_type="text/event-stream")


async def events(stream):
    """A client that reads slowly holds the generator back, and one that hangs up closes it."""
    async with stream:
        try:
            async for token in stream:
                yield f"data: {json.dumps(dataclasses.asdict(token))}\n\n"
        except pb.StubError as error:  # The status has been sent already. The message, with the stub's log, stays here.
            pb.get_logger("app").error("%s", error)
            yield f"event: error\ndata: {type(error).__name__}\n\n"
        else:
            yield "event: done\ndata:\n\n"
