"""`tilewright.torch.optimize`, in two levels.

Weights become `PackedWeight`s, which any code can use. On top of that, a stack of layers that is
recognised gets a `Replacement` for its `forward`, which gives way to the module's own code whenever
it cannot be sure of a call.
"""
