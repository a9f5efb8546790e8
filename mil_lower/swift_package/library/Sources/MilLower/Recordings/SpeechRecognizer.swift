import Foundation

/// Transcribes a recording of any length frame by frame, as Parakeet and Nemotron do.
public final class SpeechRecognizer: ModelTask {
    /// One recording that is still coming, as from a microphone. Several can share a recognizer.
    public final class Listener: @unchecked Sendable {
        private let owner: SpeechRecognizer
        // These change only on the model's queue.
        private var recognition: Recognition
        private var (shown, waiting, isFinished) = ([Int](), [Int](), false)

        fileprivate init(_ owner: SpeechRecognizer) { (self.owner, recognition) = (owner, owner.recognition) }

        /// The text that these samples complete, which may be none. They may be of any number.
        public func add(_ samples: [Float]) async throws -> String { try await text(after: samples, isLast: false) }

        /// The rest of the text.
        public func finish() async throws -> String { try await text(after: [], isLast: true) }

        private func text(after samples: [Float], isLast: Bool) async throws -> String {
            try await owner.listening.model.perform { [self] in
                guard !isFinished else { throw ModelError("This recording has ended. Call listen() for another.") }
                isFinished = true  // Also if it fails, since frames are then lost.
                waiting += try recognition.add(samples, isLast: isLast).map(\.token)
                isFinished = isLast
                if waiting.isEmpty { return "" }
                // A token may hold part of a character, or a space that shows only after other text.
                let (old, new) = (
                    try owner.text(of: shown).unicodeScalars, try owner.text(of: shown + waiting).unicodeScalars
                )
                guard isLast || (new.last != "\u{FFFD}" && new.count > old.count) else { return "" }
                (shown, waiting) = (waiting, [])
                return String(String.UnicodeScalarView(new.dropFirst(old.count)))
            }
        }
    }

    private let listening: Listening<Subwords>
    private let stage: Transduce?

    public init(_ model: Model) throws {
        (listening, stage) = (try Listening(model), try model.description.loop(Transduce.self))
    }

    public var sampleRate: Int { listening.recording.rate }

    /// Of samples in -1...1 at `sampleRate`.
    public func transcribe(_ samples: [Float]) async throws -> String {
        try await text(of: heard(in: samples).map(\.token))
    }

    public func transcribe(_ url: URL) async throws -> String { try await transcribe(readAudio(url, rate: sampleRate)) }

    public func words(in samples: [Float]) async throws -> [TimedText] {
        try await words(of: heard(in: samples), samples: samples.count)
    }

    public func listen() -> Listener { Listener(self) }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let samples = try readAudio(arguments.file(), rate: sampleRate)
        let found = try await heard(in: samples)
        let timed = arguments.timestamps ? try words(of: found, samples: samples.count) : nil
        return Transcribed(try text(of: found.map(\.token)), timed)
    }

    private var recognition: Recognition { Recognition(listening, stage: stage) }

    private func heard(in samples: [Float]) async throws -> [Recognition.Heard] {
        try await listening.model.perform { [self] in
            var recognition = recognition
            return try recognition.add(samples, isLast: true)
        }
    }

    /// transformers keeps the special tokens of CTC, such as <unk>.
    private func text(of tokens: [Int]) throws -> String {
        try listening.model.tokenizer.decode(tokens, skipSpecialTokens: stage != nil)
    }

    private func words(of heard: [Recognition.Heard], samples: Int) throws -> [TimedText] {
        let punctuation = Set("?'¡¿-:,%/.!".map(String.init))  // It is often written long after the word.
        var words: [[Recognition.Heard]] = []
        for (var one, spelling) in zip(heard, try listening.model.tokenizer.tokens(heard.map(\.token))) {
            guard let last = words.last?.last, !["▁", "Ġ", " "].contains(spelling.unicodeScalars.first) else {
                words.append([one])
                continue
            }
            if punctuation.contains(spelling) { one.end = last.end }
            words[words.count - 1].append(one)
        }
        func seconds(_ frame: Int) -> Double {
            Double(min(frame * listening.frames.step, samples)) / Double(sampleRate)
        }
        return try words.map { word in
            let text = try text(of: word.map(\.token)).trimmingCharacters(in: .whitespacesAndNewlines)
            return TimedText(text: text, start: seconds(word[0].start), end: seconds(word[word.count - 1].end))
        }.filter { !$0.text.isEmpty }
    }
}
