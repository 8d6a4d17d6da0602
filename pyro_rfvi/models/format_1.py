"""The migration of what release 0.1.0 saved: its model files, its checkpoints and its `state_dict`s."""

from dataclasses import replace
from typing import Any

import torch

from ..data import InputSpec
from ..data.depth import FULL_16_BITS
from ..novelty.channel_stats import convolutions
from ..runtime.fitted import encode

_RENAMED = {
    "scale": "scaling.scale",
    "spread": "scaling.spread",
    "evidence_layer": "discriminant.layer",
    "novelties": "conformal.novelty",
    "surprises": "conformal.nonconformity",
    "mean_features": "conformal.score.mean_features",
    "usual": "conformal.score.moments",
} | {
    f"{old}_{table}": f"conformal.score.{new}.{table}"
    for old, new in (("of_appearance", "far"), ("of_classes", "by_class"), ("of_all", "pooled"))
    for table in ("origin", "whitener", "centres")
}
_JOINT = {"near_weight": 0.5, "far_weight": 4.0, "far_threshold": 2.0, "far_sharpness": 1.5}
_CHANNEL_STATS = {"max_channels": 128, "min_side": 14}


def upgrade_state(model: Any, state: dict[str, Any], prefix: str) -> None:
    """Give the calibration's buffers to its parts, in place, with the constants that they were fitted under."""
    if not all(f"{prefix}calibration.{name}" in state for name in _RENAMED):
        return
    old = {name: state.pop(f"{prefix}calibration.{name}") for name in _RENAMED}
    added = {f"calibration.{_RENAMED[name]}": value for name, value in old.items()} | {
        "calibration._extra_state": encode({"with_discriminant": model.calibration.with_discriminant}),
        "calibration.discriminant.origin": old["of_appearance_origin"],
        "calibration.scaling.offset": old["scale"].new_empty(0),
        "calibration.conformal._extra_state": encode({"kind": "Joint", "is_built_in": True}),
        "calibration.conformal.score._extra_state": encode(_JOINT),
    }
    if hasattr(model, "channel_stats"):
        added["channel_stats._extra_state"] = encode({"positions": model.channel_stats.positions} | _CHANNEL_STATS)
    if hasattr(model, "has_outside_likelihood"):
        added["has_outside_likelihood"] = torch.tensor(False, device=old["scale"].device)
    state |= {prefix + name: value for name, value in added.items()}


def read_description(model: Any, description: dict[str, Any]) -> None:
    """Give a model that was built from a file the settings that the file has outside its tensors."""
    recipe = description["recipe"]
    model.input_spec = InputSpec(recipe.get("input_shape"), recipe.get("columns"))
    model.calibration.with_discriminant = bool(recipe.get("evidence"))
    if model.preprocessing is not None:
        model.preprocessing = replace(model.preprocessing, ranges=FULL_16_BITS)
    if "profiled" in description:
        layers = map(model.backbone.get_submodule, description["profiled"])
        model.channel_stats.positions = list(map(convolutions(model.backbone).index, layers))
