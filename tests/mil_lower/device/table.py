"""Three cases in the form of tests/cases. The stand-in's "unlucky" faults strike the middle one."""

from dataclasses import dataclass

import numpy as np

from mil_lower import graph as g


@dataclass
class Case:
    name: str
    feeds: dict
    precisions: tuple

    def graph(self):
        net = g.Graph(self.name)
        net.output("y", net.input("x", "float32", (2,)) * 2)
        return net


def all_cases():
    return [
        Case("first", {"x": np.float32([1, 2])}, ("fp32", "fp16")),
        Case("unlucky", {"x": np.float32([13, 13])}, ("fp32",)),
        Case("last", {"x": np.float32([3, 4])}, ("fp16",)),
    ]
