"""A thin layer over llama.cpp's C interface, which has settings that `llama_cpp.Llama` lacks."""

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray


class Model:
    def __init__(self, path: Path, *, repack: bool = True) -> None:
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers = 0
        settings.use_extra_bufts = repack
        self.handle = llama_cpp.llama_model_load_from_file(bytes(path), settings)
        if not self.handle:
            raise ValueError(f"llama.cpp cannot load {path} as a model")
        weakref.finalize(self, llama_cpp.llama_model_free, self.handle)
        vocabulary = llama_cpp.llama_model_get_vocab(self.handle)
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(vocabulary)


class Session:
    """A context. `settings` are fields of llama_context_params."""

    def __init__(self, model: Model, keys: int, threads: int, **settings: Any) -> None:
        params = llama_cpp.llama_context_default_params()
        sizes = {"n_ctx": keys, "n_batch": keys, "n_threads": threads, "n_threads_batch": threads}
        for name, value in (sizes | {"op_offload": False} | settings).items():
            getattr(params, name)  # ctypes would accept a misspelt name.
            setattr(params, name, value)
        self.model = model
        self.handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not self.handle:
            raise ValueError("llama.cpp cannot make a context for this model")
        weakref.finalize(self, llama_cpp.llama_free, self.handle)
        self._memory = llama_cpp.llama_get_memory(self.handle)

    def decode(self, *sequences: Sequence[int], every_logit: bool = False) -> NDArray[np.float32]:
        """Appends tokens to each sequence, in one batch. Gives the logits of their last tokens."""
        batch = llama_cpp.llama_batch_init(sum(map(len, sequences)), 0, 1)
        outputs = 0
        for number, tokens in enumerate(sequences):
            start = llama_cpp.llama_memory_seq_pos_max(self._memory, number) + 1
            for offset, token in enumerate(tokens):
                at = batch.n_tokens
                batch.token[at], batch.pos[at] = token, start + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, number
                batch.logits[at] = every_logit or offset == len(tokens) - 1
                outputs += batch.logits[at]
                batch.n_tokens += 1
        status = llama_cpp.llama_decode(self.handle, batch)
        llama_cpp.llama_batch_free(batch)
        if status != 0:
            raise ValueError(f"llama.cpp cannot run this model: llama_decode gave {status}")
        logits = llama_cpp.llama_get_logits(self.handle)
        if not logits:
            raise ValueError("expected a model that generates text")
        return np.ctypeslib.as_array(logits, (outputs, self.model.vocabulary_size)).copy()

    def save(self) -> bytes:
        """The first sequence's cache."""
        size = llama_cpp.llama_state_seq_get_size(self.handle, 0)
        state = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data(self.handle, state, size, 0)
        return bytes(state)

    def restore(self, state: bytes | None) -> None:
        """Empties the cache, and gives the first sequence a saved one."""
        llama_cpp.llama_memory_clear(self._memory, False)
        if state is None:
            return
        data = ctypes.cast(ctypes.c_char_p(state), ctypes.POINTER(ctypes.c_uint8))
        if llama_cpp.llama_state_seq_set_data(self.handle, data, len(state), 0) == 0:
            raise ValueError("llama.cpp cannot restore this model's cache")
