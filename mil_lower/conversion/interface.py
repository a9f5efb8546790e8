"""The inputs and outputs that an app sees: the boundary, with images and classifier outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mil_lower.conversion.classifier import add_probabilities, distinct_labels
from mil_lower.conversion.images import give_planes, read_framing, read_images, take_planes
from mil_lower.conversion.labels import read_labels
from mil_lower.conversion.options import Options
from mil_lower.converters.source import Presets, Source
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.legalize.boundary import wrap_boundary
from mil_lower.legalize.wide_integers import fit_wide_integers
from mil_lower.lowering.target import Target
from mil_lower.package.candidates import Detector
from mil_lower.package.description import enumerated_cases
from mil_lower.package.manifest import Signature
from mil_lower.package.pixels import Pixels
from mil_lower.samples.audio import channels_of, time_axis
from mil_lower.samples.guessing import with_guessed_meanings
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Meaning, Workflow
from mil_lower.workflow.maps import Depth
from mil_lower.workflow.meanings import ClassScores, Values
from mil_lower.workflow.picture import Enlarged, NewPicture, Picture


@dataclass(frozen=True)
class Interface:
    """The user's options over the model's own presets, setting by setting."""

    images: Mapping[str, Any]
    labels: Sequence[str]
    classifier: str | None  # The output that holds the scores.
    io: str
    sample_rate: int | None
    detector: Detector | None = None  # Known once the model has been run on a photo.

    @classmethod
    def of(cls, options: Options, presets: Presets) -> Interface:
        images = options.images
        if presets.images and isinstance(images, Mapping):
            given = {name: item if isinstance(item, Mapping) else {"order": item} for name, item in images.items()}
            images = {
                name: {**presets.images.get(name, {}), **given.get(name, {})} for name in (*presets.images, *given)
            }
        detects = options.detector is not None or presets.detector
        labels = options.labels or read_labels(presets.labels or (presets.detector_labels if detects else ()) or None)
        return cls(images, labels or (), options.classifier or presets.classifier, options.io, options.sample_rate)

    @cached_property
    def class_names(self) -> Sequence[str]:
        """The labels as the package gives them."""
        return self.labels if self.detector else distinct_labels(self.labels)


def complete_workflow(source: Source, interface: Interface, signatures: Mapping[str, Signature]) -> Workflow:
    """With what the interface tells of the inputs and outputs, and with guesses for the other outputs."""
    inputs, first = dict(source.workflow.inputs), dict[str, Meaning]()
    function, graph = next(iter(source.functions.items()))
    signature = signatures[function]
    for port in (port for one in signatures.values() for port in one.inputs):
        if port.image:
            own = source.workflow.media(Picture).get(port.name, Picture("stretch" if signature.detector else "crop"))
            picture = read_framing(port.name, interface.images[port.name], own)
            inputs[port.name] = replace(picture, layout=port.image.layout)
        elif interface.sample_rate and port.name in graph.inputs and _is_waveform(port.name, graph, source.workflow):
            rate = int(interface.sample_rate)
            inputs[port.name] = replace(source.workflow.media(Audio).get(port.name, Audio(rate)), rate=rate)
    outputs = dict(source.workflow.outputs)
    if classifier := signature.classifier:
        scores = classifier.scores
        meaning = ClassScores(activation="softmax" if classifier.softmax else "none")
        # A multi-label checkpoint's classifier reads the sigmoid of its logits, but the answer is made of the logits.
        if scores == source.presets.classifier:
            scores, meaning = next(
                ((k, m) for k, m in outputs.items() if isinstance(m, ClassScores)), (scores, meaning)
            )
        first[scores] = replace(meaning, labels=list(interface.labels))
    shown = [port.name for port in signature.outputs if port.image and not _keeps(port.image, outputs.get(port.name))]
    outputs = first | outputs | first | dict.fromkeys(shown, NewPicture())
    workflow = with_guessed_meanings(replace(source.workflow, inputs=inputs, outputs=outputs), source.functions)
    if workflow.media(Picture) and not workflow.outputs and len(graph.outputs) == 1:  # It may be an embedding.
        return replace(workflow, outputs=dict.fromkeys(graph.outputs, Values()))
    return workflow


def _is_waveform(name: str, graph: Graph, workflow: Workflow) -> bool:
    if workflow.stream is None:
        return time_axis(graph.inputs[name].type) is not None
    series = workflow.stream.inputs.get(name)
    return series is not None and channels_of(graph.inputs[name].type, series.axis) is not None


def _keeps(image: Pixels, meaning: Meaning | None) -> bool:
    """Whether an output still has its meaning as this image. A depth must have the model's own numbers."""
    is_unchanged = image.floats and (image.scale, image.mean, image.std) == (1, [0], [1])
    return isinstance(meaning, Enlarged) or (isinstance(meaning, Depth) and is_unchanged)


def wrap_interface(graph: Graph, interface: Interface, target: Target, source: Source) -> tuple[Graph, Signature]:
    """As `wrap_boundary`, for one of the functions of `source`."""
    if interface.classifier is not None and not interface.labels:
        raise InvalidError("a classifier needs its labels: pass --labels FILE")
    if interface.labels and len(source.functions) > 1:
        raise UnsupportedError("a package with several functions cannot be a classifier: leave out --labels")
    graph, integers = fit_wide_integers(graph)
    images, inner, classifier = read_images(graph, _images_of(graph, interface, source)), graph, None
    if interface.labels and not interface.detector:
        inner, classifier = add_probabilities(
            inner, len(interface.labels), interface.classifier, source.presets.final_scores
        )
    for name, picture in source.workflow.media(Picture).items():
        if (picture.shortest or picture.target) and name in images:  # The default size is that of a square picture.
            images[name].default_side = picture.own_size((1, 1))[0]
    taken = {name: pixels for name, pixels in images.items() if name in graph.inputs}
    given = {name: pixels for name, pixels in images.items() if name not in taken}
    inner = give_planes(take_planes(inner, taken) if taken else inner, given)
    halved = {*graph.inputs, *graph.outputs} - set(images) if interface.io == "fp16" else ()
    outer, signature = wrap_boundary(inner, target, {*halved, *(name for name in given if given[name].floats)})
    enumerated_cases(outer, target.max_shapes)  # So that a refusal does not wait for the measuring.

    for ports, values, pictures in ((signature.inputs, graph.inputs, taken), (signature.outputs, graph.outputs, given)):
        for port in (port for port in ports if port.name in pictures):
            port.image, port.dtype = pictures[port.name], values[port.name].dtype.name
            port.shape = [port.carried["NCHW".index(axis)] for axis in port.image.layout]
            if carried := port.ranges.get("carried"):
                port.ranges["shape"] = [carried["NCHW".index(axis)] for axis in port.image.layout]
    signature.detector, signature.integers = interface.detector, integers
    if classifier:
        signature.classifier, classifier.probabilities = classifier, signature.outputs.pop().feature
    return outer, signature


def _images_of(graph: Graph, interface: Interface, source: Source) -> Any:
    """Without those that only its other functions have."""
    if not isinstance(interface.images, Mapping):
        return interface.images
    others = {name for one in source.functions.values() for name in (*one.inputs, *one.outputs)}
    others -= {*graph.inputs, *graph.outputs}
    return {name: settings for name, settings in interface.images.items() if name not in others}
