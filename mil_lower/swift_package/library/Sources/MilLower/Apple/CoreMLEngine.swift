#if canImport(CoreML)
import CoreML
import CoreVideo
import Foundation

public typealias ComputeUnits = MLComputeUnits

/// A package on Core ML. Each output is copied out at once, so no buffer of Core ML's is used again (rule N32).
final class CoreMLEngine: Engine {
    private let (compiled, description): (URL, ModelDescription)
    private let computeUnits: MLComputeUnits
    private var functions = LoadedFunctions<MLModel>()
    /// An MLState, which older systems lack.
    private var state: AnyObject?

    init(_ url: URL, description: ModelDescription, computeUnits: MLComputeUnits?) async throws {
        let isPackage = url.pathExtension == "mlpackage"
        compiled = isPackage ? try await CompiledCopies().copy(of: url) { try await MLModel.compileModel(at: $0) } : url
        self.description = description
        // A model with state may fail to load if the Neural Engine is among its compute units.
        self.computeUnits = computeUnits ?? (description.hasState ? .cpuAndGPU : .all)
        let entries = try model(for: description.firstFunction).modelDescription.metadata[.creatorDefinedKey]
        try description.check(metadata: (entries as? [String: String])?["mil_lower"])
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
        let configuration = MLModelConfiguration()
        configuration.computeUnits = computeUnits
        if #available(iOS 18, macOS 15, *), description.isMultifunction { configuration.functionName = function }
        return try functions.function(function) { try MLModel(contentsOf: compiled, configuration: configuration) }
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
    if let buffer = feature.imageBufferValue { return .picture(try Picture(buffer)) }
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
