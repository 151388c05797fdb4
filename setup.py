"""Builds the C core, and installs stub/ as pbbackend.stub. The rest of the metadata is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, find_packages, setup

if sys.platform != "linux" or sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("pbbackend needs Linux (containers and WSL2 included) and CPython 3.11 or newer with the GIL")

CORE = "pbbackend/_core"

setup(
    packages=[*find_packages(include=["pbbackend", "pbbackend.*"]), "pbbackend.stub"],
    py_modules=["pytest_pbbackend"],
    package_dir={"pbbackend": "pbbackend", "pbbackend.stub": "stub"},
    package_data={
        "": ["py.typed", "*.pyi", "*.npz", "*.LICENSE"],
        "pbbackend.report": ["**/*.html", "**/*.css", "*.svg"],
    },
    include_package_data=False,
    ext_modules=[
        Extension(
            "pbbackend._core.native",
            sources=sorted(glob(f"{CORE}/**/*.c", recursive=True)),
            depends=sorted(glob(f"{CORE}/**/*.h", recursive=True)),
            include_dirs=[CORE],
            define_macros=[("_GNU_SOURCE", "1")],
            # Joining two loads into one stalls on the two stores that the log path has usually just made.
            extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden", "-fno-tree-slp-vectorize"],
            libraries=["pthread", "rt"],
        )
    ],
)
