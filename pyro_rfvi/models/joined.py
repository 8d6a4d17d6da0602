import re
from collections.abc import Callable, Sequence
from typing import Any

from pyro import poutine
from torch import nn

from ..data import Inputs
from .pyro_network import PyroNetwork

_OUR_SITES = r"h|f|psi|(context|f_context|weights)_\d+"


class JoinedGuide(nn.Module):
    """Each `BNN`'s guide for its own sites, followed by an autoguide for all other latents of `model`.

    The model's first argument must be the inputs that it passes to each `latent`. `auto` is the autoguide.
    The names `h`, `f`, `psi`, and `context_i`, `f_context_i` and `weights_i` for numbers i, are taken, after
    each network's prefix.

    Example::

        def model(x, group, y=None):
            f = bnn.latent(x).f[..., 0]
            effects = pyro.sample("effects", dist.Normal(0.0, 1.0).expand([8]).to_event(1))
            with pyro.plate("data", len(x)), poutine.scale(scale=bnn.num_data / len(x)):
                pyro.sample("y", dist.Normal(f + effects[group], 0.1), obs=y)

        guide = bnn.joined_guide(model, AutoNormal)
    """

    def __init__(
        self, networks: Sequence[PyroNetwork], model: Callable[..., Any], autoguide: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.bnn, self.others = networks[0], nn.ModuleList(networks[1:])
        ours = re.compile(f"({'|'.join(re.escape(bnn.prefix) for bnn in networks)})({_OUR_SITES})")
        self.auto = autoguide(poutine.block(model, hide_fn=lambda site: bool(ours.fullmatch(site["name"] or ""))))

    def forward(self, x: Inputs, *args: Any, **kwargs: Any) -> Any:
        for bnn in (self.bnn, *self.others):
            bnn.form("guide")(x)
        return self.auto(x, *args, **kwargs)
