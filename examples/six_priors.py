"""Six priors on two moons, each with its default settings and swapped in by one line. Saves six_priors.png."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from pyro.contrib.gp.kernels import RBF
from sklearn.datasets import make_moons

import pyro_rfvi as rfvi
from pyro_rfvi import Recipe, priors

RECIPES = [
    Recipe("TrajectoryPrior", lambda run: [priors.TrajectoryPrior(run.trajectory)], switch=0.8, snapshots=5),
    Recipe("IsotropicPrior", lambda run: [priors.IsotropicPrior()]),
    Recipe("LinearizedPrior", lambda run: [priors.LinearizedPrior(run.bnn)]),
    Recipe("EmpiricalBayesPrior", lambda run: [priors.EmpiricalBayesPrior(run.bnn)], posterior=rfvi.guides.Point),
    Recipe("GPPrior", lambda run: [priors.GPPrior(RBF(2, variance=torch.tensor(10.0)))]),
    Recipe("WeightPrior", lambda run: [priors.WeightPrior()]),
]


def main(epochs=100, resolution=200):
    torch.manual_seed(0)
    x, y = make_moons(300, noise=0.15, random_state=0)
    test = make_moons(1000, noise=0.15, random_state=1)
    network = rfvi.networks.mlp(2, 2, hidden=(64, 64))
    across, up = np.meshgrid(np.linspace(-3, 4, resolution), np.linspace(-2.5, 3, resolution))
    grid = np.column_stack([across.ravel(), up.ravel()])

    figure, axes = plt.subplots(2, 3, figsize=(12, 6.6), sharex=True, sharey=True, layout="constrained")
    results = {}
    for ax, recipe in zip(axes.flat, RECIPES, strict=True):
        bnn = rfvi.fit(network, (x, y), method=recipe, epochs=epochs, seed=0)
        scores = results[recipe.name] = rfvi.evaluate(bnn, test)
        red = bnn.predict(grid).probs[:, 1].numpy(force=True)
        image = ax.pcolormesh(across, up, red.reshape(up.shape), cmap="RdBu_r", vmin=0, vmax=1)
        ax.scatter(*x.T, c=y, s=8, cmap="coolwarm", edgecolors="white", linewidths=0.3)
        ax.set_title(f"{recipe.name}\ntest accuracy {scores['accuracy']:.3f}, NLL {scores['nll']:.3f}", fontsize=10)
    figure.colorbar(image, ax=axes, label="P(red), after calibration", shrink=0.6)
    figure.savefig("six_priors.png")
    return results


if __name__ == "__main__":
    main()
