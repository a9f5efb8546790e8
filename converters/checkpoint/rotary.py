"""The RoPE frequencies that a config asks for, in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import Array


@dataclass(frozen=True)
class Rotary:
    frequencies: Array  # Radians per position, for each pair of a head.
    reach: int  # How many positions the model was made for.
    gain: float = 1.0  # Multiplies the cos and sin tables.

    def tables(self, positions: int) -> tuple[Array, Array]:
        """cos and sin, each [positions, pairs]."""
        angles = np.outer(np.arange(positions), self.frequencies)
        return self.gain * np.cos(angles), self.gain * np.sin(angles)


def read_rotary(config: Settings, head_dim: int, max_positions: int) -> Rotary:
    # transformers 5 writes rope_parameters, but lets the older rope_scaling win where a file has both.
    spellings = {name: config.get(name) for name in ("rope_scaling", "rope_parameters")}
    spelling = "rope_scaling" if spellings["rope_scaling"] else "rope_parameters"
    if not isinstance(given := spellings[spelling] or {}, dict):
        raise config.invalid(spelling, "an object")
    rope = Settings(given, f"{spelling} of {config.where}")
    if by_layer := [name for name in ("full_attention", "sliding_attention") if rope.get(name)]:
        raise rope.unsupported(by_layer[0], "all layers must have the same RoPE")
    for settings in (config, rope):
        settings.expect("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    trained = rope.count("original_max_position_embeddings", max_positions)
    trained = config.count("original_max_position_embeddings", trained)
    plain = theta ** -(np.arange(0, head_dim, 2) / head_dim)

    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            rotary = Rotary(plain, max_positions)
        case "linear":
            factor = rope.number("factor")
            rotary = Rotary(plain / factor, max(max_positions, int(trained * factor)))
        case "llama3":
            rotary = Rotary(_llama3(rope, plain, trained), max_positions)
        case "yarn":
            factor = rope.number("factor", max_positions / trained)
            reach = max(max_positions, int(trained * factor))
            rotary = Rotary(_yarn(rope, plain, theta, trained, factor), reach, _yarn_gain(rope, factor))
        case kind:
            raise UnsupportedError(
                f"RoPE type '{kind}' in {rope.where} is not supported: the types are default, linear, llama3 and yarn"
            )
    return rotary


def _blend(plain: Array, factor: float, slowed: Array) -> Array:
    """Each frequency as it is where `slowed` is 0 or less, and divided by `factor` where it is 1 or more."""
    blended: Array = plain * (1 + np.clip(slowed, 0, 1) * (1 / factor - 1))
    return blended


def _llama3(rope: Settings, plain: Array, trained: int) -> Array:
    """Pairs that turn fewer than `low` times over the trained length are slowed, and those over `high` are not."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise rope.invalid("high_freq_factor", "at least low_freq_factor")
    turns = trained * plain / math.tau
    return _blend(plain, rope.number("factor"), (high - turns) / (high - low) if high > low else turns < low)


def _yarn(rope: Settings, plain: Array, theta: float, trained: int, factor: float) -> Array:
    """Peng et al. (2023). As in transformers, the ramp is linear in the index of the pair."""
    if theta <= 1:
        raise rope.invalid("rope_theta", "above 1")
    pairs = len(plain)
    first, last = (
        pairs * math.log(trained / (turns * math.tau), theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return _blend(plain, factor, (np.arange(pairs) - first) / (last - first or 1e-3))


def _yarn_gain(rope: Settings, factor: float) -> float:
    slope = 0.1 * math.log(max(factor, 1))
    names = ("mscale", "mscale_all_dim")
    above, below = (rope.number(name) if rope.get(name) else 0 for name in names)
    return rope.number("attention_factor", (1 + above * slope) / (1 + below * slope) if above and below else 1 + slope)
