"""Runs a saved package in NumPy. It shows what the program means, not what a chip does with it."""

from mil_lower.simulator.registry import UndefinedError
from mil_lower.simulator.simulator import Call, Simulator
from mil_lower.simulator.state import State

__all__ = ["Call", "Simulator", "State", "UndefinedError"]
