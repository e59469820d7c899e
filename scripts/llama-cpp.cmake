# Settings for the build of llama-cpp-python, the ggml peer. The Makefile has llama.cpp include this.
# ggml keeps its defaults: this CPU's instructions, OpenMP, the fast products and repacking.

# The Python package never loads this library, which takes minutes to compile.
set(LLAMA_BUILD_COMMON OFF)
