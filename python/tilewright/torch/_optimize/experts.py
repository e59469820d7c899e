"""A `forward` for gated experts, for the models and calls that keep their own code."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewright.torch._optimize.block import add_experts, packed_of
from tilewright.torch._optimize.families import activation_of, is_builtin
from tilewright.torch._optimize.packing import Unfit, probe
from tilewright.torch._optimize.program import Program
from tilewright.torch._optimize.replacement import Forward
from tilewright.torch._optimize.weight import FLOATS, PackedWeight, is_plain, without_gradient

WEIGHTS = ("gate_up_proj", "down_proj")
_VARIANTS = ("has_bias", "has_post_expert_norm", "is_transposed", "_is_expert_parallel")


def has_experts(module: nn.Module) -> bool:
    return all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in WEIGHTS)


class Experts(Forward):
    def __init__(self, module: Any) -> None:
        """Raises `Unfit` unless our version gives what the module's own code does."""
        super().__init__(module)
        # Another gate may clamp its values, which no trial with small ones would show.
        gate = getattr(getattr(module, "_apply_gate", None), "__name__", None)
        is_usual = is_builtin(module) and gate == "_default_apply_gate"
        is_usual &= list(module._parameters) == list(WEIGHTS) and "forward" not in vars(module)
        if not is_usual or any(getattr(module, name, False) for name in _VARIANTS):
            raise Unfit("its experts are of another kind")
        self._function = getattr(module, "act_fn", None)
        self._activation = activation_of(self._function)
        weights = [module._parameters[name] for name in WEIGHTS]
        if not all(is_plain(each) and each.dtype in FLOATS for each in weights):
            raise Unfit("its weights are not dense floats on the CPU")
        count, dtype = len(weights[0]), weights[0].dtype
        x, shares = probe(3, weights[0].shape[2]).to(dtype), probe(3, 2).abs().to(dtype)
        chosen = torch.arange(-3, 3).view(3, 2) % count
        expected = self.__wrapped__(x, chosen, shares).float()
        error = (self._run(weights, x, chosen, shares) - expected).norm()
        if not error <= (1e-3 if dtype == torch.float32 else 0.03) * expected.norm():
            raise Unfit("our version of its experts does not match its own code")

    def _run(self, weights: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        total = x.new_zeros(x.shape, dtype=torch.float32)
        program = Program(torch.float32)
        add_experts(program, weights, self._activation, x.float(), (chosen, shares), total)
        return total.to(x.dtype)

    def serve(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        weights = [self.module._parameters[name] for name in WEIGHTS]
        if options or len(arguments) != 3 or not all(map(is_plain, arguments)):
            raise Unfit("its arguments are not three tensors on the CPU")
        x, chosen, shares = arguments
        if x.ndim != 2 or x.dtype not in FLOATS or chosen.ndim != 2 or chosen.shape != shares.shape:
            raise Unfit("its arguments have other shapes or dtypes")
        function = self.module.act_fn
        if function is not self._function or getattr(function, "_forward_hooks", None):
            raise Unfit("its activation was changed, or carries hooks")
        packed = [packed_of(each) for each in weights]
        assert isinstance(weights[0], PackedWeight)
        wants_gradient = torch.is_grad_enabled() and not weights[0].requires_grad
        if wants_gradient and any(each.requires_grad for each in (x, shares, weights[1])):
            raise Unfit("a gradient is wanted")
        return without_gradient(lambda: self._run(packed, x, chosen, shares), *weights, x, shares)
