"""Installs the package into clean environments that have a compiler but no CMake or ninja."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ("cc", "c++", "g++", "as", "ld", "ar", "ranlib", "strip", "git", "sh", "uname", "ccache")
USE = "import numpy, tilewright; print(tilewright.attention(*numpy.ones((3, 2, 2), 'f')).sum())"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own."""
    folder = tmp_path_factory.mktemp("source")
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__", "*.so")
    shutil.copytree(ROOT, folder, ignore=ignored, dirs_exist_ok=True)
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@localhost commit -m test",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


# `pip install` of a folder or of git takes the same steps: it builds a wheel, and installs that.
@pytest.mark.parametrize("route", ["sdist", "wheel_from_git"])
def test_install(route, source, tmp_path):
    scripts = tmp_path / "env/bin"
    subprocess.run([sys.executable, "-m", "venv", scripts.parent], check=True)
    for tool in TOOLS:
        if found := shutil.which(tool):
            (scripts / tool).symlink_to(found)
    # A build folder at the usual depth lets ccache reuse the objects of the main build.
    environment = os.environ | {
        "PATH": str(scripts),
        "SKBUILD_BUILD_DIR": f"build/{route}",
        "CCACHE_BASEDIR": tempfile.gettempdir(),
        "VULKAN_SDK": str(tmp_path),
    }

    def run(program, *arguments):
        done = subprocess.run(
            [scripts / program, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if route == "sdist":
        build = f"import scikit_build_core.build as backend; backend.build_sdist({str(tmp_path)!r})"
        subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
        (target,) = tmp_path.glob("*.tar.gz")
    else:
        run("pip", "wheel", "--no-deps", f"git+file://{source}")
        (target,) = tmp_path.glob("*.whl")
    run("pip", "install", target)
    assert run("python", "-c", USE) == "4.0\n"
    assert "attention" in run("tilewright", "info")
    installed = {line.split("==")[0] for line in run("pip", "list", "--format=freeze").split()}
    assert installed - {"pip", "setuptools"} == {"numpy", "tilewright"}
