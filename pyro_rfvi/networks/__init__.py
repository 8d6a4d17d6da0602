"""The papers' networks, pretrained ones from timm, and cutting the head off any other."""

from pyro_rfvi.networks.cut import cut_head
from pyro_rfvi.networks.pretrained import from_timm
from pyro_rfvi.networks.resnet import resnet18, resnet20, resnet50
from pyro_rfvi.networks.small import mlp, small_cnn

__all__ = ["cut_head", "from_timm", "mlp", "resnet18", "resnet20", "resnet50", "small_cnn"]
