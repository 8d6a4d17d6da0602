"""A prior of your own: where the data end, fall back on a law that you trust. Saves own_prior.png."""

import matplotlib.pyplot as plt
import pyro.distributions as dist
import torch

import pyro_rfvi as rfvi


class NearLaw(rfvi.priors.Prior):
    """f(x) ~ N(law(x), std²) at each point."""

    needs_inputs = True

    def __init__(self, law, std, **options):
        super().__init__(**options)
        self.law, self.std = law, std

    def distribution(self, points):
        return dist.Normal(self.law(points.inputs), self.std).to_event(1)  # batch (M,), event (Q,)


def main(epochs=300):
    torch.manual_seed(0)
    x = 2 * torch.rand(100, 1) - 1
    y = torch.sin(x[:, 0]) + 0.05 * torch.randn(100)
    grid = torch.linspace(-5, 5, 201).unsqueeze(1)

    def build(run):  # priors act on the network's outputs, and `fit` standardises the targets
        def law(x):
            return run.bnn.likelihood.ideal_outputs(torch.sin(x))

        return [NearLaw(law, std=0.3, context=rfvi.contexts.Box(-5.0, 5.0), kl_weight=1.0)]

    errors, (figure, ax) = {}, plt.subplots(figsize=(7, 4), layout="constrained")
    network = rfvi.networks.mlp(1, 1, hidden=(64, 64))
    for name, method in {"no prior": "map", "NearLaw": rfvi.Recipe("near-law", build)}.items():
        bnn = rfvi.fit(network, (x, y), method=method, epochs=epochs, seed=0)
        rfvi.plots.functions(bnn, grid, label=name, ax=ax)
        errors[name] = rfvi.evaluate(bnn, (grid, torch.sin(grid[:, 0])))["rmse"]
        print(f"{name}: RMSE {errors[name]:.3f} from -5 to 5")
    ax.scatter(x, y, s=4, color="black", zorder=4)
    figure.savefig("own_prior.png")
    return errors


if __name__ == "__main__":
    main()
