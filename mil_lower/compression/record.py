"""What was done to a package's weights and what that cost, as the package records it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from mil_lower.comparison.losses import Loss
from mil_lower.package.reading import SavedPackage
from mil_lower.package.stored_json import from_data

UNCOMPRESSED = "float"


@dataclass(frozen=True)
class StoredLayer:
    name: str
    format: str  # A name that `--weights` takes, or "float".
    size: int  # In bytes.
    snr_db: float | None  # Of the layer's own result, or of its weights if it was not calibrated.
    loss: float | None = None  # Under a budget: its estimated part of the KL divergence, or of noise over signal.


@dataclass(frozen=True)
class Compression:
    calibrated_on: str | None
    measured_on: str | None  # None if the model could not be run.
    outputs: list[Loss] = field(default_factory=list)
    layers: list[StoredLayer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    factor_bytes: int = 0  # The part of the layers' sizes that the program holds as plain constants.
    chats: list[Loss] = field(default_factory=list)  # As `outputs`, on built-in chats.

    @classmethod
    def of(cls, package: SavedPackage) -> Compression | None:
        data = package.manifest.compression if package.manifest else None
        return None if data is None else from_data(data, cls, "record of its compression")

    def __post_init__(self) -> None:
        figures = [n for layer in self.layers for n in (layer.size, layer.snr_db or 0, layer.loss or 0)]
        if any(abs(n) >= 1e30 for n in [*figures, self.factor_bytes]) or not str(self):
            raise ValueError("a layer's figure is not finite")

    def __str__(self) -> str:
        formats = ", ".join(f"{n} {name}" for name, n in sorted(Counter(one.format for one in self.layers).items()))
        how = f"calibrated on {self.calibrated_on}" if self.calibrated_on else "rounded without calibration"
        lines = [f"Weights: {formats}; {how}."]
        if self.measured_on:
            lines += [f"What compression cost, on {self.measured_on}:", *(f"  {x.name}: {x}" for x in self.outputs)]
        lines += [f"  {x.name}, on {x.rows:,} tokens of built-in chats: {x}" for x in self.chats]
        return "\n".join([*lines, *self.notes])
