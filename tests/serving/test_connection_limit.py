"""The limit on HTTP connections, when several arrive in one turn of the event loop."""

import asyncio
import logging
import socket
from types import SimpleNamespace

from pbbackend.serving.frontends.http.listener import Listener
from support.serving import WAIT_S


def test_a_refused_connection_makes_no_room_for_the_next():
    async def burst():
        loop, held = asyncio.get_running_loop(), asyncio.Queue()
        service = SimpleNamespace(log=logging.getLogger(__name__))
        api = SimpleNamespace(handle=held.put_nowait, service=service, limits=SimpleNamespace(timeout_s=WAIT_S))
        listener, bound = Listener(api, max_connections=1), socket.create_server(("127.0.0.1", 0))
        await listener.start(bound)
        clients = [socket.create_connection(bound.getsockname())]
        try:
            clients[0].sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
            await held.get()
            clients += [socket.create_connection(bound.getsockname()) for _ in range(4)]
            for client in clients:
                client.setblocking(False)
            return [await loop.sock_recv(client, 12) for client in clients[1:]]
        finally:
            await listener.close(timeout_s=0)
            for client in clients:
                client.close()

    assert asyncio.run(asyncio.wait_for(burst(), WAIT_S)) == [b"HTTP/1.1 503"] * 4
