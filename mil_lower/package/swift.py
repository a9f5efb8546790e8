"""The Swift that calls a package. Names appear only inside string literals, so none can become code."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from mil_lower.apple import Model_pb2
from mil_lower.package.stages import suppression_of
from mil_lower.package.targets import oldest_systems
from mil_lower.workflow.data import SOLE_FUNCTION
from mil_lower.workflow.picture import Picture

Place: TypeAlias = tuple[str, str]  # A function, and one of its image inputs.
Options: TypeAlias = Mapping[Place, str]  # Vision's option that frames it.

_ARRAY = Model_pb2.ArrayFeatureType
_DATA_TYPES = {_ARRAY.FLOAT16: "float16", _ARRAY.DOUBLE: "double", _ARRAY.INT8: "int8", _ARRAY.INT32: "int32"}
_ACCESSORS = {
    "multiArrayType": "multiArrayValue!",
    "imageType": "imageBufferValue!",
    "dictionaryType": "dictionaryValue",
    "sequenceType": "sequenceValue!",
    "stringType": "stringValue",
    "int64Type": "int64Value",
    "doubleType": "doubleValue",
}
_UNITS = {
    "CPU_AND_GPU": ".cpuAndGPU  // Its state may fail on the Neural Engine.",
    "CPU_AND_NE": ".cpuAndNeuralEngine  // If it fails to load, try .cpuAndGPU.",
}
_FITS = {"crop": ".centerCrop", "stretch": ".scaleFill", "keep": ".scaleFill"}
_CLASSES = (
    "let classes = (request.results ?? []).compactMap { $0 as? VNClassificationObservation }",
    "for found in classes.prefix(5) {",
    "    print(found.identifier, found.confidence)",
    "}",
)
_OBJECTS = (
    "let objects = (request.results ?? []).compactMap { $0 as? VNRecognizedObjectObservation }",
    "for found in objects {  // Vision's boxes are in 0...1 from the bottom left.",
    "    print(found.labels[0].identifier, found.labels[0].confidence * found.confidence, found.boundingBox)",
    "}",
)


def swift_example(
    path: Path, spec: Any, framings: Mapping[Place, Picture] | None = None, units: str = "ALL"
) -> str | None:
    """A function that loads the package and calls it: through Vision if it classifies or detects in a picture.

    None if Vision cannot frame a picture as the package needs.
    """
    entries = list(spec.description.functions) or [spec.description]
    options: dict[Place, str] = {}
    for entry in entries:
        for feature in (feature for feature in entry.input if feature.type.HasField("imageType")):
            place = getattr(entry, "name", SOLE_FUNCTION), feature.name
            picture = (framings or {}).get(place, Picture("crop" if suppression_of(spec) is None else "stretch"))
            is_flexible = picture.fit == "keep" and feature.type.imageType.WhichOneof("SizeFlexibility")
            if picture.fit not in _FITS or min(picture.share or [1]) < 1 or picture.filter == "nearest" or is_flexible:
                return None
            options[place] = _FITS[picture.fit]
    by_vision = _vision_request(spec, options)
    body = by_vision or _calls(entries, bool(spec.description.functions), options, _UNITS.get(units))
    return "\n".join(
        [
            "import CoreML",
            *(["import Vision"] if options else []),
            "",
            "// Add the package to the app's target, and Xcode compiles it. It needs {} or {}.".format(
                *oldest_systems(spec.specificationVersion)
            ),
            f"func predict({'imageURL: URL' if options else ''}) throws {{",
            f'    let url = Bundle.main.url(forResource: {literal(path.resolve().stem)}, withExtension: "mlmodelc")!',
            *(f"    {line}".rstrip() for line in body),
            "}",
        ]
    )


def _vision_request(spec: Any, options: Options) -> list[str]:
    """Empty unless the package labels a picture and needs nothing else."""
    suppression, description = suppression_of(spec), spec.description
    thresholds = {}
    if suppression is not None:
        thresholds[suppression.confidenceThresholdInputFeatureName] = suppression.confidenceThreshold
        thresholds[suppression.iouThresholdInputFeatureName] = suppression.iouThreshold
    given = {feature.name: thresholds[feature.name] for feature in description.input if feature.name in thresholds}
    kinds = [feature.type.WhichOneof("Type") for feature in description.input if feature.name not in given]
    if kinds != ["imageType"] or description.state or (suppression is None and not description.predictedFeatureName):
        return []
    entries = ", ".join(f"{literal(name)}: {value}" for name, value in given.items())
    return [
        "let model = try VNCoreMLModel(for: MLModel(contentsOf: url))  // Keep it from call to call.",
        *[f"model.featureProvider = try MLDictionaryFeatureProvider(dictionary: [{entries}])"] * bool(given),
        "let request = VNCoreMLRequest(model: model)",
        f"request.imageCropAndScaleOption = {next(iter(options.values()))}",
        "try VNImageRequestHandler(url: imageURL).perform([request])",
        *(_CLASSES if suppression is None else _OBJECTS),
    ]


def _calls(entries: list[Any], several: bool, options: Options, units: str | None) -> list[str]:
    """Calls each function once."""
    lines = []
    states: dict[tuple[bytes, ...], str] = {}  # Functions that declare the same states share them.
    for index, entry in enumerate(entries, 1):
        tag = str(index) if several else ""
        lines += [""] * several + [f"let configuration{tag} = MLModelConfiguration()"] * bool(several or units)
        if several:
            lines.append(f"configuration{tag}.functionName = {literal(entry.name)}")
        if units:
            lines.append(f"configuration{tag}.computeUnits = {units}")
        configuration = f", configuration: configuration{tag}" * bool(several or units)
        lines.append(f"let model{tag} = try MLModel(contentsOf: url{configuration})")
        key = tuple(sorted(state.name.encode() + state.type.SerializeToString() for state in entry.state))
        if key and key not in states:
            states[key] = f"state{tag}"
            lines.append(f"let state{tag} = model{tag}.makeState()  // Keep it from call to call.")
        lines += _call(entry, tag, states.get(key), options)
    return lines


def _call(entry: Any, tag: str, state: str | None, options: Options) -> list[str]:
    lines = [f"var inputs{tag}: [String: Any] = [:]"]
    for feature in entry.input:
        name, array = literal(feature.name), feature.type.multiArrayType
        if feature.type.HasField("imageType"):
            constraint = f"model{tag}.modelDescription.inputDescriptionsByName[{name}]!.imageConstraint!"
            option = options[getattr(entry, "name", SOLE_FUNCTION), feature.name]
            lines.append(f"inputs{tag}[{name}] = try MLFeatureValue(")
            lines.append(f"    imageAt: imageURL, constraint: {constraint},")
            lines.append(f"    options: [.cropAndScale: VNImageCropAndScaleOption{option}.rawValue])")
        else:
            value = f"MLMultiArray(shape: {list(array.shape)}, dataType: .{_DATA_TYPES.get(array.dataType, 'float32')})"
            lines.append(f"inputs{tag}[{name}] = try {value}  // Fill it: it starts undefined.")
    using = f", using: {state}" if state else ""
    lines.append(f"let features{tag} = try MLDictionaryFeatureProvider(dictionary: inputs{tag})")
    lines.append(f"let outputs{tag} = try model{tag}.prediction(from: features{tag}{using})")
    for feature in entry.output:
        accessor = _ACCESSORS.get(feature.type.WhichOneof("Type"), "description")
        lines.append(f"print(outputs{tag}.featureValue(for: {literal(feature.name)})!.{accessor})")
    return lines


def literal(text: str) -> str:
    def escaped(character: str) -> str:
        if "\ud800" <= character <= "\udfff":  # A byte of a file name that is not UTF-8.
            return "\\u{fffd}"
        return (
            f"\\{character}"
            if character in '"\\'
            else character
            if character.isprintable()
            else f"\\u{{{ord(character):x}}}"
        )

    return f'"{"".join(map(escaped, text))}"'
