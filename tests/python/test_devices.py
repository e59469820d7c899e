import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from device_checks import check_all

import tilewright as tw

HERE = Path(__file__).parent


@pytest.mark.parametrize("device", tw.devices())
def test_every_device_here(device):
    check_all(device)


@pytest.fixture
def extension():
    """The one whose CUDA back end runs on the emulator."""
    (path,) = HERE.parents[1].glob("build/test/python/_native*.so")
    return path


def test_emulated_cuda(run_python, extension):
    code = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("tilewright._native", "{extension}")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        import cuda_checks, device_checks
        cuda_checks.check_managed_memory()
        cuda_checks.check_streams()
        device_checks.check_all("cuda:0")
    """
    assert run_python(code, PYTHONPATH=str(HERE)) == "passed"


def test_the_cuda_benchmark_names_every_peer():
    from cuda_stand_in import without_a_card

    from tilewright.bench import cuda

    with without_a_card():
        results = [cuda.measure(case, 1, "cuda:0") for case in cuda.cases()]
    assert all(result.speedup for result in results)
    assert results[0].note.startswith("PyTorch flash ")
    assert results[0].note.endswith(" µs, PyTorch cuDNN refuses it")


@pytest.mark.slow
def test_gpu_check_with_stand_ins(tmp_path, extension):
    stand_ins = {
        "nvidia-smi": "echo 'Old Card, 580.1, 7.5'; echo 'New Card, 580.1, 8.6'",
        "compute-sanitizer": 'shift 2; exec "$@"',
        "python": f"""case "$*" in
            *" bench "*) shift 2; exec {sys.executable} {HERE}/cuda_stand_in.py "$@";;
            *torch.cuda.init*) exit;;
            *) exec {sys.executable} "$@";;
        esac""",
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "python"}
    settings |= {"EXTENSION": str(extension), "MINUTES": "30"}
    script = HERE.parents[1] / "scripts/gpu-check"
    done = subprocess.run([script, tmp_path / "report"], env=os.environ | settings)
    report = (tmp_path / "report/report.md").read_text()
    assert done.returncode == 0, report
    for text in ("New Card", "an emulated GPU", "on cuda:0, 0 failures", "PyTorch cuDNN"):
        assert text in report


def test_an_owned_tensor_is_shared_through_dlpack():
    x = tw.empty((2, 3), "int32")
    torch.from_dlpack(x[1]).fill_(7)
    assert np.from_dlpack(x)[1].tolist() == [7, 7, 7]
    assert tw.empty((2, 64), "q4_0").data.shape == (2, 36)


def test_a_missing_vulkan_driver_is_explained(run_python):
    code = "from tilewright._cli import main; main(['info'])"
    assert "no vulkan device: no driver" in run_python(code, VK_ICD_FILENAMES="/nonexistent")
