/// Any package, called on tensors and pictures under the source model's names. Their types are the package's.
public final class TensorModel: ModelTask {
    public let model: Model
    let streamer = Streamer()

    public init(_ model: Model) { self.model = model }

    /// A model with state keeps it from call to call.
    public func predict(_ inputs: [String: Value], function: String? = nil) async throws -> [String: Value] {
        try await model.perform { [model] in
            try model.interpreter.call(function ?? model.description.firstFunction, inputs)
        }
    }

    /// Sets any state to zeros, and drops any clip that is under way.
    public func reset() async throws {
        try await model.perform { [model, streamer] in try streamer.reset(model.interpreter) }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        if let clip = try clip(in: arguments) { return try await process(clip).mapValues(Value.tensor) }
        let function = arguments.function ?? model.description.firstFunction
        let inputs = try arguments.values(for: model.description.functions[function]?.inputs ?? [])
        return try await predict(inputs, function: function)
    }
}

/// As nested lists of numbers, or as the plain value.
extension Value: Encodable {
    private struct Nested<Element: Encodable>: Encodable {
        let values: ArraySlice<Element>
        let shape: ArraySlice<Int>

        func encode(to encoder: any Encoder) throws {
            guard shape.count > 1, let count = shape.first else { return try Array(values).encode(to: encoder) }
            let size = shape.dropFirst().reduce(1, *)
            try (0..<count).map { Nested(values: values.dropFirst($0 * size).prefix(size), shape: shape.dropFirst()) }
                .encode(to: encoder)
        }
    }

    public func encode(to encoder: any Encoder) throws {
        switch self {
        case .tensor(let x) where x.scalar == .int32:
            try Nested(values: x.integers[...], shape: x.shape[...]).encode(to: encoder)
        case .tensor(let x): try Nested(values: x.floats[...], shape: x.shape[...]).encode(to: encoder)
        case .picture(let picture):
            let shape = [picture.height, picture.width] + (picture.channels == 3 ? [3] : [])
            try Nested(values: picture.pixels[...], shape: shape[...]).encode(to: encoder)
        case .number(let number): try number.encode(to: encoder)
        case .text(let text): try text.encode(to: encoder)
        case .scores(let scores):
            // Through a container, or an encoder's strategy for keys would respell the labels.
            var container = encoder.singleValueContainer()
            try container.encode(scores)
        }
    }
}
