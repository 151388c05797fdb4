"""Ray's driver is a stub that must outlive Ctrl-C, since it alone can stop the nodes and fetch their last records."""

import threading

import pbbackend as pb
from pbbackend.pool.channel import Channel
from pbbackend.pool.managed import ManagedPool
from support.pools import WORKER


def test_ctrl_c_finds_the_main_thread_in_no_half_sent_call(monkeypatch, tmp_path):
    send = Channel.send

    def interrupted_send(channel, *args):
        send(channel, *args)
        if threading.current_thread() is threading.main_thread():
            raise InterruptedError

    with (
        pb.LogHub([], export=False) as hub,
        ManagedPool(WORKER, stubs=1, hub=hub, args={"folder": str(tmp_path)}) as pool,
    ):
        pid = pool.call("pid")
        with monkeypatch.context() as patch:
            patch.setattr(Channel, "send", interrupted_send)
            assert pool.begin("pid").result() == pid
