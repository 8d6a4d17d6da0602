"""R-FVI's prior and posterior on two moons, drawn as in Figure 2 of the R-FVI paper. Saves two_moons.png."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import make_moons

import pyro_rfvi as rfvi


def main(epochs=100, resolution=250):
    torch.manual_seed(0)
    x, y = make_moons(300, noise=0.15, random_state=0)
    bnn = rfvi.fit(rfvi.networks.mlp(2, 2, hidden=(64, 64)), (x, y), method="rfvi", epochs=epochs, seed=0)

    across, up = np.meshgrid(np.linspace(-2, 3, resolution), np.linspace(-1.5, 2, resolution))
    grid = np.column_stack([across.ravel(), up.ravel()])

    figure, axes = plt.subplots(2, 2, figsize=(9, 6), sharex=True, sharey=True, layout="constrained")
    maps = {}
    for (left, right), (name, prior) in zip(axes, {"Prior": bnn.priors[0], "Posterior": None}.items(), strict=True):
        probs = rfvi.function_draws(bnn, grid, prior, draws=100).softmax(-1)[..., 1].numpy()  # (draws, points)
        mean, variance = maps[name] = probs.mean(0).reshape(up.shape), probs.var(0).reshape(up.shape)
        figure.colorbar(left.pcolormesh(across, up, mean, cmap="RdBu_r", vmin=0, vmax=1))
        figure.colorbar(right.pcolormesh(across, up, variance, cmap="Greens", vmin=0), format="%.1e")
        left.set_title(f"{name}: mean of P(red)")
        right.set_title(f"{name}: variance of P(red)")
    for ax in axes.flat:
        ax.scatter(*x.T, c=y, s=10, cmap="coolwarm", edgecolors="white", linewidths=0.4)
    figure.savefig("two_moons.png")
    return maps


if __name__ == "__main__":
    main()
