#if canImport(CoreML)
import CoreML
import CoreVideo
import Foundation

public typealias ComputeUnits = MLComputeUnits

/// A package on Core ML. Each output is copied out at once, so no buffer of Core ML's is used again (rule N32).
final class CoreMLEngine: Engine {
    private let (compiled, isMultifunction): (URL, Bool)
    private let units: UnitChoice<MLComputeUnits>
    private var functions = LoadedFunctions<MLModel>()
    /// An MLState, which older systems lack.
    private var state: AnyObject?

    static func open(_ url: URL, description: ModelDescription, computeUnits: MLComputeUnits?) async throws
        -> any Engine
    {
        let usual: [String: MLComputeUnits] = ["CPU_AND_GPU": .cpuAndGPU, "CPU_AND_NE": .cpuAndNeuralEngine]
        let units = UnitChoice(
            computeUnits ?? usual[description.computeUnits] ?? .all, fallback: computeUnits == nil ? .cpuAndGPU : nil)
        let first = description.firstFunction
        guard !description.parts.isEmpty else {
            let engine = try await CoreMLEngine(url, description.isMultifunction, units)
            try check(metadata: engine.metadata(of: first)["mil_lower"], against: description.fingerprint)
            return engine
        }
        var engines: [any Engine] = []
        for part in description.parts {
            let engine = try await CoreMLEngine(location(of: part, in: url), description.isMultifunction, units)
            if let function = ([first] + description.functions.keys.sorted()).first(where: { part.inputs[$0] != nil }) {
                try check(metadata: engine.metadata(of: function)["mil_lower.part"], against: part.fingerprint)
            }
            engines.append(engine)
        }
        return PartsEngine(description.parts, engines: engines)
    }

    private init(_ url: URL, _ isMultifunction: Bool, _ units: UnitChoice<MLComputeUnits>) async throws {
        let isPackage = url.pathExtension == "mlpackage"
        compiled = isPackage ? try await CompiledCopies().copy(of: url) { try await MLModel.compileModel(at: $0) } : url
        (self.isMultifunction, self.units) = (isMultifunction, units)
    }

    private func metadata(of function: String) throws -> [String: String] {
        try model(for: function).modelDescription.metadata[.creatorDefinedKey] as? [String: String] ?? [:]
    }

    func resetState() { state = nil }

    func call(_ function: String, inputs: [String: Value]) throws -> [String: Value] {
        try autoreleasepool {
            let features = try MLDictionaryFeatureProvider(dictionary: inputs.mapValues(feature))
            let outputs = try predict(model(for: function), features)
            return try outputs.featureNames.reduce(into: [:]) { $0[$1] = try outputs.featureValue(for: $1).map(value) }
        }
    }

    private func predict(_ model: MLModel, _ features: any MLFeatureProvider) throws -> any MLFeatureProvider {
        guard #available(iOS 18, macOS 15, *), !model.modelDescription.stateDescriptionsByName.isEmpty else {
            return try model.prediction(from: features)
        }
        let kept = state as? MLState ?? model.makeState()
        state = kept
        return try model.prediction(from: features, using: kept)
    }

    private func model(for function: String) throws -> MLModel {
        try functions.function(function) {
            try units.load {
                let configuration = MLModelConfiguration()
                configuration.computeUnits = $0
                if #available(iOS 18, macOS 15, *), isMultifunction { configuration.functionName = function }
                return try MLModel(contentsOf: compiled, configuration: configuration)
            }
        }
    }
}

private let dataTypes: [Tensor.Scalar: MLMultiArrayDataType] = [
    .float16: .float16, .float32: .float32, .float64: .double, .int32: .int32,
]

