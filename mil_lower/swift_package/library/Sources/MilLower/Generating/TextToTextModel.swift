/// An encoder-decoder that answers one text, such as T5 or BART.
///
/// Streams take turns. The methods that block must not be called from two threads, or while a stream is running.
public final class TextToTextModel: ModelTask {
    public let model: Model
    private let (stage, reading): (Generate, Reading<ModelDescription.End>)

    public init(_ model: Model) throws {
        (self.model, stage, reading) = (model, try model.interpreter.stage, try Reading(model))
    }

    // MARK: Text

    /// The answer to `prompt`, piece by piece. `language` is for a model that is told which one to write by the first
    /// token of its answer, such as "fra_Latn" for NLLB.
    public func stream(
        _ prompt: String, language: String? = nil, maxTokens: Int? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<String, Error> {
        model.stream { [self] emit in
            let (ids, first) = (try model.tokenizer.encode(prompt, addSpecialTokens: true), try language.map(token))
            try model.write(after: [], emit: emit) {
                try generate(from: ids, firstToken: first, maxTokens: maxTokens, sampling: sampling, receive: $0)
            }
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let pieces = stream(try arguments.texts(atMost: 1)[0], maxTokens: arguments.maxTokens)
        return [Generated(generatedText: try await pieces.reduce("", +))]
    }

    // MARK: Tokens

    /// Hands each token of the answer to `receive`, up to an end token, a stop string, `maxTokens` or a full context.
    /// `maxTokens` is by default the checkpoint's limit.
    public func generate(
        from source: [Int], firstToken: Int? = nil, maxTokens: Int? = nil, sampling: Sampling = .greedy,
        receive: (Int) throws -> Void
    ) throws {
        var rules = stage.rules
        if let firstToken {
            try checkTokens([firstToken], vocabularySize: stage.vocabSize)
            rules.forcedBosTokenId = firstToken
        }
        try encode(source)
        try model.generate(
            after: stage.start, source: source, rules: rules, maxTokens: maxTokens, sampling: sampling, receive: receive
        )
    }

    /// Runs the encoder, and starts a new answer.
    public func encode(_ ids: [Int]) throws { _ = try reading.outputs(for: ids.map { Token(id: $0) }) }

    /// Adds one token to the answer, and returns the logits of the next.
    public func decode(_ token: Int) throws -> [Float] { try model.interpreter.decode(token) }

    private func token(for language: String) throws -> Int {
        for spelling in [language, "__\(language)__"] {
            // Special tokens have no text.
            if let id = try model.tokenizer.id(of: spelling),
                try model.tokenizer.decode([id], skipSpecialTokens: true).isEmpty
            {
                return id
            }
        }
        throw ModelError("The tokenizer has no token for the language \(language).")
    }
}
