"""An ASGI app that logs with plain `logging`. Each worker starts its own pool, after gunicorn has forked it."""

import contextlib
import logging

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import pbbackend as pb

log = logging.getLogger("app")


@contextlib.asynccontextmanager
async def lifespan(app):
    async with pb.StubPool("ranker.py:Ranker", name="ranker", stubs=1) as pool:
        yield {"pool": pool}


async def rank(request):
    word = request.path_params["word"]
    with pb.context(word=word):
        log.info("ranking")
        return JSONResponse(await request.state.pool.acall("rank", word, timeout_s=30))


app = Starlette(routes=[Route("/rank/{word}", rank)], lifespan=lifespan)
