"""Each scenario is a shell script with a /dev/shm of its own, so it sees no other hub on the machine."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pbbackend._util.machine import Allowance, ControlGroups

HOST = """
import multiprocessing, os, signal, subprocess, sys
import pbbackend as pb

def write(has_logged):
    pb.get_logger().info("here")
    has_logged.set()
    signal.pause()

with pb.LogHub([pb.FileSink("run.log")]) as hub:
    print("started", hub.name, os.getpid(), flush=True)
    if sys.argv[1] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    context = multiprocessing.get_context("fork")
    for _ in range(2):
        has_logged = context.Event()
        context.Process(target=write, args=(has_logged,), daemon=True).start()
        has_logged.wait()
    status = subprocess.run(sys.argv[1], shell=True).returncode
sys.exit(status)
"""
OTHER_LAYOUT = "printf '\\377' | dd of=$(ls /dev/shm/pbbackend-hub-* | head -1) bs=1 seek=12 conv=notrunc status=none"


@pytest.fixture
def shell(tmp_path):
    if subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "shm", "/dev/shm"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "host.py").write_text(HOST)
    (tmp_path / "other_layout.sh").write_text(OTHER_LAYOUT)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def shell(script, *, mount="size=1g"):
        command = ["unshare", "-rm", "sh", "-c", f"mount -t tmpfs -o {mount} shm /dev/shm || exit 99; {script}"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return shell


def test_a_healthy_machine_needs_no_action(shell):
    done = shell("pbbackend doctor")
    assert (done.returncode, done.stderr) == (0, "")
    for part in ("/dev/shm: 1.0 GiB", "CPUs:", "descriptors:", "processes:", "memory", "Nothing needs action."):
        assert part in done.stdout


def test_a_live_hub_is_listed_and_is_no_problem(shell, tmp_path):
    done = shell("python host.py 'pbbackend doctor'")
    _, name, pid = done.stdout.split()[:3]
    assert done.returncode == 0
    assert f"{name}: pid {pid}, 3 writers, writes {tmp_path / 'run.log'}" in done.stdout


def test_a_dead_hub_is_a_problem_until_its_remedy_is_run(shell):
    done = shell("python host.py die; pbbackend doctor; echo status $?; pbbackend recover; pbbackend doctor")
    before, after = done.stdout.split("status 1\n")
    assert re.search(r"PROBLEM: pbbackend-hub-\w+: the hub of pid \d+ died.*\n +remedy: `pbbackend recover`", before)
    assert (done.returncode, "PROBLEM" in after) == (0, False)


def test_nothing_is_changed(shell):
    state = "cksum /dev/shm/* run.log"
    assert shell(f"python host.py die; {state} > before; pbbackend doctor; {state} | cmp - before").returncode == 0


@pytest.mark.parametrize(
    "leave",
    [
        "python -c 'import os, pbbackend.ipc as ipc; kept = ipc.Lock(); os._exit(0)'",
        "python host.py die; rm $(ls /dev/shm/pbbackend-hub-* | head -1)",
        "touch /dev/shm/pbbackend-hub-0123456789abcdef",
    ],
    ids=["a lock", "rings without their hub", "half a hub"],
)
def test_other_leftovers_are_sent_to_recover(shell, leave):
    done = shell(f"{leave}; pbbackend doctor; pbbackend recover; pbbackend doctor")
    assert done.stdout.count("remedy: `pbbackend recover` frees it\n") == 1
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        ("sh other_layout.sh", "another layout version"),
        ("truncate -s 100 $(ls /dev/shm/pbbackend-hub-* | head -1)", "damaged"),
    ],
)
def test_what_recover_cannot_read_comes_with_a_command_that_removes_it(shell, spoil, said):
    remedy = "pbbackend doctor | tee report | grep -o 'rm /dev/shm/.*' | sh"
    done = shell(f"python host.py die; {spoil}; {remedy}; cat report; pbbackend doctor")
    assert re.search(f"PROBLEM: .*{said}", done.stdout)
    assert done.returncode == 0


def test_a_live_hub_of_another_layout_is_no_problem(shell):
    done = shell("python host.py 'sh other_layout.sh; pbbackend doctor'")
    assert (done.returncode, "layout version 255" in done.stdout) == (0, True)


FILL = """
import pbbackend as pb
from pbbackend.log._route import open_connection
with pb.LogHub([]) as hub:
    connections = []
    try:
        while True:
            connections.append(open_connection(hub.name))
    except pb.Error:
        print("fitted", len(connections) + 1)
"""


def test_as_many_writers_fit_as_it_says(shell, tmp_path):
    (tmp_path / "fill.py").write_text(FILL)
    said, fitted = re.findall(
        r"(?:room for|fitted) (\d+)", shell("pbbackend doctor; python fill.py", mount="size=8m").stdout
    )
    assert said == fitted


@pytest.mark.parametrize(
    ("mount", "before", "remedy"),
    [("size=1m", "", "--shm-size=64m"), ("ro", "", "mount -t tmpfs"), ("size=1g", "ulimit -n 32;", "ulimit -n 4096")],
)
def test_a_tight_limit_comes_with_its_remedy(shell, mount, before, remedy):
    done = shell(f"{before} taskset -c {min(os.sched_getaffinity(0))} pbbackend doctor", mount=mount)
    assert (done.returncode, done.stderr) == (1, "")
    assert remedy in done.stdout
    assert "1 problem found." in done.stdout


def test_torch_is_not_loaded(shell):
    done = shell("PYTHONPROFILEIMPORTTIME=1 pbbackend doctor")
    assert done.returncode == 0
    assert "torch" not in done.stderr.split()


CGROUP_V2 = {
    "membership": "0::/pod/job\n",
    "pod/memory.max": "1000",
    "pod/memory.current": "900",
    "pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    "pod/job/memory.max": "max",
    "pod/job/pids.max": "50",
    "pod/job/pids.current": "8",
    "pod/job/cpu.max": "150000 100000",
    "pod/cpu.max": "max 100000",
}
CGROUP_V1 = {
    "membership": "4:memory:/job\n3:cpu,cpuacct:/job\n2:pids:/not/mounted/here\n0::/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "900",
    "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
    "pids/pids.max": "50",
    "pids/pids.current": "8",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/job/cpu.cfs_quota_us": "150000",
    "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [CGROUP_V1, CGROUP_V2], ids=["v1", "v2"])
def test_the_tightest_cgroup_limit_is_found(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    groups = ControlGroups(tmp_path / "membership", tmp_path)
    assert (groups.memory_bytes(), groups.tasks(), groups.cpus()) == (Allowance(1000, 600), Allowance(50, 8), 1.5)
