import torch
from torch import nn

from ..distributions import Head


class Point(nn.Module):
    """A point estimate of Ψ. Under a prior, the ELBO then becomes the MAP objective.

    Every posterior over the last layer extends this one: it has `loc`, of shape (Q, H + 1) with the bias last,
    and calling it gives the current `Head`.
    """

    recordable = stackable = True

    def __init__(self, num_outputs: int, num_features: int) -> None:
        super().__init__()
        bound = num_features**-0.5  # as nn.Linear
        self.loc = nn.Parameter(torch.empty(num_outputs, num_features + 1).uniform_(-bound, bound))

    def forward(self) -> Head:
        return Head(self.loc)
