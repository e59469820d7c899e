"""Seeded random tensors for the property tests."""

import torch

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def random_shape(rng, least_rank=0):
    rank = rng.choice([rank for rank in (0, 1, 2, 2, 3, 3, 4, 8) if rank >= least_rank])
    sizes = (1, 2, 3) if rank > 4 else (1, 2, 3, 7) if rank == 4 else (1, 2, 3, 7, 17, 70)
    return [rng.choice(sizes) for _ in range(rank)]


def broadcastable(rng, shape):
    return [rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) // 2 :]]


def relaid(rng, tensor):
    """The same values, perhaps permuted in memory, stepped or at an odd offset."""
    if rng.random() < 0.4:
        return tensor.clone()
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    strides, stride = [0] * tensor.ndim, rng.choice([1, 1, 2])
    for axis in order:
        strides[axis] = stride
        stride = stride * tensor.shape[axis] + rng.choice([0, 0, 1])
    storage = tensor.new_zeros(stride + 3)
    return storage.as_strided(tensor.shape, strides, rng.randint(0, 3)).copy_(tensor)


def random_tensor(rng, shape, dtype):
    if dtype.is_floating_point:
        return relaid(rng, (3 * torch.randn(shape, dtype=torch.float64)).to(dtype))
    return relaid(
        rng, torch.randint(*((0, 2) if dtype == torch.bool else (-100, 100)), shape).to(dtype)
    )
