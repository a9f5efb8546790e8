/// An encoder-decoder that answers one text, such as T5 or BART.
///
/// Streams take turns. The methods that block must not be called from two threads, or while a stream is running.
public final class TextToTextModel: ModelTask {
    private struct Source: Decodable {
        let name: String
        let vocabSize: Int
        let pad: Int
        let mask: String
    }

    public let model: Model
    private let (stage, source): (Generate, Source)

    public init(_ model: Model) throws {
        (self.model, stage) = (model, try model.interpreter.stage)
        source = try model.description.details(Ends<Source, ModelDescription.End>.self).input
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
    public func encode(_ ids: [Int]) throws {
        let input = try model.description.input(named: source.name)
        guard (1...input.longest).contains(ids.count) else {
            throw ModelError("The prompt has \(ids.count) tokens, but the model takes 1 to \(input.longest).")
        }
        try checkTokens(ids, vocabularySize: source.vocabSize)
        let rows = [
            source.name: input.padded(ids, with: source.pad), source.mask: input.padded(ids.map { _ in 1 }, with: 0),
        ]
        _ = try model.interpreter.run(rows.mapValues { .tensor(Tensor(integers: $0, shape: $1)) })
    }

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
