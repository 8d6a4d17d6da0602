"""The default learning rates."""

import math

from ..models import BNN

TRANSFORMER_RATE, TRANSFORMER_WIDTH = 5e-5, 768
"""AdamW's rate for a pretrained transformer of BERT's width, as in Hugging Face's own trainer.

At another width it is multiplied by 768 / width, between 0.5 and 2.
"""


def default_rates(bnn: BNN, optimizer: str, pretrained: bool, head_fits: bool) -> tuple[float, float]:
    """The backbone's and the last layer's learning rates. Each is a tenth if that part is trained already.

    AdamW's rate is 1.5 / √(number of weights), between 0.001 and 0.01. SGD's is 0.1, or 0.01 for regression.
    """
    size = sum(parameter.numel() for parameter in bnn.parameters() if parameter.requires_grad)
    rate = min(max(1.5 / math.sqrt(size), 1e-3), 1e-2)
    narrowness = min(max(TRANSFORMER_WIDTH / bnn.num_features, 0.5), 2)
    gentle = TRANSFORMER_RATE * narrowness if _has_attention(bnn) else rate / 10
    if optimizer == "sgd":
        rate = 0.1 if bnn.likelihood.is_discrete else 0.01
        gentle = rate / 10
    return gentle if pretrained else rate, rate / 10 if head_fits else rate


def _has_attention(bnn: BNN) -> bool:
    return any("Attention" in type(layer).__name__ for layer in bnn.backbone.modules())
