"""Deployment targets. Inside mil-lower a target is its iOS version."""

from __future__ import annotations

from mil_lower.graph.errors import InvalidError

SPECIFICATION_VERSIONS = {16: 7, 17: 8, 18: 9, 26: 10}  # Rule A18.
_MACOS = {15: 12, 16: 13, 17: 14, 18: 15, 26: 26}


def parse_target(text: str) -> int:
    names = {f"iOS{ios}": ios for ios in SPECIFICATION_VERSIONS}
    names |= {f"macOS{_MACOS[ios]}": ios for ios in SPECIFICATION_VERSIONS}
    for name, ios in names.items():
        if name.lower() == str(text).lower().replace(" ", "").removesuffix(".0"):
            return ios
    raise InvalidError(f"target '{text}' is not one of {', '.join(names)}")


def oldest_systems(specification_version: int) -> tuple[str, str]:
    """The oldest iOS and macOS that load an ML program of this version."""
    ios = max((ios for ios, version in SPECIFICATION_VERSIONS.items() if version <= specification_version), default=15)
    return f"iOS{ios}", f"macOS{_MACOS[ios]}"
