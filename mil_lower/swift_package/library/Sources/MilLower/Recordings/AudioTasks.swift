import Foundation

/// Tells what a recording of any length holds.
public final class AudioClassifier: ModelTask {
    private let listening: Listening<ClassScores>

    public init(_ model: Model) throws { listening = try Listening(model) }

    public var sampleRate: Int { listening.recording.rate }

    /// The likeliest classes, or with nil all of them, for samples in -1...1 at `sampleRate`.
    public func classify(_ samples: [Float], topK: Int? = nil) async throws -> [Classification] {
        let scores = try await listening.meanOfWindows(in: samples).prefix(listening.meaning.labels.count)
        return listening.meaning.ranked(listening.meaning.probabilities(Array(scores)), topK: topK)
    }

    public func classify(_ url: URL, topK: Int? = nil) async throws -> [Classification] {
        try await classify(readAudio(url, rate: sampleRate), topK: topK)
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        try await classify(arguments.file())
    }
}

/// Gives a vector for each frame of a recording of any length.
public final class AudioFeatureExtractor: ModelTask {
    private let listening: Listening<ModelDescription.End>

    public init(_ model: Model) throws { listening = try Listening(model) }

    public var sampleRate: Int { listening.recording.rate }

    /// For samples in -1...1 at `sampleRate`.
    public func features(of samples: [Float]) async throws -> [[Float]] {
        try await listening.joinedFrames(in: samples) { $0 }
    }

    public func features(of url: URL) async throws -> [[Float]] {
        try await features(of: readAudio(url, rate: sampleRate))
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        [try await features(of: arguments.file())]
    }
}

/// A word or a letter, with its times in seconds from the start of the recording.
public struct TimedText: Sendable, Equatable {
    public let text: String
    public let start: Double
    public let end: Double
}

/// The answer of a model that transcribes.
struct Transcribed: Encodable, Sendable {
    struct Chunk: Encodable {
        let text: String
        let timestamp: [Double]
    }

    let text: String
    let chunks: [Chunk]?

    init(_ text: String, _ timed: [TimedText]?) {
        (self.text, chunks) = (text, timed?.map { Chunk(text: $0.text, timestamp: [$0.start, $0.end]) })
    }
}

/// Transcribes a recording of any length letter by letter, as wav2vec 2.0 does (CTC).
public final class CTCSpeechModel: ModelTask {
    private struct Letters: Decodable {
        /// By class, with "" for the blank.
        let letters: [String]
        /// The letter between two words, and what the text has between two letters.
        let space: String
        let separator: String
        let lower: Bool
        let tidies: Bool
    }

    private let listening: Listening<Letters>

    public init(_ model: Model) throws { listening = try Listening(model) }

    public var sampleRate: Int { listening.recording.rate }

    /// Of samples in -1...1 at `sampleRate`.
    public func transcribe(_ samples: [Float]) async throws -> String {
        let meaning = listening.meaning
        let joined = try await letters(in: samples).map(\.text).joined(separator: meaning.separator)
        let text = (meaning.lower ? joined.lowercased() : joined).trimmingCharacters(in: .whitespacesAndNewlines)
        return meaning.tidies ? tidied(text) : text
    }

    public func transcribe(_ url: URL) async throws -> String { try await transcribe(readAudio(url, rate: sampleRate)) }

    public func words(in samples: [Float]) async throws -> [TimedText] {
        try await letters(in: samples).split { $0.text == listening.meaning.space }.map { word in
            let text = word.map(\.text).joined(separator: listening.meaning.separator)
            return TimedText(text: text, start: word[word.startIndex].start, end: word[word.endIndex - 1].end)
        }
    }

    /// A run of frames with the same best class writes its letter once.
    public func letters(in samples: [Float]) async throws -> [TimedText] {
        let spelled = listening.meaning.letters
        let best = try await listening.joinedFrames(in: samples) { spelled[$0.firstIndex(of: $0.max() ?? 0) ?? 0] }
        func seconds(_ frame: Int) -> Double { Double(frame * listening.frames.step) / Double(sampleRate) }
        return runs(of: Array(best.indices)) { best[$0] == best[$1] }.filter { !best[$0[0]].isEmpty }.map {
            TimedText(text: best[$0[0]], start: seconds($0[0]), end: seconds($0[0] + $0.count))
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let samples = try readAudio(arguments.file(), rate: sampleRate)
        return Transcribed(try await transcribe(samples), arguments.timestamps ? try await words(in: samples) : nil)
    }
}
