"""A Bayesian network inside a Pyro model of your own: a shared curve, plus a random effect for each group."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn

from pyro_rfvi import BNN, contexts, likelihoods, priors

GROUPS, SIZE = 8, 400


def main(steps=1000):
    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    true_effects = 0.7 * torch.randn(GROUPS)
    x, group = 4 * torch.rand(SIZE, 1) - 2, torch.randint(GROUPS, (SIZE,))
    y = torch.sin(2 * x[:, 0]) + true_effects[group] + 0.2 * torch.randn(SIZE)

    # The likelihood only sizes the last layer here, since `model` observes y itself. So predictions come
    # from Predictive, and bnn.predict refuses.
    bnn = BNN(nn.Sequential(nn.Linear(1, 32), nn.Tanh()), 32, likelihoods.Gaussian(), num_data=SIZE)
    bnn.set_priors(priors.IsotropicPrior(contexts.Box(), kl_weight=0.01, std=2.0))

    def model(x, group, y=None):
        f = bnn.latent(x).f[..., 0]  # first, and outside any plate
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("groups", GROUPS):
            effects = pyro.sample("effects", dist.Normal(0.0, spread))
        # The prior's term weighs kl_weight · SIZE, so scale a minibatch up to SIZE too.
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=SIZE / len(x)):
            pyro.sample("y", dist.Normal(f + effects[group], noise), obs=y)

    guide = bnn.joined_guide(model, AutoNormal)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.05 ** (1 / steps)})
    svi = SVI(model, guide, optimizer, TraceMeanField_ELBO())
    for _ in range(steps):
        svi.step(x, group, y)

    draws = Predictive(model, guide=guide, num_samples=200, return_sites=["effects", "noise", "y"])(x, group)
    # A constant can move between f and the effects, so only their differences are identified.
    effects = draws["effects"] - draws["effects"].mean(-1, keepdim=True)
    true_effects -= true_effects.mean()
    print("group   true   estimated")
    for index, (true, estimates) in enumerate(zip(true_effects, effects.T, strict=True)):
        print(f"{index:5}  {true:5.2f}   {estimates.mean():5.2f} ± {estimates.std():.2f}")
    print(f"noise   0.20   {draws['noise'].mean():5.2f} ± {draws['noise'].std():.2f}")
    low, high = draws["y"].quantile(torch.tensor([0.05, 0.95]), dim=0)
    print(f"90% predictive intervals hold {((low <= y) & (y <= high)).float().mean():.0%} of the targets")
    return true_effects, effects


if __name__ == "__main__":
    main()
