"""How CUDA tensors meet other libraries. test_devices.py runs it on the emulator."""

import ctypes
from unittest import mock

import numpy as np
import torch

import tilewright as tw


def on_stream(handle):
    """Makes it PyTorch's current stream. To the emulator, any number is a non-blocking one."""
    return mock.patch.object(
        torch._C, "_cuda_getCurrentRawStream", return_value=handle, create=True
    )


@mock.patch("torch.cuda.is_initialized", mock.Mock(return_value=True))
def check_streams():
    x = tw.to(np.zeros(1, "f"), "cuda:0")
    streams = (0, 16, 32, 0, 32, 16)
    for digit, stream in enumerate(streams, 1):
        with on_stream(stream):
            tw.scale(x, 10, digit, out=x)
    with on_stream(0):
        assert tw.to(x, "cpu") == 123456


def check_managed_memory():
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    x = tw.to(np.ones(2, "f"), "cuda:0")

    class Managed:
        def __dlpack__(self):
            capsule = x.__dlpack__()
            device_type = ctypes.c_int.from_address(get_pointer(capsule, b"dltensor") + 8)
            device_type.value = 13  # kDLCUDAManaged
            return capsule

    assert tw.to(tw.add(x, Managed()), "cpu").tolist() == [2, 2]
