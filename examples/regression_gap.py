"""A regression with a gap in its data: which posterior admits that it knows nothing there? Saves regression_gap.png."""

import matplotlib.pyplot as plt
import torch

import pyro_rfvi as rfvi


def truth(x):
    return 20 + 5 * torch.sin(2 * x[:, 0])


def main(epochs=300, methods=("map", "rfvi", "tfvi-gp")):
    torch.manual_seed(0)
    x = torch.cat([-3 + 2 * torch.rand(100, 1), 1 + 2 * torch.rand(100, 1)])
    y = truth(x) + 0.5 * torch.randn(len(x))
    grid = torch.linspace(-4.5, 4.5, 301).unsqueeze(1)
    network = rfvi.networks.mlp(1, 1, hidden=(64, 64))

    figure, axes = plt.subplots(1, len(methods), figsize=(12, 3.8), sharey=True, squeeze=False, layout="constrained")
    predictions = {}
    for ax, method in zip(axes.flat, methods, strict=True):
        bnn = rfvi.fit(network, (x, y), method=method, epochs=epochs, validation=0.2, seed=0).cpu()
        p = predictions[method] = bnn.predict(grid)
        ax.fill_between(grid[:, 0], *p.interval(0.95), alpha=0.25, linewidth=0, label="95% interval")
        ax.plot(grid, p.mean, label="mean")
        ax.plot(grid, truth(grid), "k--", linewidth=1, label="truth")
        ax.scatter(x, y, s=4, color="black")
        novel = grid[p.is_novel(0.1)]
        ax.plot(novel, torch.full_like(novel, 11), "|", color="tab:red", label="is_novel(0.1)")
        ax.set(title=f'method="{method}"', xlabel="x", ylim=(10, 32))
    axes[0, 0].legend(frameon=False, ncols=2)
    figure.savefig("regression_gap.png")
    return grid, predictions


if __name__ == "__main__":
    main()
