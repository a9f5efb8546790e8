"""The inputs and outputs that an app sees: the boundary, with images and classifier outputs."""

from __future__ import annotations

from mil_lower.conversion.classifier import add_probabilities
from mil_lower.conversion.images import give_planes, read_images, take_planes
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.legalize.boundary import wrap_boundary
from mil_lower.legalize.wide_integers import fit_wide_integers
from mil_lower.lowering.target import Target
from mil_lower.package.candidates import Detector
from mil_lower.package.description import enumerated_cases
from mil_lower.package.manifest import Signature
from mil_lower.package.options import Options


def wrap_interface(graph: Graph, options: Options, target: Target, source: Source) -> tuple[Graph, Signature]:
    """As `wrap_boundary`, for one of the functions of `source`."""
    if options.classifier is not None and not options.labels:
        raise InvalidError("a classifier needs its labels: pass --labels FILE")
    if options.labels and len(source.functions) > 1:
        raise UnsupportedError("a package with several functions cannot be a classifier: leave out --labels")
    graph, integers = fit_wide_integers(graph)
    images, inner, classifier = read_images(graph, options.images), graph, None
    detector = options.detector if isinstance(options.detector, Detector) else None
    if detector:  # Its boxes are relative to the whole picture.
        images[detector.image].stretched = True
    elif options.labels:
        inner, classifier = add_probabilities(
            inner, len(options.labels), options.classifier, source.presets.final_scores
        )
    taken = {name: pixels for name, pixels in images.items() if name in graph.inputs}
    given = {name: pixels for name, pixels in images.items() if name not in taken}
    inner = give_planes(take_planes(inner, taken) if taken else inner, given)
    halved = {*graph.inputs, *graph.outputs} - set(images) if options.io == "fp16" else ()
    outer, signature = wrap_boundary(inner, target, halved)
    enumerated_cases(outer, target.max_shapes)  # So that a refusal does not wait for the measuring.

    for ports, values, pictures in ((signature.inputs, graph.inputs, taken), (signature.outputs, graph.outputs, given)):
        for port in (port for port in ports if port.name in pictures):
            port.image, port.dtype = pictures[port.name], values[port.name].dtype.name
            port.shape = [port.carried["NCHW".index(axis)] for axis in port.image.layout]
            if carried := port.ranges.get("carried"):
                port.ranges["shape"] = [carried["NCHW".index(axis)] for axis in port.image.layout]
    signature.detector, signature.integers = detector, integers
    signature.sample_rate = None if options.sample_rate is None else int(options.sample_rate)
    if classifier:
        signature.classifier, classifier.probabilities = classifier, signature.outputs.pop().feature
    return outer, signature
