"""Each data set as one pair of tensors. Frozen networks' features are computed once, and kept on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pandas as pd
import torch
import typer
from sklearn import datasets
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_rfvi import networks

from .. import data

Pair = tuple[Tensor, Tensor]

IMAGE_ENCODER, TEXT_ENCODER = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Folders:
    data: Path | None
    features: Path

    def csv(self, name: str) -> pd.DataFrame:
        if self.data is None or not (self.data / name).exists():
            raise typer.BadParameter(f"{name} has no download: pass --data with that file.")
        return pd.read_csv(self.data / name)

    def kept(self, name: str, compute: Callable[[], Pair]) -> Pair:
        if not (file := self.features / f"{name}.pt").exists():
            self.features.mkdir(parents=True, exist_ok=True)
            with torch.no_grad():
                torch.save(compute(), file)
        return torch.load(file)


Source = Callable[[Folders], Pair]


def bundled(name: str) -> Source:
    """One of the sets that come with scikit-learn."""

    def read(_: Folders) -> Pair:
        x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        return _encoded(pd.DataFrame(x)), _targets(pd.Series(y))

    return read


def table(name: str, drop: tuple[str, ...] = (), amounts: bool = False) -> Source:
    """A table whose last column is the target."""

    def read(folders: Folders) -> Pair:
        frame = folders.csv(f"tables/{name}.csv").drop(columns=list(drop))
        return _encoded(frame.iloc[:, :-1]), _targets(frame.iloc[:, -1].astype(float if amounts else str))

    return read


def uci(name: str) -> Source:
    def read(folders: Folders) -> Pair:
        train, test = data.uci(folders.data, name, 0)
        return torch.cat([train.tensors[0], test.tensors[0]]), torch.cat([train.tensors[1], test.tensors[1]])

    return read


def pixels(name: str, split: str = "train") -> Source:
    @cache
    def read(folders: Folders) -> Pair:
        images = data.images(folders.data, name, split).rows(0, 16_000)
        x = images.x.float()
        return (x - x.mean()) / x.std(), images.y.flatten()

    return read


def image_features(name: str, split: str, size: int) -> Source:
    def compute(folders: Folders) -> Pair:
        network, preprocessing = networks.from_timm(IMAGE_ENCODER, 1)
        network.reset_classifier(0)
        images = data.images(folders.data, name, split).rows(0, 5000)
        images = replace(images, size=size, mean=preprocessing.mean, std=preprocessing.std)
        return torch.cat([network.eval()(x) for x, _ in DataLoader(images, 32)]), images.y

    return lambda folders: folders.kept(name, lambda: compute(folders))


def text_features(name: str) -> Source:
    """The mean of each text's token embeddings, at unit length."""

    def compute(folders: Folders) -> Pair:
        from transformers import AutoModel, AutoTokenizer

        tokenizer, network = AutoTokenizer.from_pretrained(TEXT_ENCODER), AutoModel.from_pretrained(TEXT_ENCODER)
        frame = folders.csv(f"text/{name}/train.csv").sort_values("text", key=lambda texts: texts.str.len())
        sums = []
        for start in range(0, len(frame), 128):
            tokens = tokenizer(frame["text"][start : start + 128].tolist(), padding=True, return_tensors="pt")
            sums.append((network(**tokens).last_hidden_state * tokens["attention_mask"].unsqueeze(-1)).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)), _targets(frame["label"].astype(str))

    return lambda folders: folders.kept(name, lambda: compute(folders))


def _encoded(frame: pd.DataFrame) -> Tensor:
    """Standardised numbers, with blanks at the mean, and one-hot text."""
    numbers = frame.select_dtypes("number")
    frame = frame.astype(dict.fromkeys(numbers.columns, float))
    frame[numbers.columns] = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    return torch.tensor(pd.get_dummies(frame).to_numpy("float32"))


def _targets(column: pd.Series) -> Tensor:
    if column.dtype == float:
        return torch.tensor(column.to_numpy("float32"))
    return torch.tensor(pd.factorize(column, sort=True)[0])
