"""Transfer learning on a folder with one subfolder of images for each class. Saves transfer.png.

Usage: python examples/transfer.py FOLDER [--network resnet18.a1_in1k] [--fine-tune]
"""

import argparse

import matplotlib.pyplot as plt
import torch
from torch.utils.data import random_split
from torchvision.datasets import ImageFolder

import pyro_rfvi as rfvi


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--network", default="resnet18.a1_in1k", help="a timm name; its weights are downloaded")
    parser.add_argument("--fine-tune", action="store_true", help="train the backbone too, which wants a GPU")
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args(arguments)

    images = ImageFolder(options.folder)  # no transform: the model keeps timm's own preprocessing
    train, test = random_split(images, [0.8, 0.2], torch.Generator().manual_seed(0))
    bnn = rfvi.fit(options.network, train, freeze_backbone=not options.fine_tune, epochs=options.epochs, seed=0)

    p, y = bnn.predict(test), [images.targets[index] for index in test.indices]
    accuracy = (p.label.cpu() == torch.tensor(y)).float().mean().item()
    print(f"On {len(y)} test images: accuracy {accuracy:.3f}, NLL {-p.log_prob(y).mean():.3f}. The most novel:")
    for row in p.novelty.argsort(descending=True)[:5]:
        path, _ = images.samples[test.indices[row]]
        print(f"  {path}: {bnn.class_names[p.label[row]]}, {p.probs[row].max():.0%}")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    rfvi.plots.history(bnn, ax=left)
    rfvi.plots.reliability(p, y, ax=middle)
    rfvi.plots.accuracy_coverage(p, y, ax=right)
    figure.savefig("transfer.png")
    return bnn, accuracy


if __name__ == "__main__":
    main()
