"""A process that must join its hub just after the system has removed the hub's names."""

import pytest

from pbbackend.tracking import read_metrics

HOST = """
    import subprocess
    from pbbackend.tracking import MetricsSink

    with pb.LogHub([MetricsSink("metrics.jsonl"), pb.FileSink("host.log")]):
        subprocess.run([sys.executable, *sys.argv[1:]], check=True)
"""
CHILD = """
    from pbbackend.tracking import TBWriter

    hub = os.environ["PBBACKEND_HUB"]
    for name in os.listdir("/dev/shm"):
        if name.startswith(hub):
            os.unlink(f"/dev/shm/{name}")
    if sys.argv[1] == "attach":
        pb.attach(hub)
    TBWriter().add_scalar("loss", 0.5, 1)
"""
STALE_CHILD = """
    import numpy as np
    from pbbackend.log import routing
    from pbbackend.tracking import TBWriter

    def remove_name():
        os.unlink(f"/dev/shm/{os.environ['PBBACKEND_HUB']}")

    writer = TBWriter()
    writer.add_scalar("loss", 0.5, 0)
    routing.flush_process_hub(timeout_s=None)
    remove_name()
    while "has been made again" not in open("host.log").read():
        time.sleep(0.01)
    remove_name()
    writer.add_image("picture", np.zeros((2, 2)), 1, dataformats="HW")
"""


@pytest.mark.parametrize("first_call", ["attach", "add_scalar"])
def test_it_waits_for_the_name_and_loses_no_point(box, first_call):
    box.start(HOST, box.write(CHILD, "child.py"), first_call).finish()
    assert [(point.tag, point.value) for point in read_metrics(box / "metrics.jsonl")] == [("loss", 0.5)]


def test_a_point_whose_ring_turns_out_to_be_closed_waits_for_the_name_too(box):
    assert box.start(HOST, box.write(STALE_CHILD, "child.py")).finish().stderr == ""
    assert [point.tag for point in read_metrics(box / "metrics.jsonl")] == ["loss", "picture"]


def test_a_point_waits_out_a_shortage_of_descriptors_also_after_one_that_lasted_too_long(box):
    source = """
        import resource
        from pbbackend.log import routing
        from pbbackend.tracking import TBWriter

        writer, limits = TBWriter(), resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        writer.add_scalar("loss", 0.5, 0)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        while not routing.has_hub():
            time.sleep(0.01)
        routing.rename_worker("again")
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        signal.signal(signal.SIGALRM, lambda *_: resource.setrlimit(resource.RLIMIT_NOFILE, limits))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        writer.add_scalar("loss", 0.5, 1)
    """
    assert box.start(HOST, box.write(source, "child.py")).finish().stderr.count("metrics are discarded") == 1
    assert [point.step for point in read_metrics(box / "metrics.jsonl")] == [1]


def test_points_for_a_hub_that_is_gone_are_discarded_with_one_warning_that_says_why(box):
    source = """
        from pbbackend.tracking import TBWriter
        for step in range(3):
            TBWriter().add_scalar("loss", 0.5, step)
    """
    stderr = box.start(source, env={"PBBACKEND_HUB": f"pbbackend-hub-{'0' * 16}"}).finish().stderr
    assert stderr.count("metrics are discarded") == 1
    assert "while their hub cannot be reached: pbbackend-hub-0000000000000000 does not exist" in stderr
