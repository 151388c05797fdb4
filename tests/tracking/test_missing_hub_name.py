"""A process that first needs its hub just after the system has removed the hub's names."""

import pytest

from pbbackend.tracking import read_metrics

HOST = """
    import subprocess
    from pbbackend.tracking import MetricsSink

    with pb.LogHub([MetricsSink("metrics.jsonl")]):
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


@pytest.mark.parametrize("first_call", ["attach", "add_scalar"])
def test_it_waits_for_the_name_and_loses_no_point(box, first_call):
    box.start(HOST, box.write(CHILD, "child.py"), first_call).finish()
    assert [(point.tag, point.value) for point in read_metrics(box / "metrics.jsonl")] == [("loss", 0.5)]


def test_points_for_a_hub_that_is_gone_are_discarded_with_one_warning_that_says_why(box):
    source = """
        from pbbackend.tracking import TBWriter
        for step in range(3):
            TBWriter().add_scalar("loss", 0.5, step)
    """
    stderr = box.start(source, env={"PBBACKEND_HUB": f"pbbackend-hub-{'0' * 16}"}).finish().stderr
    assert stderr.count("metrics are discarded") == 1
    assert "while their hub cannot be reached: pbbackend-hub-0000000000000000 does not exist" in stderr
