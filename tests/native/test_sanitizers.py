"""The C under AddressSanitizer, UndefinedBehaviorSanitizer and ThreadSanitizer, built with the system's compiler."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import pytest

from pbbackend._core import native
from pbbackend.log import _time_zone, points
from pbbackend.log._line_format import StyleOptions, preamble
from pbbackend.log._packed import PACKED
from pbbackend.log._percent_format import compile_format
from pbbackend.log._raw_record import RawRecord
from pbbackend.log._styles import STYLES

HERE = Path(__file__).parent
PACKAGE = HERE.parents[1] / "pbbackend"
NATIVE = PACKAGE / "_core"
BINDINGS = sorted(NATIVE.rglob("py_*.c"))
CORE = sorted(set(NATIVE.rglob("*.c")) - {*BINDINGS, NATIVE / "ipc" / "segment.c"})  # rig.h stands in for segment.c.

FLAGS = ["-std=gnu11", "-D_GNU_SOURCE=1", "-g1", "-O0", "-fPIC", "-pthread", f"-I{NATIVE}"]
FLAGS += ["-isystem", sysconfig.get_path("include")]
ADDRESS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
THREAD = ["-fsanitize=thread", "-fno-builtin"]  # ThreadSanitizer does not see a memcpy that gcc has inlined.
SCENARIOS = pytest.mark.parametrize("scenario", ["polled-ring", "ring", "lock", "hub"])

EVERY_CONVERSION = (
    "%(asctime)40s %(created)f %(msecs)03d %(module).3s %(threadName)9s %(relativeCreated)d %(worker)s %(message)-9r "
    "%(k)s %(k)9.5a %(k y)+#012.8x %(k y)d %(k y)o %(k y) 09.2E"
)

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")

    def compiled(source, sanitizers):
        target = folder / f"{source.stem}{sanitizers[0]}.o"
        if not target.exists():
            run("cc", *FLAGS, *sanitizers, "-c", source, "-o", target)
        return target

    def linked(sources, sanitizers, *options):
        target = folder / f"{sources[0].stem}{sanitizers[0]}"
        if not target.exists():
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
                objects = list(threads.map(lambda source: compiled(source, sanitizers), sources))
            run("cc", *sanitizers, *objects, *options, "-pthread", "-lm", "-lrt", "-o", target)
        return target

    return linked


@pytest.fixture(scope="module")
def launcher():
    """Older sanitizers crash at random under newer kernels' address randomisation. Some containers forbid setarch."""
    command = ["setarch", os.uname().machine, "-R"]
    works = shutil.which("setarch") and subprocess.run([*command, "true"], capture_output=True).returncode == 0
    return command if works else []


@pytest.fixture
def folder(tmp_path):
    """Holds the line formats that rig.h reads."""
    formats = {name: style(StyleOptions()) for name, style in STYLES.items()}
    formats["color"] = STYLES["text"](StyleOptions(color=True))
    start = preamble(hub_fields=msgpack.packb({"service": "web", "k": [1]}), time_zone=_time_zone.periods())
    formats |= {name: start + STYLES[name](StyleOptions(False, False, ("service", "k"))) for name in ("ecs", "otel")}
    formats["percent"] = start + compile_format(EVERY_CONVERSION, "%s %c %Z", escapes="controls").description
    formats |= {"metrics": points.metrics_format("points"), "packed": PACKED, "packed-points": PACKED}
    for name, description in formats.items():
        (tmp_path / f"{name}.format").write_bytes(description)
    return tmp_path


@SCENARIOS
def test_threads_do_not_race(build, launcher, folder, scenario):
    program = build([HERE / "threads.c", *CORE], THREAD)
    run(*launcher, program, scenario, cwd=folder, env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"})


@SCENARIOS
def test_threads_stay_in_bounds(build, launcher, folder, scenario):
    run(*launcher, build([HERE / "threads.c", *CORE], ADDRESS), scenario, cwd=folder)


def test_drain_survives_damaged_and_forged_rings_and_writes_only_well_formed_lines(build, launcher, folder):
    program = build([HERE / "fuzz.c", *CORE], ADDRESS, "-Wl,--wrap=pb_source_scan")
    capped = {"ASAN_OPTIONS": "max_allocation_size_mb=32"}  # A loop that never ends must not fill the machine's memory.
    run(*launcher, program, "1", "1500", cwd=folder, env=os.environ | capped)

    with (folder / "packed.out").open("rb") as file:
        lengths = [len(record) for record in msgpack.Unpacker(file, raw=True)]
    assert len(lengths) > 5000
    assert set(lengths) == {len(RawRecord._fields) - 1}  # All but the origin.

    def lines(style):
        text = (folder / f"{style}.out").read_bytes().decode()
        if style == "color":
            text = re.sub("\x1b\\[[0-9;]+m", "", text)
        assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]", text)
        found = [line for line in text.splitlines() if not line.startswith("    ")]
        assert len(found) == len(lengths)
        return found

    assert all("message" in json.loads(line) for line in lines("json"))
    assert all("message" in json.loads(line) for line in lines("ecs"))
    assert all("resourceLogs" in json.loads(line) for line in lines("otel"))
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", (folder / "percent.out").read_bytes().decode())
    metrics = (folder / "metrics.out").read_bytes().splitlines()
    assert len([json.loads(line) for line in metrics]) > 500
    assert lines("text") == lines("color")
    for style in "triton", "triton-iso8601":
        assert all(line.endswith('"') for line in lines(style))


def test_bindings_stay_in_bounds(build, launcher, tmp_path):
    extension = tmp_path / "pbbackend" / "_core" / Path(native.__file__).name
    shutil.copytree(PACKAGE, tmp_path / "pbbackend", ignore=shutil.ignore_patterns("*.so", "*.[ch]", "__pycache__"))
    shutil.copy(build([*BINDINGS, NATIVE / "ipc" / "segment.c", *CORE], ADDRESS, "-shared"), extension)
    settings = {
        "LD_PRELOAD": run("cc", "-print-file-name=libasan.so").strip(),
        "ASAN_OPTIONS": "detect_leaks=0",  # The interpreter frees little at exit. test_bindings.py looks for leaks.
        "PYTHONMALLOC": "malloc",
        "PYTHONPATH": HERE.parent,
    }
    command = ["env", *(f"{name}={value}" for name, value in settings.items()), sys.executable]
    used = run(*launcher, *command, "-m", "support.ipc_workload", "once", cwd=tmp_path)
    assert Path(used.strip()).samefile(extension)
