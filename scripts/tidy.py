"""Runs clang-tidy on all C++ code, given configured build folders."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The kernels are the same text for every target, so only this file is checked for all of them.
FOR_EVERY_TARGET = ROOT / "src/cpu/probes.simd.cpp"
GCC_ONLY = " -fschedule-insns -fsched-pressure"

Command = dict[str, str]


def sources_of(command: Command) -> set[Path]:
    """The project's own files that a command compiles."""
    unit = Path(command["file"])
    is_group = unit.parent.name == "Unity"
    names = re.findall(r'#include "(.*)"', unit.read_text()) if is_group else [unit]
    paths = {Path(name).resolve() for name in names}
    folders = ("src", "python", "tests")
    return {path for path in paths if any(path.is_relative_to(ROOT / name) for name in folders)}


def covering(commands: list[Command]) -> list[Command]:
    """Enough of the commands to reach every file and every CPU target."""
    seen: set[object] = set()
    chosen = []
    for command in commands:
        sources = sources_of(command)
        reached: set[object] = {*sources}
        if FOR_EVERY_TARGET in sources:
            reached.update(re.findall(r"TW_TARGET=\w+|simde", command["command"]))
        # CUDA sources are checked as the emulator compiles them.
        if reached - seen and "nvcc" not in command["command"]:
            seen |= reached
            chosen.append(command)
    return chosen


def tidy(command: Command) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(
            json.dumps([command]).replace(GCC_ONLY, "")
        )
        arguments = ["-p", folder, "--quiet", "--extra-arg=-Wno-unknown-warning-option"]
        done = subprocess.run(
            ["clang-tidy", f"--config-file={ROOT}/.clang-tidy", *arguments, command["file"]],
            capture_output=True,
            text=True,
            check=False,
        )
    return done.stdout + done.stderr if done.returncode else ""


def main(builds: list[str]) -> int:
    listings = [Path(build, "compile_commands.json").read_text() for build in builds]
    commands = covering([command for listing in listings for command in json.loads(listing)])
    commands += [
        {
            "directory": str(ROOT),
            "file": str(path),
            "command": f"c++ -std=c++20 -Iinclude -c {path}",
        }
        for path in ROOT.glob("examples/cpp/*.cpp")
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        findings = [text for text in pool.map(tidy, commands) if text]
    print(*findings, f"clang-tidy: findings in {len(findings)} of {len(commands)} units", sep="\n")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
