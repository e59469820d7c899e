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


def test_emulated_cuda(run_python):
    (extension,) = HERE.parents[1].glob("build/test/python/_native*.so")
    code = f"""
        import importlib.util, sys
        spec = importlib.util.spec_from_file_location("tilewright._native", "{extension}")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        import device_checks
        device_checks.check_all("cuda:0")
    """
    assert run_python(code, PYTHONPATH=str(HERE)) == "passed"


def test_an_owned_tensor_is_shared_through_dlpack():
    x = tw.empty((2, 3), "int32")
    torch.from_dlpack(x[1]).fill_(7)
    assert np.from_dlpack(x)[1].tolist() == [7, 7, 7]
    assert tw.empty((2, 64), "q4_0").data.shape == (2, 36)


def test_a_missing_vulkan_driver_is_explained(run_python):
    code = "from tilewright._cli import main; main(['info'])"
    assert "no vulkan device: no driver" in run_python(code, VK_ICD_FILENAMES="/nonexistent")
