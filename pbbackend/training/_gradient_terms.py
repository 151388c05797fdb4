"""Adds a term, such as a proximal one, to a parameter's gradient."""

import torch
from torch import Tensor


def takes_terms(parameter: Tensor, *, only_with_gradient: bool) -> bool:
    """A parameter that a batch's loss did not reach, as in a skipped branch, has the gradient 0 and still trains."""
    return parameter.grad is not None or (parameter.requires_grad and not only_with_gradient)


def add_term(parameter: Tensor, term: Tensor, factor: float) -> None:
    """A term of zeros makes no gradient, so that weight decay and momentum go on leaving an unused parameter alone."""
    if (gradient := parameter.grad) is None:
        if term.any():
            parameter.grad = torch.zeros_like(parameter).add_(term, alpha=factor)
        return
    if gradient.is_sparse:
        gradient = parameter.grad = gradient.to_dense()
    gradient.add_(term, alpha=factor)
