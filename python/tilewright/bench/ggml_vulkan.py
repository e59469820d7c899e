"""ggml's Vulkan back end as a peer, from a folder of llama.cpp's shared libraries."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_float, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.bench.case import Array
from tilewright.bench.ggml_library import TYPES, ContextParameters

Planned = tuple[Callable[[], object], Callable[[], Array]]


def _load(folder: str, name: str) -> ctypes.CDLL:
    path = min(Path(folder).rglob(f"libggml-{name}.so*"), default=None)
    if path is None:
        raise ValueError(
            f"TILEWRIGHT_GGML_VULKAN: found no libggml-{name}.so in {folder}. "
            "It needs a build of llama.cpp with shared libraries and -DGGML_VULKAN=ON"
        )
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


class GgmlVulkan:
    def __init__(self, folder: str, device: int) -> None:
        # Unless it is told to, ggml passes over a driver that runs on the CPU.
        os.environ.setdefault("GGML_VK_VISIBLE_DEVICES", str(device))
        self._base, vulkan = _load(folder, "base"), _load(folder, "vulkan")
        vulkan.ggml_backend_vk_init.restype = c_void_p
        self._backend = c_void_p(vulkan.ggml_backend_vk_init(c_size_t(0)))
        self._context = c_void_p()
        self._uploads: list[tuple[c_void_p, Array]] = []

    @staticmethod
    @cache
    def load(folder: str, device: int) -> "GgmlVulkan":
        return GgmlVulkan(folder, device)

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self._base, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    def _tensor(self, array: Array) -> c_void_p:
        if not self._uploads:
            self._context = self._call("init", ContextParameters(1 << 20, None, True))
        sizes = map(c_int64, (*array.shape[::-1], 1, 1)[:4])
        node = self._call("new_tensor_4d", self._context, TYPES[array.dtype.name], *sizes)
        self._uploads.append((node, np.ascontiguousarray(array)))
        return node

    def _transfer(self, verb: str, node: c_void_p, array: Array) -> Array:
        data = c_void_p(array.ctypes.data)
        self._call(f"backend_tensor_{verb}", node, data, c_size_t(0), c_size_t(array.nbytes))
        return array

    def _plan(self, node: c_void_p, out: Array) -> Planned:
        graph = self._call("new_graph", self._context)
        self._call("build_forward_expand", graph, node)
        self._call("backend_alloc_ctx_tensors", self._context, self._backend)
        while self._uploads:
            self._transfer("set", *self._uploads.pop())
        return (
            lambda: self._call("backend_graph_compute", self._backend, graph),
            lambda: self._transfer("get", node, out),
        )

    def copy(self, source: Array, transposes: bool, like: Array) -> Planned:
        node, out = self._tensor(source), np.zeros(like.shape, like.dtype)
        if transposes:
            node = self._call("transpose", self._context, node)
        return self._plan(self._call("cpy", self._context, node, self._tensor(out)), out)

    def attention(self, q: Array, k: Array, v: Array) -> Planned:
        # ggml wants Q in float32 and gives float32. Those conversions are not timed.
        nodes = [self._tensor(array) for array in (q.astype(np.float32), k, v)]
        numbers = map(c_float, (q.shape[3] ** -0.5, 0, 0))
        node = self._call("flash_attn_ext", self._context, *nodes, None, *numbers)
        call, read = self._plan(node, np.zeros(q.swapaxes(1, 2).shape, np.float32))
        return call, lambda: read().swapaxes(1, 2)
