"""A novelty score of your own, beside the built-in ones: train on the digits 0 to 6, then flag 7, 8 and 9."""

import torch
from sklearn.datasets import load_digits

import pyro_rfvi as rfvi
from pyro_rfvi import novelty


class Angle(novelty.Score):
    """1 - cos of the angle between an input's features and the nearest class mean."""

    def fit(self, p, data):
        # Only the training rows give the means, so the held-out rows' scores are fair thresholds for `is_novel`.
        features, classes = data.features[data.num_held_out :], data.classes[data.num_held_out :]
        self.means = torch.stack([features[classes == label].mean(0) for label in classes.unique()])
        return self(p)

    def forward(self, p):
        return 1 - torch.cosine_similarity(p.features[:, None], self.means, dim=-1).amax(1)


def main(epochs=40):
    torch.manual_seed(0)
    pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
    x, known = pixels.float() / 16, (digits < 7).nonzero()[:, 0]
    parts = known[torch.randperm(len(known))].tensor_split([700, 950])
    train, held_out, test = ((x[rows], digits[rows]) for rows in parts)
    unseen = x[digits >= 7]
    bnn = rfvi.fit(rfvi.networks.mlp(64, 7, hidden=(128,)), train, validation=held_out, epochs=epochs, seed=0)

    results = {}
    for score in (Angle(), novelty.Joint(), novelty.Mahalanobis(), novelty.KNN(), novelty.Energy(), novelty.Entropy()):
        bnn.calibrate(held_out, familiar=train, novelty=score)
        auroc = rfvi.evaluate(bnn, test, ood={"unseen": unseen})["auroc_unseen"]
        false_alarms, caught = (bnn.predict(inputs).is_novel(0.05).float().mean() for inputs in (test[0], unseen))
        print(f"{type(score).__name__:12} AUROC {auroc:.3f}, flags {false_alarms:3.0%} of 0-6 and {caught:.0%} of 7-9")
        results[type(score).__name__] = auroc, false_alarms, caught
    return results


if __name__ == "__main__":
    main()
