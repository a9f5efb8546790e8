import Foundation

/// How a model takes a clip chunk by chunk. It is the twin of mil-lower's `Stream` in Python.
struct StreamSchedule: Decodable, Sendable {
    /// An input or an output that runs over time.
    struct Series: Decodable, Sendable {
        let axis: Int
        /// In each call.
        let steps: Int
        /// The steps to drop at the start.
        let delay: Int
        /// Its steps for a clip of 0, 1, 2, ... steps. Longer clips repeat the list.
        let lengths: [Int]
        /// A call's tensor lacks the axis, and is one step.
        let stacks: Bool
    }

    let chunk: Int
    let inputs: [String: Series]
    let outputs: [String: Series]
    /// The input that tells how many steps have been given after the clip's end.
    let padding: String?
    /// False for a model that was written to keep its own state.
    let isConverted: Bool
    /// Of each input that is audio, if it is known.
    let rates: [String: Int]

    func length(of series: Series, clip: Int) -> Int {
        let rest = clip % series.lengths.count
        return max((clip - rest) * series.steps / chunk + series.lengths[rest], 0)
    }

    /// How many calls give all the outputs for a clip.
    func calls(clip: Int) -> Int {
        let needed = outputs.values.map { (length(of: $0, clip: clip) + $0.delay + $0.steps - 1) / $0.steps }
        return needed.reduce((clip + chunk - 1) / chunk, max)
    }
}

extension TensorModel {
    /// Takes the next samples of a clip, of any number, and gives the steps of the outputs that they complete.
    /// An output that has none yet is left out.
    public func push(_ samples: [Float]) async throws -> [String: Tensor] { try await push(channels: [samples]) }

    /// The same for the samples of each channel. Several are averaged for a model of one, and one is copied to all.
    public func push(channels: [[Float]]) async throws -> [String: Tensor] {
        let series = try schedule().inputs
        guard series.count == 1, let name = series.keys.first else {
            throw ModelError("Push a tensor for each of the inputs \(series.keys.sorted()).")
        }
        return try await push([name: waveform(channels, for: name)])
    }

    /// The same for tensors of any length in time. An input that does not run over time is given once.
    public func push(_ pieces: [String: Tensor]) async throws -> [String: Tensor] {
        let schedule = try schedule()
        return try await model.perform { [model, streamer] in try streamer.push(pieces, schedule, model.interpreter) }
    }

    /// Ends the clip, and gives the rest of the outputs. The next piece starts another.
    public func flush() async throws -> [String: Tensor] {
        let schedule = try schedule()
        return try await model.perform { [model, streamer] in try streamer.flush(schedule, model.interpreter) }
    }

    /// The outputs for a whole clip. Any clip that was under way is dropped.
    public func process(_ clip: [String: Tensor]) async throws -> [String: Tensor] {
        let schedule = try schedule()
        return try await model.perform { [model, streamer] in
            try streamer.reset(model.interpreter)
            var found = try streamer.push(clip, schedule, model.interpreter)
            for (name, rest) in try streamer.flush(schedule, model.interpreter) {
                found[name] =
                    found[name].map { Tensor(joining: [$0, rest], along: schedule.outputs[name]!.axis) } ?? rest
            }
            return found
        }
    }

    /// None unless the arguments are a clip for a stream.
    func clip(in arguments: Arguments) throws -> [String: Tensor]? {
        let description = model.description
        guard let schedule = description.stream, let function = description.functions[description.firstFunction] else {
            return nil
        }
        var isHeard = false
        let wanted = function.inputs.filter { $0.name != schedule.padding && description.memories[$0.name] == nil }
        let values = try arguments.values(for: wanted) { url, name in
            isHeard = true
            return .tensor(try waveform(readChannels(url, rate: schedule.rates[name] ?? 0), for: name))
        }
        return schedule.isConverted || isHeard
            ? values.compactMapValues { if case .tensor(let x) = $0 { x } else { nil } } : nil
    }

