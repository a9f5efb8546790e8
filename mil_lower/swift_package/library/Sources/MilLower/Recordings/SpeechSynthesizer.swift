import Foundation

/// How to speak. What is nil is as the checkpoint has it.
public struct Voice: Sendable {
    public var speaker: Int
    public var speakingRate: Double?
    public var noiseScale: Double?
    public var noiseScaleDuration: Double?
    /// The same seed gives the same speech, also in Python.
    public var seed: UInt64

    public init(
        speaker: Int = 0, speakingRate: Double? = nil, noiseScale: Double? = nil, noiseScaleDuration: Double? = nil,
        seed: UInt64 = 0
    ) {
        (self.speaker, self.speakingRate, self.seed) = (speaker, speakingRate, seed)
        (self.noiseScale, self.noiseScaleDuration) = (noiseScale, noiseScaleDuration)
    }
}

/// Reads a text of any length aloud, as VITS and MMS do.
public final class SpeechSynthesizer: ModelTask {
    private struct Speech: Decodable {
        let (rate, speakers): (Int, Int)
        /// Each one's token. If empty, the model has a tokenizer.
        let letters: [String: Int]
        /// The token around each letter.
        let blank: Int?
    }

    /// The stage that turns windows of frames into samples.
    private struct Vocode: Decodable {
        let function: String
        /// The samples of a frame, and the frames at each end of a window that lack context.
        let (step, reach): (Int, Int)
        let (speakingRate, noiseScale, noiseScaleDuration): (Double, Double, Double)
    }

    private struct Tokens: Decodable { let vocabSize: Int }

    private let (model, speech, stage, vocabularySize): (Model, Speech, Vocode, Int)

    public init(_ model: Model) throws {
        guard let stage = try model.description.loop(Vocode.self) else {
            throw ModelError("This model does not speak.")
        }
        let ends = try model.description.details(Ends<Tokens, Speech>.self)
        (self.model, speech, self.stage, vocabularySize) = (model, ends.output, stage, ends.input.vocabSize)
    }

    public var sampleRate: Int { speech.rate }

    /// Samples in -1...1 at `sampleRate`.
    public func speak(_ text: String, voice: Voice = Voice()) async throws -> [Float] {
        try await speak(voice) { [self] in try parts(of: Array(text.unicodeScalars)[...]) }
    }

    /// For a model whose tokenizer Swift cannot run, such as one that needs phonemes.
    public func speak(tokens: [Int], voice: Voice = Voice()) async throws -> [Float] {
        try await speak(voice) { [tokens] }
    }

    /// The samples, piece by piece as they are computed.
    public func stream(_ text: String, voice: Voice = Voice()) -> AsyncThrowingStream<[Float], Error> {
        model.stream { [self] emit in try speak(parts(of: Array(text.unicodeScalars)[...]), voice, receive: emit) }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        struct Spoken: Encodable {
            let audio: [Float]
            let samplingRate: Int
        }
        return Spoken(audio: try await speak(arguments.texts(atMost: 1)[0]), samplingRate: sampleRate)
    }

    private func speak(_ voice: Voice, parts: @escaping @Sendable () throws -> [[Int]]) async throws -> [Float] {
        try await model.perform { [self] in
            var samples: [Float] = []
            try speak(parts(), voice) { samples += $0 }
            return samples
        }
    }

    private func speak(_ parts: [[Int]], _ voice: Voice, receive: ([Float]) -> Void) throws {
        guard (0..<max(speech.speakers, 1)).contains(voice.speaker) else {
            throw ModelError("The model has no speaker \(voice.speaker).")
        }
        guard parts.contains(where: { !$0.isEmpty }) else {
            throw ModelError("The text has no letter that the model knows.")
        }
        var noise = Noise(state: voice.seed)
        for ids in parts where !ids.isEmpty {
            let found = try encode(ids, voice, &noise)
            let (means, spreads) = (
                try found.tensor("means").rows(ids.count), try found.tensor("spreads").rows(ids.count)
            )
            let (rate, scale) = (voice.speakingRate ?? stage.speakingRate, Float(voice.noiseScale ?? stage.noiseScale))
            var latents: [[Float]] = []
            for (token, duration) in try found.tensor("durations").floats.prefix(ids.count).enumerated() {
                guard case let frames = (Double(duration) / rate).rounded(.up), (0...16384).contains(frames) else {
                    throw ModelError("A token would last too long. Pass a higher speakingRate.")
                }
                latents += (0..<Int(frames)).map { _ in
                    zip(means[token], spreads[token]).map { $0 + noise.draw() * $1 * scale }
                }
            }
            try vocode(latents, voice: found["embedding"], receive: receive)
        }
    }

