import Foundation

public struct SpeechSegment: Sendable {
    /// In seconds from the start of the recording.
    public let start: Double
    public let end: Double
    /// With the space that parts it from the segment before. Empty if the model has no tokenizer.
    public let text: String
    public let tokens: [Int]
    /// The code that was given or detected, such as "en".
    public let language: String
    /// Its window filled the decoder's context, so words are missing.
    public let isCutShort: Bool
}

/// How to transcribe.
public struct SpeechOptions: Sendable {
    /// Whisper then writes English, whatever is spoken.
    public var translates: Bool
    /// Audio that fits in one window is cut into segments too.
    public var timestamps: Bool
    /// In place of the checkpoint's.
    public var thresholds: Thresholds?
    /// The temperatures at which a window that fails the thresholds is tried again, unless the first attempt samples.
    public var fallback: [Double]

    public init(
        translates: Bool = false, timestamps: Bool = false, thresholds: Thresholds? = nil,
        fallback: [Double] = [0.2, 0.4, 0.6, 0.8, 1]
    ) {
        (self.translates, self.timestamps) = (translates, timestamps)
        (self.thresholds, self.fallback) = (thresholds, fallback)
    }
}

/// A model that generates the text of a window at a time, as Whisper and Moonshine do.
///
/// Streams take turns. The methods that block must not be called from two threads, or while a stream is running.
public final class SpeechModel: ModelTask {
    /// What can be known without loading the model.
    struct Facts: Sendable {
        let (stage, timestamps, windows): (Generate, Timestamps?, Windows)
        let (recording, longest): (Recording, Int)

        init(_ description: ModelDescription) throws {
            guard let stage = description.generate, let windows = try Windows.of(description) else {
                throw ModelError("This model does not transcribe by windows.")
            }
            recording = try description.details(Ends<Recording, ModelDescription.End>.self).input
            (self.stage, timestamps, self.windows) = (stage, description.timestamps, windows)
            longest = try recording.longest(in: description)
        }

        var languages: [String] { stage.languages.isEmpty ? ["en"] : stage.languages.keys.sorted() }

        /// How many tokens are text. Where there are timestamps, the end token is the first of the others.
        var wordTokens: Int { timestamps.map { stage.endTokens.reduce($0.off, min) } ?? stage.vocabSize }

        /// `task` takes the place of the tokens after the language.
        func prompt(language: String, timestamps timed: Bool, task: Int? = nil) -> [Int] {
            let spoken: [Int] = stage.languages[language].map { [$0] } ?? []
            let asked: [Int] = task.map { [$0] } ?? Array(stage.start.dropFirst())
            let untimed: [Int] = timed ? [] : timestamps.map { [$0.off] } ?? []
            return [stage.start[0]] + spoken + asked + untimed
        }
    }

    public let model: Model
    private let facts: Facts

    public init(_ model: Model) throws {
        (self.model, facts) = (model, try Facts(model.description))
    }

    // MARK: Recordings

    /// The transcript of samples in -1...1 at `sampleRate`. Without `language`, that of the first words is taken.
    public func stream(
        _ samples: [Float], language: String? = nil, sampling: Sampling = .greedy,
        options: SpeechOptions = SpeechOptions()
    ) -> AsyncThrowingStream<SpeechSegment, Error> {
        model.stream { [self] emit in
            try transcribe(samples, language: language, sampling: sampling, options: options, receive: emit)
        }
    }

    /// The whole transcript of an audio file.
    public func transcribe(
        _ url: URL, language: String? = nil, options: SpeechOptions = SpeechOptions()
    ) async throws -> String {
        try await transcript(of: url, language: language, maxTokens: .max, options: options).text
            .trimmingCharacters(in: .whitespaces)
    }

    /// Timestamps say where each window starts. A model that has none gets windows that end in pauses.
    /// `maxTokens` counts the tokens of all windows.
    public func transcribe(
        _ samples: [Float], language: String? = nil, maxTokens: Int = .max, sampling: Sampling = .greedy,
        options: SpeechOptions = SpeechOptions(), receive: (SpeechSegment) throws -> Void
    ) throws {
        let (stage, rate) = (facts.stage, facts.recording.rate)
        let code = language.map { facts.windows.languageNames[$0.lowercased()] ?? $0.lowercased() }
        if let code, !facts.languages.contains(code) { throw ModelError("The model has no language \(code).") }
        try facts.recording.check(samples[...])
        let fallback = sampling.temperature > 0 ? [] : options.fallback.map { Sampling(temperature: $0, seed: 0) }
        var work = Work(
            marks: options.timestamps || samples.count > facts.longest ? facts.timestamps : nil,
            thresholds: options.thresholds ?? facts.windows.thresholds,
            task: try options.translates ? translation : nil,
            language: code ?? stage.language, samplers: ([sampling] + fallback).map(Sampler.init), left: maxTokens)
        var start = 0
        repeat {
            var window = Array(samples[start...].prefix(facts.longest))
            if work.marks == nil && start + window.count < samples.count {
                let most = samples.count - start - facts.recording.least
                window = Array(window.prefix(min(untilPause(in: window[...], rate: rate), most)))
            }
            guard let written = try decode(window, &work) else {
                // The first words after a long pause may be cut off here, so the next window hears the last third again.
                let isOver =
                    start + window.count == samples.count
                    || work.thresholds.isStill(window[...], rate: rate, isDoubted: true)
                start += window.count - (isOver ? 0 : window.count / 3)
                continue
            }
            let tokens = written.filter { !stage.endTokens.contains($0) }
            let whole = (spans: [Span(start: 0, end: window.count, tokens: tokens)], step: window.count)
            let (spans, step) = work.marks?.wholeSegments(in: tokens, length: window.count) ?? whole
            for span in spans where !work.thresholds.isStill(window[span.start..<max(span.start, span.end)], rate: rate)
            {
                let words = span.tokens.filter { $0 < facts.wordTokens }
                let text = model.hasTokenizer ? try model.tokenizer.decode(words, skipSpecialTokens: true) : ""
                try receive(
                    SpeechSegment(
                        start: Double(start + span.start) / Double(rate), end: Double(start + span.end) / Double(rate),
                        text: start > 0 && work.marks == nil ? " " + text : text, tokens: words,
                        language: work.language ?? "en",
                        isCutShort: tokens.count == written.count && step == window.count))
            }
            start += step
            work.left -= written.count
        } while start < samples.count && work.left > 0
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        try await transcript(
            of: arguments.file(), language: arguments.language, maxTokens: arguments.maxTokens ?? .max,
            options: SpeechOptions(translates: arguments.translates, timestamps: arguments.timestamps))
    }

