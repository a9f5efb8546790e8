/// A recording as an input: samples in -1...1.
struct Recording: Decodable, Sendable {
    let name: String
    let rate: Int
    /// The fewest samples of which the model makes something.
    let least: Int
    /// The package ignores the zeros at the end.
    let zerosArePadding: Bool
    /// The input has an axis of one channel after the samples.
    let isChannelLast: Bool

    /// The most samples in a window.
    func longest(in model: ModelDescription) throws -> Int { try row(in: model).longest }

    func check(_ samples: ArraySlice<Float>) throws {
        guard samples.count >= least else {
            throw ModelError("The audio has \(samples.count) samples, but the model needs at least \(least).")
        }
        guard samples.allSatisfy(\.isFinite) else {
            throw ModelError("The audio has samples that are NaN or infinite.")
        }
    }

    /// Calls the model on one window, which is padded to the shortest length that fits.
    func run(_ window: ArraySlice<Float>, on model: Model, with others: [String: Value] = [:]) throws -> [String: Value]
    {
        let input = try row(in: model.description)
        try check(window)
        guard window.count <= input.longest else {
            throw ModelError("The audio has \(window.count) samples, but a window holds \(input.longest).")
        }
        var samples = Array(window)
        let faintest: Float = 0x1p-24  // In Float16. The recording's own silence is no padding.
        if zerosArePadding && abs(samples[samples.count - 1]) < faintest { samples[samples.count - 1] = faintest }
        let (padded, shape) = input.padded(samples, with: 0)
        let tensor = Tensor(padded, shape: shape + (isChannelLast ? [1] : []))
        return try model.interpreter.run(others.merging([name: .tensor(tensor)]) { $1 })
    }

    private func row(in model: ModelDescription) throws -> ModelDescription.Input {
        var input = try model.input(named: name)
        if isChannelLast { input.shape.removeLast() }
        return input
    }
}

/// Where in a recording the rows of an output lie.
struct Frames: Decodable, Sendable {
    /// The samples that the first frame needs, and from one to the next.
    let span: Int
    let step: Int

    func count(in samples: Int) -> Int { samples < span ? 0 : (samples - span) / step + 1 }
}

/// The stage that reads one stretch of a recording after another.
struct Windows: Decodable, Sendable {
    /// Windows that follow one another, for an encoder that is given its own past.
    struct Chunks: Decodable {
        /// From each, and its samples before the first of those.
        let frames: Int
        let lead: Int
        /// The inputs that are the last call's outputs, and at first zeros.
        let carried: [String]
    }

    let frames: Frames?
    let chunks: Chunks?
    /// The share at each end of a window whose frames are taken from its neighbour.
    let overlap: Double
    let thresholds: Thresholds
    /// The code for each.
    let languageNames: [String: String]

    static func of(_ description: ModelDescription) throws -> Windows? {
        struct Windowed: Decodable { let windows: Windows? }
        return try description.details(Windowed.self).windows
    }
}

/// What the tasks that read a recording with one call for each window have in common.
struct Listening<Meaning: Decodable & Sendable>: Sendable {
    let (model, recording, meaning): (Model, Recording, Meaning)
    let frames: Frames
    let (longest, overlap, chunks): (Int, Double, Windows.Chunks?)

    init(_ model: Model) throws {
        let ends = try model.description.details(Ends<Recording, Meaning>.self)
        let windows = try Windows.of(model.description)
        (self.model, recording, meaning) = (model, ends.input, ends.output)
        (frames, overlap) = (windows?.frames ?? Frames(span: 1, step: 1), windows?.overlap ?? 0)
        (longest, chunks) = (try recording.longest(in: model.description), windows?.chunks)
    }

