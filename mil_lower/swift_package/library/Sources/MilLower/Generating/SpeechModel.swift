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

/// A model that transcribes a window at a time, as Whisper does.
///
/// Streams take turns. The methods that block must not be called from two threads, or while a stream is running.
public final class SpeechModel: ModelTask {
    /// What can be known without loading the model.
    struct Facts: Sendable {
        let (stage, timestamps): (Generate, Timestamps)
        let (recording, longest): (Recording, Int)

        init(_ description: ModelDescription) throws {
            guard let stage = description.generate, let timestamps = description.timestamps else {
                throw ModelError("This model does not transcribe by windows.")
            }
            recording = try description.details(Ends<Recording, ModelDescription.End>.self).input
            (self.stage, self.timestamps) = (stage, timestamps)
            longest = try recording.longest(in: description)
        }

        var languages: [String] { stage.languages.isEmpty ? ["en"] : stage.languages.keys.sorted() }

        /// How many tokens are text. The end token is the first of the others.
        var wordTokens: Int { stage.endTokens.reduce(timestamps.off, min) }

        func prompt(language: String, timestamps timed: Bool) -> [Int] {
            let spoken = stage.languages[language].map { [$0] } ?? []
            return stage.start.prefix(1) + spoken + stage.start.dropFirst() + (timed ? [] : [timestamps.off])
        }
    }

    public let model: Model
    private let facts: Facts

    public init(_ model: Model) throws {
        (self.model, facts) = (model, try Facts(model.description))
    }

    // MARK: Recordings

    /// The transcript of samples in -1...1 at `sampleRate`. Without `language`, it is detected in the first window.
    public func stream(
        _ samples: [Float], language: String? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<SpeechSegment, Error> {
        model.stream { [self] emit in try transcribe(samples, language: language, sampling: sampling, receive: emit) }
    }

    /// The whole transcript of an audio file.
    public func transcribe(_ url: URL, language: String? = nil) async throws -> String {
        try await text(of: url, language: language, maxTokens: .max).trimmingCharacters(in: .whitespaces)
    }

    /// Audio that fits in one window is one segment. In longer audio, timestamps say where each window starts.
    /// `maxTokens` counts the tokens of all windows.
    public func transcribe(
        _ samples: [Float], language: String? = nil, maxTokens: Int = .max, sampling: Sampling = .greedy,
        receive: (SpeechSegment) throws -> Void
    ) throws {
        if let language, !facts.languages.contains(language) {
            throw ModelError("The model has no language \(language).")
        }
        let (stage, rate, isLong) = (facts.stage, Double(facts.recording.rate), samples.count > facts.longest)
        var (known, sampler, start, left) = (language ?? stage.language, Sampler(sampling), 0, maxTokens)
        repeat {
            let window = Array(samples[start...].prefix(facts.longest))
            try encode(window)
            let spoken = try known ?? detectLanguage()
            known = spoken
            let prompt = facts.prompt(language: spoken, timestamps: isLong)
            var written: [Int] = []
            try model.interpreter.tokens(
                after: prompt, limits: Limits(after: prompt, maxTokens: left, source: [], stage: stage)
            ) {
                sampler.sample(
                    isLong
                        ? facts.timestamps.allowed($0, after: Array($1[prompt.count...]), words: facts.wordTokens) : $0,
                    after: $1)
            } receive: {
                written = Array($0[prompt.count...])
                return true
            }
            let tokens = written.filter { !stage.endTokens.contains($0) }
            let whole = (spans: [Span(start: 0, end: window.count, tokens: tokens)], step: window.count)
            let (spans, step) = isLong ? facts.timestamps.wholeSegments(in: tokens, length: window.count) : whole
            for span in spans {
                let words = span.tokens.filter { $0 < facts.wordTokens }
                let text = model.hasTokenizer ? try model.tokenizer.decode(words, skipSpecialTokens: true) : ""
                try receive(
                    SpeechSegment(
                        start: Double(start + span.start) / rate, end: Double(start + span.end) / rate, text: text,
                        tokens: words, language: spoken,
                        isCutShort: tokens.count == written.count && step == window.count))
            }
            start += step
            left -= written.count
        } while start < samples.count && left > 0
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        ["text": try await text(of: arguments.file(), language: nil, maxTokens: arguments.maxTokens ?? .max)]
    }

    private func text(of url: URL, language: String?, maxTokens: Int) async throws -> String {
        try await model.perform { [self] in
            var ids: [Int] = []
            try transcribe(readAudio(url, rate: facts.recording.rate), language: language, maxTokens: maxTokens) {
                ids += $0.tokens
            }
            return try model.tokenizer.decode(ids, skipSpecialTokens: true)
        }
    }

    // MARK: Tokens

    /// Runs the encoder on one window, which is padded with silence, and starts a new transcript.
    public func encode(_ window: [Float]) throws { _ = try facts.recording.run(window[...], on: model) }

    /// Adds one token to the transcript, and returns the logits of the next.
    public func decode(_ token: Int) throws -> [Float] { try model.interpreter.decode(token) }

    private func detectLanguage() throws -> String {
        guard !facts.stage.languages.isEmpty else { return "en" }
        let scores = try model.interpreter.scores(after: [facts.stage.start[0]])
        return facts.stage.languages.max { (scores[$0.value], $1.value) < (scores[$1.value], $0.value) }?.key ?? "en"
    }
}
