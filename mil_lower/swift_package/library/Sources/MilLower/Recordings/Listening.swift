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
    func run(_ window: ArraySlice<Float>, on model: Model) throws -> [String: Value] {
        let input = try row(in: model.description)
        try check(window)
        guard window.count <= input.longest else {
            throw ModelError("The audio has \(window.count) samples, but a window holds \(input.longest).")
        }
        var samples = Array(window)
        let faintest: Float = 0x1p-24  // In Float16. The recording's own silence is no padding.
        if zerosArePadding && abs(samples[samples.count - 1]) < faintest { samples[samples.count - 1] = faintest }
        let (padded, shape) = input.padded(samples, with: 0)
        return try model.interpreter.run([name: .tensor(Tensor(padded, shape: shape + (isChannelLast ? [1] : [])))])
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
    let frames: Frames?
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
    private let (longest, overlap): (Int, Double)

    init(_ model: Model) throws {
        let ends = try model.description.details(Ends<Recording, Meaning>.self)
        let windows = try Windows.of(model.description)
        (self.model, recording, meaning) = (model, ends.input, ends.output)
        (frames, overlap) = (windows?.frames ?? Frames(span: 1, step: 1), windows?.overlap ?? 0)
        longest = try recording.longest(in: model.description)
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
            guard audio.count > longest else {
                return try result(audio[...]).rows(frames.count(in: audio.count)).map(keep)
            }
            let length = longest / frames.step
            let left = Int((Double(length) * overlap).rounded(.toNearestOrEven))
            let right = max(left, (frames.span - 1) / frames.step)  // These reach beyond the window.
            guard left + right < length else { throw ModelError("The model's window is too short to be joined.") }
            var (found, start, isLast) = ([Kept](), 0, false)
            while !isLast {
                let window = audio[(start * frames.step)...].prefix(length * frames.step)
                isLast = window.endIndex == audio.count
                let (first, end) = (start > 0 ? left : 0, isLast ? frames.count(in: window.count) : length - right)
                if first < end { found += try result(window).rows(end).dropFirst(first).map(keep) }
                start += length - left - right
            }
            return found
        }
    }

    private func result(_ window: ArraySlice<Float>) throws -> Tensor {
        try recording.run(window, on: model).tensor(model.description.firstOutput)
    }
}
