"""Residual networks in their CIFAR form: a 3x3 stem and no max-pool. They take images of any size."""

from collections.abc import Sequence

from torch import nn


def resnet20(num_classes: int) -> nn.Sequential:
    """ResNet-20 with projection shortcuts: (B, 3, H, W) → 64 features → (B, num_classes)."""
    return _resnet((3, 3, 3), num_classes, in_channels=3, width=16)


def resnet18(num_classes: int, in_channels: int = 3, width: int = 64) -> nn.Sequential:
    """ResNet-18: (B, in_channels, H, W) → 8·width features → (B, num_classes)."""
    return _resnet((2, 2, 2, 2), num_classes, in_channels, width)


def resnet50(num_classes: int, width: int = 64) -> nn.Sequential:
    """ResNet-50: (B, 3, H, W) → 32·width features → (B, num_classes)."""
    return _resnet((3, 4, 6, 3), num_classes, in_channels=3, width=width, bottleneck=True)


def _resnet(
    depths: Sequence[int], num_classes: int, in_channels: int, width: int, bottleneck: bool = False
) -> nn.Sequential:
    """Stage i has `depths[i]` blocks; each stage after the first halves the image and doubles the width."""
    from torchvision.models.resnet import BasicBlock, Bottleneck

    block = Bottleneck if bottleneck else BasicBlock
    network = nn.Sequential(*_convolution(in_channels, width, size=3, stride=1), nn.ReLU(inplace=True))
    channels = width
    for stage, depth in enumerate(depths):
        planes = width * 2**stage
        out_channels = planes * block.expansion
        for stride in [2 if stage else 1] + [1] * (depth - 1):
            reshapes = stride > 1 or channels != out_channels
            shortcut = _convolution(channels, out_channels, size=1, stride=stride) if reshapes else None
            network.append(block(channels, planes, stride, shortcut))
            channels = out_channels
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, num_classes)])


def _convolution(in_channels: int, out_channels: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    )