    /// Of the first output's first row, over the fewest windows that cover the audio. They are spread evenly.
    func meanOfWindows(in audio: [Float]) async throws -> [Float] {
        try await model.perform {
            let (count, last) = (max((audio.count + longest - 1) / longest, 1), max(audio.count - longest, 0))
            let rows = try (0..<count).map {
                try result(audio[(last * $0 / max(count - 1, 1))...].prefix(longest)).floats
            }
            return rows[0].indices.map { at in Float(rows.reduce(0) { $0 + Double($1[at]) } / Double(count)) }
        }
    }

    /// Each frame of the audio once, as `keep` makes it. Those near a window's ends are taken from its neighbours.
    func joinedFrames<Kept: Sendable>(
        in audio: [Float], keep: @escaping @Sendable ([Float]) -> Kept
    ) async throws -> [Kept] {
        try await model.perform {
            var (stream, found) = (FrameStream(self), [Kept]())
            try stream.add(audio) { found += $0.map(keep) }
            try stream.finish { found += $0.map(keep) }
            return found
        }
    }

    private func result(_ window: ArraySlice<Float>) throws -> Tensor {
        try recording.run(window, on: model).tensor(model.description.firstOutput)
    }
}

/// Each frame of a recording once, as its samples come. Only one window's samples are held.
struct FrameStream<Meaning: Decodable & Sendable> {
    typealias Receive = ([[Float]]) throws -> Void

    /// So far.
    private(set) var samples = 0
    private let listening: Listening<Meaning>
    /// A window has `size` samples and gives `length` frames. Its first `left` and last `right` lack context.
    private let (size, length, left, right): (Int, Int, Int, Int)
    private var (held, past): (ArraySlice<Float>, [String: Value])
    /// The window's first frame, and the first that has not been given.
    private var (start, done) = (0, 0)

    init(_ listening: Listening<Meaning>) {
        let (frames, chunks) = (listening.frames, listening.chunks)
        self.listening = listening
        length = chunks?.frames ?? listening.longest / frames.step
        size = chunks == nil ? length * frames.step : listening.longest
        left = Int((Double(length) * listening.overlap).rounded(.toNearestOrEven))
        right = max(left, (frames.span - 1) / frames.step)  // These reach beyond the window.
        (held, past) = (ArraySlice(repeating: 0, count: chunks?.lead ?? 0), [:])
    }

    mutating func add(_ piece: [Float], receive: Receive) throws {
        held = held.isEmpty ? piece[...] : held + piece
        samples += piece.count
        while held.count > (start > 0 ? size : listening.longest) {
            guard left + right < length else { throw ModelError("The model's window is too short to be joined.") }
            try receive(next(held.prefix(size), until: length - right))
        }
        held = ArraySlice(Array(held))
    }

    mutating func finish(receive: Receive) throws {
        let (count, least) = (listening.frames.count(in: samples), listening.recording.least)
        if samples < least { try listening.recording.check(held.suffix(samples)) }
        while done < count && held.count >= least { try receive(next(held, until: count - start)) }
    }

    private mutating func next(_ window: ArraySlice<Float>, until end: Int) throws -> [[Float]] {
        let (model, hop) = (listening.model, max(length - left - right, 0))
        for name in listening.chunks?.carried ?? [] where past[name] == nil {
            past[name] = try model.description.zeros(for: name)
        }
        let found = try listening.recording.run(window, on: model, with: past)
        for name in past.keys { past[name] = .tensor(try found.tensor("next_" + name)) }
        let output = model.description.calls.count > 1 ? "encoded" : model.description.firstOutput
        let rows = Array(try found.tensor(output).rows(end).dropFirst(done - start))
        (held, start, done) = (held.dropFirst(hop * listening.frames.step), start + hop, done + rows.count)
        return rows
    }
}

extension ModelDescription {
    func zeros(for name: String) throws -> Value {
        .tensor(Tensor(zeros: try input(named: name).shape.map(\.most), of: .float32))
    }

    /// The stage that is called over and over, if there is one.
    func loop<Stage: Decodable>(_ type: Stage.Type) throws -> Stage? { try details(Looped<Stage>.self).loop }
}

private struct Looped<Stage: Decodable>: Decodable { let loop: Stage? }
