"""The rules that spell each PyTorch operation in the machine's instructions. This is a whole one:

    @rule("rsqrt")
    def _rsqrt(p: Program, out: Tensor, a: Tensor) -> None:
        p.map(Op.DIV, 1, p.map(Op.SQRT, a), out=out)

A rule takes the program, the operation's real result, and then its arguments as ATen names them. An in-place
operation shares the rule of its plain form. Operations without a rule reach these through PyTorch's decompositions.
"""

from offrl.engines.tape.lowering import (  # noqa: F401  (fill RULES)
    attention,
    convolution,
    copying,
    elementwise,
    functions,
    indexing,
    layers,
    ordering,
    pooling,
    reductions,
)
from offrl.engines.tape.lowering.registry import RULES

__all__ = ["RULES"]
