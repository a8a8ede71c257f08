"""The rules for softmax and attention."""

import math

import torch
from torch import Tensor

from offrl.engines.tape.lowering.registry import require, rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Program, storage_of


@rule("_softmax")
def _softmax(p: Program, out: Tensor, a: Tensor, dim: int, half_to_float: bool) -> None:
    p.along(Op.SOFTMAX, dim, [out], a)


@rule("_safe_softmax")
def _safe_softmax(p: Program, out: Tensor, a: Tensor, dim: int, dtype: None = None) -> None:
    p.along(Op.SOFTMAX, dim, [out], a, option=True)


@rule("_softmax_backward_data")
def _softmax_backward(p: Program, out: Tensor, gradient: Tensor, shares: Tensor, dim: int, dtype: None = None) -> None:
    p.along(Op.SOFTMAX_BACKWARD, dim, [out], gradient, shares)


def _product(p: Program, a: Tensor, b: Tensor) -> Tensor:
    out = p.new([*a.shape[:-1], b.shape[-1]])
    p.matmul(out, a, b)
    return out


def _scale(query: Tensor, given: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if given is None else given


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    p: Program,
    outs: tuple[Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> None:
    """Attend in three stages: scores, their softmax, and the weighted values. With dropout PyTorch does so itself."""
    require(query.shape[:2] == key.shape[:2], "attention with grouped queries")
    out, for_backward = outs
    products = _product(p, query, key.mT)
    scores = p.map(Op.MUL_ADD, products, _scale(query, scale), 0 if attn_mask is None else attn_mask)
    if is_causal:
        scores = p.map(Op.WHERE, torch.ones(scores.shape[-2:]).tril(), scores, -math.inf)
    weights = p.new(scores.shape)
    _safe_softmax(p, weights, scores, -1)
    p.matmul(out, weights, value)
    p.saved[storage_of(for_backward)] = weights  # which PyTorch's kernel would work out again from `for_backward`


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    p: Program,
    outs: tuple[Tensor, Tensor, Tensor],
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    for_backward: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> None:
    query_gradient, key_gradient, value_gradient = outs
    weights = p.saved[storage_of(for_backward)]
    p.matmul(value_gradient, weights.mT, gradient)
    score_gradient = p.new(weights.shape)
    _softmax_backward(p, score_gradient, _product(p, gradient, value.mT), weights, -1)
    product_gradient = p.map(Op.MUL, score_gradient, _scale(query, scale))
    p.matmul(query_gradient, product_gradient, key)
    p.matmul(key_gradient, product_gradient.mT, query)
