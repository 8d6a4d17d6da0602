"""The papers' networks, pretrained ones from timm, and cutting the head off any other."""

from .cut import cut_head
from .pretrained import from_timm
from .resnet import resnet18, resnet20, resnet50
from .small import mlp, small_cnn

__all__ = ["cut_head", "from_timm", "mlp", "resnet18", "resnet20", "resnet50", "small_cnn"]