    private func schedule() throws -> StreamSchedule {
        guard let found = model.description.stream else {
            throw ModelError("This model is not a stream. Convert it with --stream.")
        }
        return found
    }

    private func waveform(_ channels: [[Float]], for name: String) throws -> Tensor {
        let (mostChannels, wanted) = (8, try model.description.input(named: name).shape.map(\.most))
        guard let axis = try schedule().inputs[name]?.axis, case let count = wanted.reduce(1, *) / wanted[axis],
            count <= mostChannels
        else {
            throw ModelError("The input '\(name)' is \(wanted), which is not a waveform. Give it a tensor.")
        }
        guard let steps = channels.first?.count, channels.allSatisfy({ $0.count == steps }) else {
            throw ModelError("Give one channel of audio, or several of the same length.")
        }
        guard channels.count == count || min(channels.count, count) == 1 else {
            throw ModelError("The audio has \(channels.count) channels, but '\(name)' is \(wanted).")
        }
        let rows = channels.count == count ? channels : Array(repeating: averaged(channels), count: count)
        var shape = wanted
        shape[axis] = steps
        let inner = shape[(axis + 1)...].reduce(1, *)
        let samples = (0..<count * steps).map { at -> Float in
            let (outer, step) = (at / inner).quotientAndRemainder(dividingBy: steps)
            return rows[outer * inner + at % inner][step]
        }
        return Tensor(samples, shape: shape)
    }
}

/// Of channels that have the same length.
func averaged(_ channels: [[Float]]) -> [Float] {
    (channels.first ?? []).indices.map { at in channels.reduce(0) { $0 + $1[at] } / Float(channels.count) }
}

/// The clip that is under way. Only the model's queue uses it.
final class Streamer: @unchecked Sendable {
    private var calls = 0
    /// The steps that no call has taken, and the inputs that are no series.
    private var waiting: [String: Tensor] = [:]

    func reset(_ interpreter: Interpreter) throws {
        (calls, waiting) = (0, [:])
        try interpreter.resetState()
    }

    func push(_ pieces: [String: Tensor], _ schedule: StreamSchedule, _ interpreter: Interpreter) throws -> [String:
        Tensor]
    {
        let fitted = try pieces.map { ($0, try checked($1, for: interpreter.description.input(named: $0), schedule)) }
        for (name, piece) in fitted {
            waiting[name] =
                schedule.inputs[name].flatMap { series in
                    waiting[name].map { Tensor(joining: [$0, piece], along: series.axis) }
                } ?? piece
        }
        let ready = try steps(schedule, interpreter).min().map { $0 / schedule.chunk } ?? 0
        return try makeCalls(ready, schedule, interpreter, rest: nil)
    }

    func flush(_ schedule: StreamSchedule, _ interpreter: Interpreter) throws -> [String: Tensor] {
        let counts = try steps(schedule, interpreter)
        guard let rest = counts.first, counts.allSatisfy({ $0 == rest }) else {
            throw ModelError("The inputs do not end together.")
        }
        let clip = calls * schedule.chunk + rest
        let found = try makeCalls(clip == 0 ? 0 : schedule.calls(clip: clip) - calls, schedule, interpreter, rest: rest)
        try reset(interpreter)
        return found
    }

    /// For each series, the steps of the clip that are waiting.
    private func steps(_ schedule: StreamSchedule, _ interpreter: Interpreter) throws -> [Int] {
        try schedule.inputs.map { name, series in
            let each = try interpreter.description.input(named: name).shape[series.axis].most
            return (waiting[name]?.shape[series.axis] ?? 0) * schedule.chunk / each
        }
    }

