"""Which prior predicts best? ArviZ 0.23 or 1.x compares three on a regression. Saves arviz_compare.png."""

import arviz as az
import matplotlib.pyplot as plt
import torch
from pyro.contrib.gp.kernels import RBF

import pyro_rfvi as rfvi


def waves(size):
    x = 6 * torch.rand(size, 1) - 3
    return x, torch.sin(2 * x[:, 0]) + 0.2 * torch.randn(size)


def fit_under_gp(lengthscale, train, epochs):
    prior = rfvi.priors.GPPrior(RBF(1, lengthscale=torch.tensor(lengthscale)))
    recipe = rfvi.Recipe(f"length scale {lengthscale}", lambda run: [prior], posterior=rfvi.guides.Correlated)
    return rfvi.fit(rfvi.networks.mlp(1, 1, hidden=(64, 64)), train, method=recipe, epochs=epochs, seed=0)


def main(epochs=150, lengthscales=(0.1, 1.0, 10.0)):
    torch.manual_seed(0)
    train, (x, y) = waves(200), waves(300)
    models = {f"length scale {length}": fit_under_gp(length, train, epochs) for length in lengthscales}

    # New data, since LOO cannot undo what the backbone learned from a training example.
    table = az.compare({name: rfvi.to_arviz(bnn, x, y) for name, bnn in models.items()})
    # They also give the answer directly. Trust this column where it disagrees with LOO, or ArviZ warns.
    table["test_log_prob"] = [models[name].predict(x).log_prob(y).sum().item() for name in table.index]
    print(table.round(2).to_string())

    az.plot_compare(table)
    plt.savefig("arviz_compare.png", bbox_inches="tight")
    return table


if __name__ == "__main__":
    main()
