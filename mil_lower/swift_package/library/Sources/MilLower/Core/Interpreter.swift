/// Runs a workflow on an engine. It is the twin of mil-lower's `Interpreter` in Python.
final class Interpreter {
    let description: ModelDescription
    /// The tokens that the memories hold.
    var held: [Int] = []
    /// The pictures among them, and among those that are read next.
    var shown: [Sight.Shown] = []
    /// The slots that calls have reached since position 0, with padding.
    private(set) var written = 0
    /// Asked before each call.
    var isCancelled: () -> Bool = { false }

    private let engine: any Engine
    private var memories: [String: HostMemory] = [:]

    init(_ description: ModelDescription, engine: any Engine) {
        (self.description, self.engine) = (description, engine)
    }

    /// One call, under the source's names, with any memories that the host holds.
    func call(_ name: String, _ inputs: [String: Value]) throws -> [String: Value] {
        guard let function = description.functions[name] else {
            throw ModelError("The model has no function '\(name)'.")
        }
        if isCancelled() { throw CancellationError() }
        var features = inputs.filter { given in !function.inputs.contains { $0.name == given.key } }
        if let filler = function.filler { features[filler] = .tensor(Tensor(zeros: [1], of: .float32)) }
        for input in function.inputs {
            if let given = inputs[input.name] ?? features[input.feature] {
                features[input.feature] = try checked(given, for: input)
            } else if let memory = description.memories[input.name] {
                features[input.feature] = .tensor(memories[input.name, default: HostMemory(memory)].tensor(for: input))
            } else if input.name == description.stream?.padding {
                features[input.feature] = .tensor(Tensor(integers: [0], shape: [1]))
            } else {
                throw ModelError("The input '\(input.name)' is missing.")
            }
        }
        var position = 0
        if let slots = try description.generate?.slots(of: name, given: inputs, written: written) {
            (position, written) = (slots.lowerBound, max(slots.lowerBound == 0 ? 0 : written, slots.upperBound))
        }
        var outputs: [String: Value] = [:]
        for (feature, value) in try engine.call(name, inputs: features) {
            outputs[function.outputs[feature] ?? feature] = value
        }
        for (key, memory) in description.memories {
            if let output = memory.output, case .tensor(let new) = outputs[output] {
                try memories[key, default: HostMemory(memory)].store(new, at: position)
            }
        }
        return outputs
    }

    /// The outputs of the `Call` stages. Of several, only those are made that read some of the inputs. What a call takes
    /// from one that is not made must be among the inputs too.
    func run(_ inputs: [String: Value]) throws -> [String: Value] {
        held = []
        var outputs: [String: Value] = [:]
        for name in description.calls {
            var given = inputs
            if description.calls.count > 1, let function = description.functions[name] {
                let (names, takes) = (function.inputs.map(\.name), function.takes ?? [])
                given = inputs.filter { names.contains($0.key) }
                for taken in takes { given[taken] = outputs[taken] ?? given[taken] }
                let own = names.filter { !takes.contains($0) && description.memories[$0] == nil }
                guard (own.isEmpty ? takes : own).contains(where: { given[$0] != nil }) else { continue }
            }
            outputs.merge(try call(name, given)) { _, new in new }
        }
        return outputs
    }

    func resetState() throws {
        (held, written, memories) = ([], 0, [:])
        try engine.resetState()
    }

    /// Core ML may end the app over an input that does not fit.
    private func checked(_ value: Value, for input: ModelDescription.Input) throws -> Value {
        var (shape, fitted) = ([Int](), value)
        switch (value, input.scalar) {
        case (.tensor(let tensor), .some(let scalar)):
            shape = tensor.shape
            guard tensor.scalar == scalar || scalar != .int32 else {
                throw ModelError("The input '\(input.name)' takes integers.")
            }
            fitted = tensor.scalar == scalar ? value : .tensor(Tensor(tensor.floats, shape: shape, as: scalar))
        case (.picture(let given), .none):
            var picture = try given.with(channels: input.shape.count == 2 ? 1 : 3)
            picture = try input.framing.map { try $0.frame(picture, in: $0.size(for: given, in: input)) } ?? picture
            fitted = .picture(picture)
            shape = [picture.height, picture.width] + (picture.channels == 3 ? [3] : [])
        default:
            throw ModelError("The input '\(input.name)' takes \(input.scalar == nil ? "a picture" : "a tensor").")
        }
        guard shape.count == input.shape.count, zip(shape, input.shape).allSatisfy({ $1.fitting($0) == $0 }) else {
            let sizes = input.shape.map {
                $0.listed.isEmpty && $0.least < $0.most
                    ? "\($0.least)...\($0.most)" : $0.listed.isEmpty ? "\($0.most)" : "\($0.listed)"
            }
            throw ModelError(
                "The input '\(input.name)' has the shape \(shape), but takes [\(sizes.joined(separator: ", "))].")
        }
        return fitted
    }
}

/// A memory that the host holds. One that is appended to grows with the number of slots that the functions take.
struct HostMemory {
    private let memory: ModelDescription.Memory
    private var current = Tensor(zeros: [0, 0, 0, 0], of: .float16)

    init(_ memory: ModelDescription.Memory) { self.memory = memory }

    /// Slots that were never written are zeros, since a NaN would spread even from a masked one.
    mutating func tensor(for input: ModelDescription.Input) -> Tensor {
        if case let shape = input.shape.map(\.most), current.shape != shape {
            let old = current
            current = Tensor(zeros: shape, of: input.scalar ?? .float16)
            if memory.appends { copyRows(of: old, at: 0) }
        }
        return current
    }

    mutating func store(_ new: Tensor, at position: Int) throws {
        guard memory.appends else {
            current = new
            return
        }
        guard new.scalar == .float16, new.shape.count == 4, [0, 1, 3].allSatisfy({ new.shape[$0] == memory.shape[$0] })
        else {
            throw ModelError("The model writes \(new.scalar)\(new.shape) to a memory of float16\(memory.shape).")
        }
        copyRows(of: new, at: position)
    }

    /// Rows past the last slot come from padding.
    private func copyRows(of source: Tensor, at slot: Int) {
        var shape = source.shape
        shape[2] = min(shape[2], current.shape[2] - slot)
        guard shape[2] > 0 else { return }
        withExtendedLifetime(source) {
            let target = current.start + 2 * slot * shape[3]
            copyElements(shape: shape, size: 2, from: source.start, source.strides, to: target, current.strides)
        }
    }
}
