"""A `forward` for a stack of layers, which hands the calls that it cannot serve to the original."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilewright._quantized import FORMATS
from tilewright.torch._optimize.block import Block, Mixture
from tilewright.torch._optimize.families import Reader, check_parts
from tilewright.torch._optimize.packing import Unfit
from tilewright.torch._optimize.program import Program
from tilewright.torch._optimize.watch import Watch
from tilewright.torch._optimize.weight import PackedWeight, is_observed, without_gradient

_IMPLEMENTATIONS = ("eager", "sdpa", "tilewright", None)
EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_MOST_REASONS = 32


def refuse_options(options: Mapping[str, object]) -> None:
    """An option that is not known here must be None, or be a switch that is off."""
    for name, value in options.items():
        if value is not None and not (value is False and name in EXTRA_OUTPUTS):
            raise Unfit(f"`{name}` was given")


class Checker:
    """Compares our layers, one by one, with what the module's own code gave for the same input."""

    def __init__(self, blocks: list[Block]) -> None:
        self._recorded: deque[Tensor] = deque()
        self._kept: Tensor | None = None
        # A value that is rounded to int8 may fall either way, and so may a tie between experts.
        formats = {product.weights.dtype for block in blocks for product in block.products}
        self._bound = 0.05 if formats & set(FORMATS) else 1e-3
        self._may_differ = 1 if any(isinstance(block.mlp, Mixture) for block in blocks) else 0
        blocks[0].layer.register_forward_pre_hook(self._record_input)
        for block in blocks:
            block.layer.register_forward_hook(self._record_output)

    def _record_input(self, _: object, arguments: tuple[Tensor, ...]) -> None:
        self._recorded.append(arguments[0].clone())

    def _record_output(self, _: object, __: object, result: Tensor) -> None:
        self._recorded.append(result.clone())

    def expect(self, real: Tensor) -> None:
        """Tells which tokens of the latest call were no padding."""
        self._recorded = deque(each[real] for each in self._recorded)
        self._kept = None

    def compare(self, actual: Tensor, expected: Tensor, before: Tensor | None = None) -> None:
        # A layer is judged by what it adds, which may be small beside what it passes on.
        size = expected.norm(dim=-1)
        change = size if before is None else (expected - before).norm(dim=-1).minimum(size)
        is_close = (actual - expected).norm(dim=-1) <= self._bound * change + 1e-5 * size
        if int((~is_close).sum()) > self._may_differ:
            raise Unfit("our version of its layers does not match its own code")

    def visit(self, x: Tensor) -> None:
        """Checks the rows between two layers, and puts the right ones in their place."""
        expected = self._recorded.popleft()
        self.compare(x, expected, self._kept)
        self._kept = expected
        x.copy_(expected)


class Stack(ABC):
    """The layers of one module, as read at one time."""

    checker: Checker | None = None
    result_type: type

    def __init__(self, module: Any, read: Reader) -> None:
        self.module = module
        layers = self.layers_of(module)
        if not layers:
            raise Unfit("it has no layers")
        for layer in layers:
            check_parts(layer)
        self.blocks = [read(layer) for layer in layers]
        self.weight: Tensor = self.blocks[0].attention.qkv.linears[0].weight
        configs: list[Any] = [m.config for m in layers[0].modules() if hasattr(m, "config")]
        self.config = configs[0]
        if (implementation := self.config._attn_implementation) not in _IMPLEMENTATIONS:
            raise Unfit(f"its attention is {implementation!r}")
        self.parameter_names = list(inspect.signature(type(module).forward).parameters)[1:]

    @staticmethod
    @abstractmethod
    def layers_of(module: Any) -> list[nn.Module]: ...

    @staticmethod
    def called_by(module: Any) -> list[nn.Module]:
        """The parts whose own code runs in any case."""
        return []

    @abstractmethod
    def forward(self, options: dict[str, Any]) -> Any:
        """Takes all arguments by name. It raises `Unfit` only before it has changed anything."""

    @abstractmethod
    def check(self, checker: Checker) -> type:
        """Runs both versions. Returns the class of the module's result."""

    def add_layers(self, program: Program, x: Tensor, add: Callable[[int, Block], None]) -> None:
        for number, block in enumerate(self.blocks):
            if self.checker:
                program.add_python(partial(self.checker.visit, x))
            add(number, block)
        if self.checker:
            program.add_python(partial(self.checker.visit, x))

    def compute(self, run: Callable[[], Tensor], *inputs: Tensor | None) -> Tensor:
        """Calls `run`, unless a gradient is wanted that the module's own code can give."""
        if not torch.is_grad_enabled():
            return run()
        sources = (*inputs, *self.module.parameters())
        wanted = [each for each in sources if each is not None and each.requires_grad]
        if wanted and not self.weight.requires_grad:
            raise Unfit("a gradient is wanted")
        return without_gradient(run, *wanted)


