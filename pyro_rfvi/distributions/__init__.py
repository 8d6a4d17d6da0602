"""The distribution over the last layer's weights, and those over outputs that follow from it."""

from .head import Head, with_bias
from .normal import CorrelatedNormal, diagonal_normal, joint_normal