    private func encode(_ ids: [Int], _ voice: Voice, _ noise: inout Noise) throws -> [String: Value] {
        try checkTokens(ids, vocabularySize: vocabularySize)
        let (input, scale) = (
            try model.description.input(named: "input_ids"), voice.noiseScaleDuration ?? stage.noiseScaleDuration
        )
        let ((padded, shape), mask) = (input.padded(ids, with: 0), input.padded(ids.map { _ in 1 }, with: 0).0)
        let draws = (0..<2).flatMap { _ in input.padded(ids.map { _ in noise.draw() * Float(scale) }, with: 0).0 }
        return try model.interpreter.run([
            "input_ids": .tensor(Tensor(integers: padded, shape: shape)),
            "attention_mask": .tensor(Tensor(integers: mask, shape: shape)),
            "noise": .tensor(Tensor(draws, shape: [1, 2, padded.count])),
            "speaker": .tensor(Tensor(integers: [voice.speaker], shape: [1])),
        ])
    }

    private func vocode(_ latents: [[Float]], voice: Value?, receive: ([Float]) -> Void) throws {
        let input = try model.description.input(named: "frame_mask")
        var done = 0
        while done < latents.count {
            let (start, width) = (max(done - stage.reach, 0), latents[0].count)
            let window = latents[start...].prefix(input.longest)
            let end = window.endIndex == latents.count ? latents.count : window.endIndex - stage.reach
            guard end > done else { throw ModelError("The model's window is too short to be joined.") }
            let (mask, shape) = input.padded(window.map { _ in Float(1) }, with: 0)
            let padded = Array(window.joined()) + repeatElement(0, count: (mask.count - window.count) * width)
            var given: [String: Value] = [
                "latents": .tensor(Tensor(padded, shape: shape + [width])),
                "frame_mask": .tensor(Tensor(mask, shape: shape)),
            ]
            given["voice"] = voice
            let samples = try model.interpreter.call(stage.function, given).tensor("waveform").floats
            receive(Array(samples[(done - start) * stage.step..<(end - start) * stage.step]))
            done = end
        }
    }

    /// Its tokens, in parts that the encoder takes. A text that is too long is cut near its middle.
    private func parts(of text: ArraySlice<Unicode.Scalar>) throws -> [[Int]] {
        let whole = String(String.UnicodeScalarView(text))
        let ids = speech.letters.isEmpty ? try model.tokenizer.encode(whole, addSpecialTokens: true) : spelled(text)
        guard ids.count > (try model.description.input(named: "input_ids").longest), text.count > 1 else {
            return [ids]
        }
        // A break ends before a letter, or is any place at all.
        let starts = text.indices.dropFirst().filter { !text[$0].properties.isWhitespace }
        func after(_ marks: String) -> [Int] {
            starts.filter { start in
                let word = text[..<start].lastIndex { !$0.properties.isWhitespace } ?? text.startIndex
                return text[word..<start].contains(where: marks.unicodeScalars.contains)
            }
        }
        let breaks = [after(".?!。।\n"), after(",;:"), starts.filter { text[$0 - 1].properties.isWhitespace }]
        let places = breaks.first { !$0.isEmpty } ?? Array(text.indices.dropFirst())
        let twice = text.startIndex + text.endIndex
        let cut = places.min { abs(2 * $0 - twice) < abs(2 * $1 - twice) } ?? twice / 2
        return try parts(of: text[..<cut]) + parts(of: text[cut...])
    }

    /// As transformers does it: the letter that doubles as the blank parts the text, and gets no blanks itself.
    private func spelled(_ text: ArraySlice<Unicode.Scalar>) -> [Int] {
        let lowered = text.map(String.init).map { speech.letters[$0] == nil ? $0.lowercased() : $0 }
        let known = lowered.flatMap(\.unicodeScalars).filter { speech.letters[String($0)] != nil }
        let trimmed = String(String.UnicodeScalarView(known)).trimmingCharacters(in: .whitespacesAndNewlines)
        let ids = trimmed.unicodeScalars.compactMap { speech.letters[String($0)] }
        guard let blank = speech.blank else { return ids }
        return runs(of: ids) { ($0 == blank) == ($1 == blank) }.flatMap { run -> [Int] in
            run.first == blank ? Array(run) : [blank] + run.flatMap { [$0, blank] }
        }
    }
}

/// Normal numbers, by the Box-Muller transform.
private struct Noise {
    var state: UInt64

    mutating func draw() -> Float {
        let (size, angle) = (uniform(from: &state), uniform(from: &state))
        return Float((-2 * log(1 - size)).squareRoot() * cos(2 * .pi * angle))
    }
}
