"""The tracer, which watches PyTorch run a step, backward pass and optimiser included."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from offrl.engines.engine import UnsupportedError
from offrl.engines.tape import draws
from offrl.engines.tape.lowering import RULES
from offrl.engines.tape.program import Program, storage_of

# The types that the machine's float32 can stand for. Integers are exact up to 2**24.
EXACT_TYPES = (torch.float32, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Views that PyTorch does not mark as such. Not resize_ or set_, which would move a tensor's memory under the tape.
OTHER_VIEWS = ("_unsafe_view", "detach_", "squeeze_", "unsqueeze_", "t_", "transpose_", "unsafe_split")


class Tracer(TorchDispatchMode):
    """Runs each operation for real, and adds its instructions to `program`."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._decomposing: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default guard imports the compiler, which takes longer than the rest of start-up

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._trace(func, args, kwargs or {})
        except UnsupportedError as error:
            error.line = self._program.line()
            raise

    def _trace(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        operands = _tensors([*args, *kwargs.values()])
        _check_replayable(func, operands, kwargs)
        if func in draws.SPELLINGS:
            with self:
                return draws.SPELLINGS[func](*args, **kwargs)

        if func.namespace == "prims":  # a decomposition's own operation, which may differ from ATen's of that name
            with self:
                return func.impl_aten(*args, **kwargs)

        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # only a decomposition calls these. They may share a rule's name, or pass for views and copy.
                return func.decompose(*args, **kwargs)

        rule = None if "out" in kwargs else _rule_for(func, args, kwargs)
        if rule is None:
            if func.is_view or name in OTHER_VIEWS:
                return func(*args, **kwargs)  # a view needs no instruction: its strides say all there is to know
            return self._decompose(func, args, kwargs)

        given = {storage_of(tensor) for tensor in operands}
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            if tensor.dtype not in EXACT_TYPES:
                raise UnsupportedError(f"it computes in {tensor.dtype}")
            if storage_of(tensor) not in given:
                self._program.add_temporary(tensor)

        try:
            with torch.no_grad():
                rule(self._program, result, *args, **kwargs)
        except (ArithmeticError, LookupError, RuntimeError, TypeError) as error:
            # PyTorch has just run it, so these are arguments that the rule did not foresee.
            raise UnsupportedError(f"it uses a form of the operation {name}") from error
        return result

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Trace an operation that has no rule as the simpler ones that PyTorch breaks it into."""
        is_known = func in decomposition_table and torch.Tag.inplace_view not in func.tags
        if is_known and func not in self._decomposing:  # some come back to the operation itself
            self._decomposing.append(func)
            with suppress(UnsupportedError, RuntimeError), self:  # name what the user wrote, not a part of it
                result = decomposition_table[func](*args, **kwargs)
                if result is not NotImplemented:
                    self._decomposing.pop()
                    return result
        raise UnsupportedError(f"it uses the operation {func.overloadpacket.__name__}")


def _rule_for(func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., None] | None:
    repeat = draws.repeater(func, args, kwargs)
    if repeat is None:
        return RULES.get(func.overloadpacket.__name__.removesuffix("_"))
    return lambda program, result, *_, **__: program.draw(result, repeat)


def _check_replayable(func: Any, operands: list[Tensor], kwargs: dict[str, Any]) -> None:
    name = func.overloadpacket.__name__
    if name == "_local_scalar_dense":
        raise UnsupportedError("it reads a tensor's value in Python, as .item() or `if tensor` does")
    if kwargs.get("generator") is not None:
        raise UnsupportedError("it draws from a generator of its own, whose state is in Python")
    if any(tensor.layout != torch.strided for tensor in operands):
        raise UnsupportedError("it uses a sparse tensor")


def _tensors(tree: Any) -> list[Tensor]:
    """List the tensors in nested lists and tuples."""
    if isinstance(tree, list | tuple):
        return [tensor for branch in tree for tensor in _tensors(branch)]
    return [tree] if isinstance(tree, Tensor) else []