    private func transcript(
        of url: URL, language: String?, maxTokens: Int, options: SpeechOptions
    ) async throws -> Transcribed {
        try await model.perform { [self] in
            var (ids, chunks) = ([Int](), [TimedText]())
            let samples = try readAudio(url, rate: facts.recording.rate)
            try transcribe(samples, language: language, maxTokens: maxTokens, options: options) {
                ids += $0.tokens
                let text = " " + $0.text.trimmingCharacters(in: .whitespacesAndNewlines)
                chunks.append(TimedText(text: text, start: $0.start, end: $0.end))
            }
            return Transcribed(
                try model.tokenizer.decode(ids, skipSpecialTokens: true), options.timestamps ? chunks : nil)
        }
    }

    private var translation: Int {
        get throws {
            guard !facts.stage.languages.isEmpty, let token = try model.tokenizer.id(of: "<|translate|>") else {
                throw ModelError("The model does not translate.")
            }
            return token
        }
    }

    // MARK: Windows

    /// What lasts from window to window.
    private struct Work {
        let marks: Timestamps?
        let thresholds: Thresholds
        let task: Int?
        var language: String?
        var samplers: [Sampler]
        var left: Int
    }

    /// The tokens of the first attempt that passes, or else of the first of all. Nil if nobody speaks.
    private func decode(_ window: [Float], _ work: inout Work) throws -> [Int]? {
        let (stage, thresholds, rate) = (facts.stage, work.thresholds, facts.recording.rate)
        if thresholds.isStill(window[...], rate: rate) { return nil }
        try encode(window)
        // The thresholds were found for Whisper.
        guard let timestamps = facts.timestamps else { return try attempt(0, after: stage.start, &work).tokens }
        let odds = softmax(try model.interpreter.scores(after: [stage.start[0]]))
        let isDoubted = odds[timestamps.off - 1] > thresholds.noSpeechThreshold ?? .infinity
        if isDoubted && thresholds.isStill(window[...], rate: rate, isDoubted: true) { return nil }
        let likeliest = stage.languages.max { (odds[$0.value], $1.value) < (odds[$1.value], $0.value) }
        let language = work.language ?? likeliest?.key ?? "en"
        let prompt = facts.prompt(language: language, timestamps: work.marks != nil, task: work.task)
        var kept: [Int]?
        for number in work.samplers.indices {
            let (tokens, logprob) = try attempt(number, after: prompt, &work)
            let isUnlikely = logprob < thresholds.logprobThreshold ?? -.infinity
            if isDoubted && isUnlikely { return nil }
            let passes = !isUnlikely && compressionRatio(tokens) <= thresholds.compressionRatioThreshold ?? .infinity
            kept = passes ? tokens : kept ?? tokens
            if passes || tokens.count == work.left { break }
        }
        work.language = language
        return kept
    }

    /// The tokens, and the mean of their log probabilities.
    private func attempt(_ number: Int, after prompt: [Int], _ work: inout Work) throws -> (
        tokens: [Int], logprob: Double
    ) {
        var (written, total) = ([Int](), 0.0)
        let limits = Limits(after: prompt, maxTokens: work.left, source: [], stage: facts.stage)
        try model.interpreter.tokens(after: prompt, limits: limits) { given, ids in
            let scores =
                work.marks?.allowed(given, after: Array(ids[prompt.count...]), words: facts.wordTokens) ?? given
            let (token, best) = (work.samplers[number].sample(scores, after: ids), scores.max() ?? 0)
            total += scores[token] - best - log(scores.reduce(0) { $0 + exp($1 - best) })
            return token
        } receive: {
            written = Array($0[prompt.count...])
            return true
        }
        return (written, total / Double(max(written.count, 1)))
    }

    // MARK: Tokens

    /// Runs the encoder on one window, which is padded with silence, and starts a new transcript.
    public func encode(_ window: [Float]) throws { _ = try facts.recording.run(window[...], on: model) }

    /// Adds one token to the transcript, and returns the logits of the next.
    public func decode(_ token: Int) throws -> [Float] { try model.interpreter.decode(token) }
}
