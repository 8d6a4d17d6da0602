"""R-FVI in a training loop of your own, made of stock Pyro parts."""

import pyro
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from pyro_rfvi import BNN, Trajectory, contexts, evaluate, likelihoods, priors


def main(epochs=50):
    pyro.set_rng_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
    train, validation, test = random_split(digits, [0.7, 0.1, 0.2])
    loader = DataLoader(train, batch_size=64, shuffle=True)

    backbone = nn.Sequential(nn.Linear(64, 128), nn.ReLU())
    bnn = BNN(backbone, num_features=128, likelihood=likelihoods.Categorical(10), num_data=len(train))
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 3e-3}), TraceMeanField_ELBO())
    trajectory, switch = Trajectory(bnn), int(0.8 * epochs)

    for epoch in range(1, epochs + 1):
        for x, y in loader:
            svi.step(x, y)  # with no prior set, this is phase I: a point estimate
        if switch - 5 < epoch <= switch:
            trajectory.record(loader)
        if epoch == switch:  # phase II; pass other priors, or several, to swap
            bnn.set_priors(priors.TrajectoryPrior(trajectory, contexts.Adversarial(radius=0.1), kl_weight=1e-3))

    bnn.calibrate(validation)
    scores = evaluate(bnn, test, ood={"noise": torch.rand(500, 64)})
    for name, score in scores.items():
        print(f"{name:20} {score:.3f}")
    return scores


if __name__ == "__main__":
    main()
