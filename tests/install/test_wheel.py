"""Sources to sdist, sdist to wheel, and wheel into a new environment with no extras, and then with `serve`."""

import email
import importlib.metadata
import sys
import sysconfig
import zipfile
from fnmatch import fnmatch
from pathlib import Path

import pytest

from support.installs import ROOT, Venv, copy_sources, run

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return copy_sources(tmp_path_factory.mktemp("sources") / "pbbackend")


@pytest.fixture(scope="module")
def wheel(sources):
    """`build` makes it from the sdist, which it unpacks elsewhere, with only the declared build requirements."""
    run(sys.executable, "-m", "build", cwd=sources)
    [path] = sources.glob("dist/*.whl")
    return zipfile.Path(path)


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    venv = Venv(tmp_path_factory.mktemp("venv"))
    # torch alone is borrowed, since it is large. pip still installs what torch depends on.
    torch = importlib.metadata.distribution("torch")
    for name in {file.parts[0] for file in torch.files} - {".."}:
        (venv.site_packages / name).symlink_to(torch.locate_file(name))
    venv.install("--constraint", ROOT / "constraints.txt", wheel.root.filename)
    return venv


def test_the_wheel_holds_the_package_and_nothing_else(wheel, sources):
    names = {name for name in wheel.root.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    files = [path.relative_to(sources) for top in ("pbbackend", "stub") for path in (sources / top).rglob("*.*")]
    files = [file for file in files if file.suffix not in (".c", ".h")]
    expected = {f"pbbackend/{str(file).removeprefix('pbbackend/')}" for file in files}
    expected.add("pytest_pbbackend.py")
    assert names == expected | {f"pbbackend/_core/native{sysconfig.get_config_var('EXT_SUFFIX')}"}
    needed = "py.typed _core/native.pyi stub/__main__.py data/digits.npz data/digits.LICENSE report/*.html report/*.css"
    assert [each for each in needed.split() if not any(fnmatch(name, f"pbbackend/{each}") for name in names)] == []


def test_the_wheel_names_and_holds_both_licences(wheel):
    [about] = (each for each in wheel.iterdir() if each.name.endswith(".dist-info"))
    assert email.message_from_bytes((about / "METADATA").read_bytes())["License-Expression"] == "MIT AND CC-BY-4.0"
    for name in "LICENSE", "pbbackend/data/digits.LICENSE":
        assert (about / "licenses" / name).read_bytes() == (ROOT / name).read_bytes()


def test_the_wheel_offers_its_plugin_to_pytest(wheel):
    [about] = (each for each in wheel.iterdir() if each.name.endswith(".dist-info"))
    assert "[pytest11]\npbbackend = pytest_pbbackend\n" in (about / "entry_points.txt").read_text()


def test_the_demo_runs(venv, tmp_path):
    venv.assert_demo_runs(tmp_path)


def test_a_users_program_passes_strict_type_checks_and_its_mistakes_do_not(venv, tmp_path):
    # Reading torch would take most of the time.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\n[mypy-torch.*]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )
    (tmp_path / "program.py").write_text(Path(__file__).with_name("typed_program.py").read_text())
    said = run(sys.executable, "-m", "mypy", "--strict", "--python-executable", venv.python, "program.py", cwd=tmp_path)
    assert said == "Success: no issues found in 1 source file\n"


def test_the_serve_extra_answers_with_the_newest_libraries(wheel, venv, tmp_path):
    """It is last, since it changes the environment. In the suite's own, Flower holds protobuf and tritonclient back."""
    venv.install("--constraint", ROOT / "constraints.txt", f"{wheel.root.filename}[serve]")
    program = Path(__file__).with_name("served_program.py")
    said = run(venv.python, program, ROOT / "examples" / "serving" / "models", cwd=tmp_path)
    assert said.splitlines()[-1] == "[[2.0, 2.0, 2.0, 2.0]]"