    /// `rest` is the number of steps that are waiting, if the clip ends with them.
    private func makeCalls(_ count: Int, _ schedule: StreamSchedule, _ interpreter: Interpreter, rest: Int?) throws
        -> [String: Tensor]
    {
        let (description, start) = (interpreter.description, calls)
        let sizes = try schedule.inputs.map { ($0, $1.axis, try description.input(named: $0).shape[$1.axis].most) }
        defer {  // Also after an error, so that no step is given twice.
            for (name, axis, size) in sizes where calls > start {
                let taken = (calls - start) * size
                waiting[name] = waiting[name].map {
                    $0.stretch(along: axis, from: taken, count: max($0.shape[axis] - taken, 0))
                }
            }
        }
        var parts: [String: [Tensor]] = [:]
        for number in 0..<max(count, 0) {
            var inputs = waiting
            for (name, axis, size) in sizes {
                inputs[name] = waiting[name]?.stretch(along: axis, from: number * size, count: size)
            }
            if let name = schedule.padding, let rest {
                inputs[name] = Tensor(integers: [max((number + 1) * schedule.chunk - rest, 0)], shape: [1])
            }
            let outputs = try interpreter.call(description.firstFunction, inputs.mapValues(Value.tensor))
            for (name, series) in schedule.outputs {
                let given = try outputs.tensor(name)
                let whole = series.stacks ? Tensor(copying: given, shape: [1] + given.shape) : given
                let first = calls * series.steps - series.delay
                let end = rest.map { schedule.length(of: series, clip: start * schedule.chunk + $0) - first } ?? .max
                // Complex steps are pairs.
                let (from, width) = (max(-first, 0), whole.shape[series.axis] / series.steps)
                if case let kept = min(end, series.steps) - from, kept > 0 {
                    parts[name, default: []].append(
                        whole.stretch(along: series.axis, from: from * width, count: kept * width))
                }
            }
            calls += 1
        }
        return Dictionary(
            uniqueKeysWithValues: parts.map { ($0, Tensor(joining: $1, along: schedule.outputs[$0]!.axis)) })
    }

    private func checked(_ piece: Tensor, for input: ModelDescription.Input, _ schedule: StreamSchedule) throws
        -> Tensor
    {
        let (axis, wanted) = (schedule.inputs[input.name]?.axis, input.shape.map(\.most))
        guard piece.shape.count == wanted.count,
            wanted.indices.allSatisfy({ $0 == axis || piece.shape[$0] == wanted[$0] })
        else {
            let sizes = wanted.indices.map { $0 == axis ? "any" : "\(wanted[$0])" }.joined(separator: ", ")
            throw ModelError("The input '\(input.name)' has the shape \(piece.shape), but takes [\(sizes)].")
        }
        guard let scalar = input.scalar, scalar != piece.scalar else { return piece }
        guard scalar != .int32 else { throw ModelError("The input '\(input.name)' takes integers.") }
        return Tensor(piece.floats, shape: piece.shape, as: scalar)
    }
}

extension Tensor {
    fileprivate init(copying other: Tensor, shape: [Int]) {
        self.init(zeros: shape, of: other.scalar)
        withExtendedLifetime(other) { start.copyMemory(from: other.start, byteCount: count * scalar.size) }
    }

    fileprivate init(joining parts: [Tensor], along axis: Int) {
        var (shape, at) = (parts[0].shape, 0)
        shape[axis] = parts.reduce(0) { $0 + $1.shape[axis] }
        self.init(zeros: shape, of: parts[0].scalar)
        for part in parts {
            write(part, from: 0, count: part.shape[axis], along: axis, at: at)
            at += part.shape[axis]
        }
    }

    /// With zeros for the steps past its end.
    fileprivate func stretch(along axis: Int, from first: Int, count: Int) -> Tensor {
        var sizes = shape
        sizes[axis] = count
        let found = Tensor(zeros: sizes, of: scalar)
        found.write(self, from: first, count: min(count, shape[axis] - first), along: axis, at: 0)
        return found
    }

    private func write(_ source: Tensor, from first: Int, count: Int, along axis: Int, at place: Int) {
        guard count > 0 else { return }
        var sizes = shape
        sizes[axis] = count
        withExtendedLifetime(source) {
            copyElements(
                shape: sizes, size: scalar.size, from: source.start + first * source.strides[axis] * scalar.size,
                source.strides, to: start + place * strides[axis] * scalar.size, strides)
        }
    }
}