def _twin_of(module: nn.Module, shared: list[nn.Module]) -> nn.Module:
    """A copy that runs its own code in float32, and shares the large weights."""
    memo: dict[int, Any] = {id(p): p for each in shared for p in each.parameters()}
    for parameter in module.parameters():
        if not isinstance(parameter, PackedWeight) and id(parameter) not in memo:
            memo[id(parameter)] = nn.Parameter(parameter.detach().float(), False)
    for hooks in (module._forward_hooks, module._forward_pre_hooks):
        memo[id(hooks)] = OrderedDict()
    twin = copy.deepcopy(module, memo).eval()
    vars(twin).pop("forward", None)
    return twin


class Forward:
    """Stands in a module's `forward`, and counts what becomes of its calls."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.ran = 0
        self.reasons: Counter[str] = Counter()

    @property
    def __wrapped__(self) -> Any:
        """The module's own code. `inspect.signature` looks here."""
        return type(self.module).forward.__get__(self.module)

    def serve(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._call)(arguments, options)
        return self._call(arguments, options)

    def _call(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        try:
            if is_observed() or torch.is_autocast_enabled("cpu"):
                raise Unfit("it is being traced, or autocast is on")
            result = self.serve(arguments, options)
        except Unfit as unfit:
            if str(unfit) in self.reasons or len(self.reasons) < _MOST_REASONS:
                self.reasons[str(unfit)] += 1
        else:
            self.ran += 1
            return result
        return self.__wrapped__(*arguments, **options)


class Replacement(Forward):
    """It reads and checks the module again whenever that has changed."""

    def __init__(self, module: nn.Module, kind: type[Stack], read: Reader) -> None:
        super().__init__(module)
        self._kind, self._read = kind, read
        # The layers, or why there are none, with the watch that was set before they were read.
        self._examined: tuple[Watch, Stack | str] | None = None
        # Kept apart, so that the layers need no new check once a hook is gone.
        self._blocked: Watch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_examined": None, "_blocked": None, "ran": 0, "reasons": Counter()}

    def current(self) -> Stack:
        """The checked layers. It raises `Unfit` if there are none for now."""
        examined = self._examined
        if examined is None or not examined[0].is_current():
            watch = self._blocked
            if watch is None or not watch.is_current():
                watch = Watch(self.module, self._kind.called_by(self.module))
            obstacle = watch.obstacle()
            self._blocked = watch if obstacle else None
            if obstacle:
                raise Unfit(obstacle)
            examined = self._examined = watch, self._examine()
        watch, stack = examined
        if isinstance(stack, str):
            raise Unfit(stack)
        if obstacle := watch.obstacle():
            raise Unfit(obstacle)
        return stack

    def _examine(self) -> Stack | str:
        called = self._kind.called_by(self.module)
        try:
            for part in self.module.modules():
                if not isinstance(vars(part).get("forward", self), Forward):
                    raise Unfit(f"the forward of a {type(part).__name__} in it was patched")
            stack = self._kind(self.module, self._read)
            with torch.no_grad(), torch.device("cpu"):
                twin = self._kind(_twin_of(self.module, called), self._read)
                twin.checker = Checker(twin.blocks)
                stack.result_type = twin.check(twin.checker)
        except Unfit as unfit:
            return str(unfit)
        except Exception as error:  # Such as a release of transformers with other names.
            return f"checking it failed with {error!r}"
        return stack

    def serve(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        stack = self.current()
        named = dict(zip(stack.parameter_names, arguments, strict=False))
        if len(named) < len(arguments) or any(name in options for name in named):
            raise Unfit("its arguments are wrong")
        return stack.forward(named | options)
