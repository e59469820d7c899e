"""A GPU toolchain that is missing, old or broken leaves its back end out, unless that is ON."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FAILS = "echo 'stand-in error: no good' >&2; exit 1"


def stand_in(folder, name, script):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def nvcc_of(release):
    return f"""[ "$1" = --version ] && echo 'Cuda tools, release {release}, V1' && exit; {FAILS}"""


def assert_left_out(folder, backend, reason, **variables):
    def configure(choice):
        options = {"TILEWRIGHT_CUDA": "OFF", "TILEWRIGHT_VULKAN": "OFF", **variables}
        options[f"TILEWRIGHT_{backend.upper()}"] = choice
        defines = [f"-D{name}={value}" for name, value in options.items()]
        command = ["cmake", "-S", ROOT, "-B", folder / "build", *defines]
        environment = os.environ | {"VULKAN_SDK": ""}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    done = configure("AUTO")
    assert (done.returncode, done.stderr) == (0, "")
    (line,) = (line for line in done.stdout.splitlines() if backend in line)
    assert line.startswith(f"-- The {backend} back end is left out: ")
    assert reason in line
    assert not (folder / f"build/CMakeFiles/tilewright_{backend.lower()}.dir").exists()

    done = configure("ON")
    error = " ".join(done.stderr.split())
    assert done.returncode != 0
    assert f"TILEWRIGHT_{backend.upper()} is ON, but" in error
    assert reason in error


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (FAILS, "does not tell its version"),
        (nvcc_of("11.8"), "nvcc 12.4 is needed"),
        (nvcc_of("13.0"), "cannot build a kernel"),
    ],
    ids=["dead", "old", "broken"],
)
def test_a_bad_nvcc(tmp_path, script, reason):
    nvcc = stand_in(tmp_path, "nvcc", script)
    assert_left_out(tmp_path, "CUDA", reason, CMAKE_CUDA_COMPILER=nvcc)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_a_host_compiler_that_fails_under_nvcc(tmp_path):
    host = stand_in(tmp_path, "g++", FAILS)
    assert_left_out(tmp_path, "CUDA", "cannot build a kernel", CMAKE_CUDA_HOST_COMPILER=host)


def test_a_missing_nvcc(tmp_path):
    folders = [folder for folder in os.get_exec_path() if Path(folder, "nvcc").exists()]
    assert_left_out(tmp_path, "CUDA", "not on the path", CMAKE_IGNORE_PATH=";".join(folders))


@pytest.mark.parametrize(
    ("script", "reason"),
    [(FAILS, "cannot compile the shaders: stand-in error"), ("exit", "are too old or broken")],
    ids=["glslc", "headers"],
)
def test_bad_vulkan_tools(tmp_path, script, reason):
    (tmp_path / "vulkan").mkdir()
    (tmp_path / "vulkan/vulkan_raii.hpp").write_text("#include <not/installed.h>\n")
    glslc = stand_in(tmp_path, "glslc", script)
    assert_left_out(tmp_path, "Vulkan", reason, GLSLC=glslc, VULKAN_INCLUDE_DIR=tmp_path)
