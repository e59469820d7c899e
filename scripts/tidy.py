"""Runs clang-tidy on all C++ code, given a configured build folder."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The kernels are the same text for every target, so only this file is checked for all of them.
FOR_EVERY_TARGET = "probes.simd.cpp"
GCC_ONLY = " -fschedule-insns -fsched-pressure"


def tidy(command: dict[str, str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(
            json.dumps([command]).replace(GCC_ONLY, "")
        )
        arguments = ["-p", folder, "--quiet", "--extra-arg=-Wno-unknown-warning-option"]
        done = subprocess.run(
            ["clang-tidy", *arguments, command["file"]], capture_output=True, text=True, check=False
        )
    return done.stdout + done.stderr if done.returncode else ""


def main(build: Path) -> int:
    chosen: dict[str, dict[str, str]] = {}
    for command in json.loads((build / "compile_commands.json").read_text()):
        source = Path(command["file"]).resolve()
        # CUDA sources are checked as the emulator compiles them.
        is_ours = source.is_relative_to(ROOT) and "site-packages" not in source.parts
        if is_ours and "nvcc" not in command["command"]:
            chosen[command["command" if source.name == FOR_EVERY_TARGET else "file"]] = command
    commands = list(chosen.values()) + [
        {
            "directory": str(ROOT),
            "file": str(path),
            "command": f"c++ -std=c++20 -Iinclude -c {path}",
        }
        for path in ROOT.glob("examples/cpp/*.cpp")
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        findings = [text for text in pool.map(tidy, commands) if text]
    print(*findings, f"clang-tidy: findings in {len(findings)} of {len(commands)} files", sep="\n")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