private func feature(_ value: Value) throws -> MLFeatureValue {
    switch value {
    case .tensor(let tensor):
        // Core ML reads the tensor where it is, and keeps it alive for as long as it needs it.
        let array = try MLMultiArray(
            dataPointer: tensor.start, shape: tensor.shape.map { NSNumber(value: $0) },
            dataType: dataTypes[tensor.scalar] ?? .float32, strides: tensor.strides.map { NSNumber(value: $0) }
        ) { _ in withExtendedLifetime(tensor) {} }
        return MLFeatureValue(multiArray: array)
    case .picture(let picture):
        var made: CVPixelBuffer?
        let format = picture.channels == 1 ? kCVPixelFormatType_OneComponent8 : kCVPixelFormatType_32BGRA
        _ = CVPixelBufferCreate(nil, picture.width, picture.height, format, nil, &made)
        guard let buffer = made else { throw ModelError("There is no memory for the picture.") }
        try withRows(of: buffer, []) { picture.write(to: $0, bytesPerRow: $1) }
        return MLFeatureValue(pixelBuffer: buffer)
    case .number(let number): return MLFeatureValue(double: number)
    case .text(let text): return MLFeatureValue(string: text)
    case .scores: throw ModelError("An input cannot be a table of scores.")
    }
}

private func value(_ feature: MLFeatureValue) throws -> Value {
    if let array = feature.multiArrayValue {
        guard let scalar = dataTypes.first(where: { $0.value == array.dataType })?.key else {
            throw ModelError("An output is an array of neither floats nor Int32.")
        }
        let (shape, strides) = (array.shape.map(\.intValue), array.strides.map(\.intValue))
        guard !shape.contains(0) else { return .tensor(Tensor(zeros: shape, of: scalar)) }
        return .tensor(
            array.withUnsafeBytes { Tensor(copying: $0.baseAddress!, of: scalar, shape: shape, strides: strides) })
    }
    if let buffer = feature.imageBufferValue {
        guard CVPixelBufferGetPixelFormatType(buffer) == kCVPixelFormatType_OneComponent16Half else {
            return .picture(try Picture(buffer))
        }
        let shape = [CVPixelBufferGetHeight(buffer), CVPixelBufferGetWidth(buffer)]
        return try withRows(of: buffer, .readOnly) {
            .tensor(Tensor(copying: $0, of: .float16, shape: shape, strides: [$1 / 2, 1]))
        }
    }
    switch feature.type {
    case .dictionary:
        return .scores(feature.dictionaryValue.reduce(into: [:]) { $0["\($1.key.base)"] = $1.value.doubleValue })
    case .string: return .text(feature.stringValue)
    case .int64: return .number(Double(feature.int64Value))
    default: return .number(feature.doubleValue)
    }
}

extension Picture {
    /// From a buffer of 32BGRA, as a camera can give, or of OneComponent8.
    public init(_ buffer: CVPixelBuffer) throws {
        let format = CVPixelBufferGetPixelFormatType(buffer)
        let (width, height) = (CVPixelBufferGetWidth(buffer), CVPixelBufferGetHeight(buffer))
        guard format == kCVPixelFormatType_OneComponent8 || format == kCVPixelFormatType_32BGRA else {
            throw ModelError("A pixel buffer is neither 32BGRA nor OneComponent8.")
        }
        let isGrey = format == kCVPixelFormatType_OneComponent8
        self = try withRows(of: buffer, .readOnly) {
            try Picture(rows: $0, bytesPerRow: $1, width: width, height: height, isGrey: isGrey)
        }
    }
}

private func withRows<Result>(
    of buffer: CVPixelBuffer, _ flags: CVPixelBufferLockFlags, _ work: (UnsafeMutableRawPointer, Int) throws -> Result
) throws -> Result {
    _ = CVPixelBufferLockBaseAddress(buffer, flags)
    defer { _ = CVPixelBufferUnlockBaseAddress(buffer, flags) }
    guard let rows = CVPixelBufferGetBaseAddress(buffer) else { throw ModelError("A picture's pixels cannot be read.") }
    return try work(rows, CVPixelBufferGetBytesPerRow(buffer))
}
#endif
