"""A steady stream of requests, one after another on one connection."""

import contextlib
import http.client
import itertools
import threading
import time
from dataclasses import dataclass

from soakbench.plan import INPUTS

_GAP_S = 0.02


@dataclass(frozen=True, slots=True)
class Reply:
    at: float  # When it came, as in time.time().
    input_id: int
    status: int  # 0 if there was no answer in HTTP.
    body: str


def ask_steadily(port: int, over: threading.Event) -> list[Reply]:
    replies = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=180)) as connection:
        for input_id in itertools.cycle(range(INPUTS)):
            if over.wait(_GAP_S):
                break
            try:
                connection.request("GET", f"/{input_id}")
                response = connection.getresponse()
                status, body = response.status, response.read().decode()
            except (OSError, http.client.HTTPException) as error:
                status, body = 0, repr(error)
                connection.close()
            replies.append(Reply(time.time(), input_id, status, body))
    return replies
