"""Class-conditional Gaussians on features, with exact leave-one-out distances."""

from typing import Self

import torch
from torch import Tensor

from ..runtime import Fitted


class FeatureDensity(Fitted):
    """A Gaussian for each of K classes, which share a full covariance."""

    def __init__(self) -> None:
        super().__init__()
        self.origin = torch.empty(0)  # the mean feature, (H,)
        self.whitener = torch.empty(0)  # W (H, H), such that (h - origin) W has unit covariance within a class
        self.centres = torch.empty(0)  # the whitened class means, (K, H)

    def log_distance(self, h: Tensor) -> Tensor:
        """log(1 + d²), where d is the Mahalanobis distance to the nearest class: from (B, H) to (B,)."""
        z = (h - self.origin) @ self.whitener
        nearest = torch.addmm(self.centres.square().sum(-1), z, self.centres.T, alpha=-2).argmin(-1)
        return (z - self.centres[nearest]).square().sum(-1).log1p()

    @classmethod
    def fit(
        cls, features: Tensor, classes: Tensor, num_scored: int, blocks: Tensor | None = None, standardize: bool = False
    ) -> tuple[Self, Tensor]:
        """Fit to features (N, H), and give the first `num_scored` their leave-one-out d² to each class.

        Points lie closer to a density that was fitted on them than new points do, so a threshold set on
        their plain distances would flag too many new inputs. Sherman and Morrison's formula takes each
        point out of the scatter matrix, at no further cost. A class's only point is infinitely far from it.

        :param blocks: a number for each scored point. Those that share one, such as copies, are taken out together.
        :param standardize: whether to standardise each column first.
        """
        h = features.cpu().double()
        size, width = h.shape
        _, classes, counts = classes.unique(return_inverse=True, return_counts=True)
        origin = h.mean(0)
        h, unit = h - origin, torch.ones_like(origin)
        if standardize and (std := h.std(0)).any():
            # No point is left out of the units, so with few points they stay close to a common one.
            unit = std + (0.05 + 50 / size) * std.mean() + 1e-7 * origin.abs()
            h /= unit
        means = h.new_zeros(len(counts), width).index_add_(0, classes, h) / counts.unsqueeze(1)
        residuals = h - means[classes]
        scatter = residuals.T @ residuals
        # The ridge counts as H/10 + 1 more examples, with independent features of the typical variance.
        typical = residuals.square().mean() + 1e-3 * h.square().mean() + 1e-14 * (origin / unit).square().mean()
        scatter.diagonal().add_((width / 10 + 1) * (typical if typical > 0 else 1.0))
        identity = torch.eye(width, dtype=h.dtype, device="cpu")
        whitener = torch.linalg.solve_triangular(torch.linalg.cholesky(scatter), identity, upper=False).T

        centres, z, own = means @ whitener, h[:num_scored] @ whitener, classes[:num_scored]
        r = z - centres[own]
        growth = (counts[own].double() / (counts[own] - 1).clamp_min(1)).unsqueeze(1)  # r's leave-one-out factor
        leverage = r.square().sum(-1, keepdim=True)
        squared = torch.cdist(z, centres).square().scatter_(1, own.unsqueeze(1), growth.square() * leverage)
        along = ((z * r).sum(-1, keepdim=True) - r @ centres.T).scatter_(1, own.unsqueeze(1), growth * leverage)
        squared += growth * along.square() / (1 - growth * leverage)
        alone = (counts[own] == 1).nonzero().squeeze(1)
        squared[alone, own[alone]] = torch.inf
        for rows in _shared(blocks, size):
            apart = _without_block(z[rows], own[rows], centres, counts)
            squared[rows] = apart * (size - len(rows) + 1) / size

        tables = (origin, whitener * size**0.5 / unit.unsqueeze(1), centres * size**0.5)
        density = cls()
        density.origin, density.whitener, density.centres = (table.to(features) for table in tables)
        return density, (size * squared).to(features)


def _shared(blocks: Tensor | None, size: int) -> list[Tensor]:
    """The rows of each block that has several, but not all `size` of them, which would leave no density."""
    members = () if blocks is None else blocks.argsort(stable=True).split(blocks.bincount().tolist())
    return [rows for rows in members if 1 < len(rows) < size]


def _without_block(z: Tensor, own: Tensor, centres: Tensor, counts: Tensor) -> Tensor:
    """The d² (M, K) of whitened points z (M, H), of the classes `own`, under a density that lacks them all.

    Their leaving takes UᵀU from a scatter matrix of I, and (I - UᵀU)⁻¹ = I + Uᵀ(I - UUᵀ)⁻¹U by Woodbury's identity.
    """
    r, (present, place, leaving) = z - centres[own], own.unique(return_inverse=True, return_counts=True)
    staying = (counts[present] - leaving).to(z).unsqueeze(1)
    shift = r.new_zeros(len(present), r.shape[1]).index_add_(0, place, r) / staying.clamp_min(1)
    u = torch.cat([r, shift * staying.sqrt()])
    u = torch.linalg.qr(u, mode="r").R if len(u) > u.shape[1] else u  # the same UᵀU, in fewer rows
    inner = torch.linalg.cholesky(torch.eye(len(u), dtype=u.dtype, device="cpu") - u @ u.T)
    stretch = torch.linalg.solve_triangular(inner, u, upper=False).T
    centres = centres.index_add(0, present, -shift)
    squared = torch.cdist(z, centres).square() + torch.cdist(z @ stretch, centres @ stretch).square()
    return squared.index_fill_(1, present[staying[:, 0] == 0], torch.inf)


def log_nearest(squared: Tensor) -> Tensor:
    """`log_distance`, from the d² to each class, (B, K)."""
    return squared.amin(-1).log1p()
