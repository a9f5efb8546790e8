/// A model that continues a text, or chats.
///
/// Streams take turns. The methods that block must not be called from two threads, or while a stream is running.
public final class LanguageModel: ModelTask {
    public let model: Model
    private let stage: Generate

    public init(_ model: Model) throws {
        (self.model, stage) = (model, try model.interpreter.stage)
    }

    /// The tokens that are in the cache.
    public var tokens: [Int] { model.interpreter.held }

    // MARK: Text

    /// The text that follows `prompt`, piece by piece. `maxTokens` is by default the checkpoint's limit, or else 64.
    public func stream(_ prompt: String, maxTokens: Int? = nil, sampling: Sampling = .greedy) -> AsyncThrowingStream<
        String, Error
    > {
        stream(prompt, maxTokens: maxTokens, otherwise: 64, sampling: sampling)
    }

    /// The assistant's next message. Pass the whole conversation each time: only its new tokens are computed.
    public func stream(
        chat messages: [ChatMessage], maxTokens: Int? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<String, Error> {
        model.stream { [self] emit in
            let (ids, ends) = (try model.tokenizer.encode(chat: messages), model.description.chatEndTokens)
            try model.write(after: [], emit: emit) {
                try generate(after: ids, maxTokens: maxTokens, sampling: sampling, endTokens: ends, receive: $0)
            }
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let prompt = try arguments.texts(atMost: 1)[0]
        let pieces = stream(prompt, maxTokens: arguments.maxTokens, otherwise: Generated.mostTokens, sampling: .greedy)
        return [Generated(generatedText: try await pieces.reduce(prompt, +))]
    }

    private func stream(_ prompt: String, maxTokens: Int?, otherwise: Int, sampling: Sampling) -> AsyncThrowingStream<
        String, Error
    > {
        model.stream { [self] emit in
            let ids = try model.tokenizer.encode(prompt, addSpecialTokens: true)
            let most = maxTokens ?? stage.rules.mostNewTokens(promptLength: ids.count) ?? otherwise
            try model.write(after: ids, emit: emit) {
                try generate(after: ids, maxTokens: most, sampling: sampling, receive: $0)
            }
        }
    }

    // MARK: Tokens

    /// Hands each new token to `receive`, up to an end token, a stop string, `maxTokens` or a full context.
    /// `maxTokens` is by default the checkpoint's limit. `endTokens` are in addition to the model's own.
    public func generate(
        after prompt: [Int], maxTokens: Int? = nil, sampling: Sampling = .greedy, endTokens: [Int] = [],
        receive: (Int) throws -> Void
    ) throws {
        try model.generate(
            after: prompt, source: prompt, rules: stage.rules, maxTokens: maxTokens, sampling: sampling,
            alsoEnding: endTokens, receive: receive)
    }

    /// Adds tokens to the cache. Leave a prompt's last token for `decode`.
    public func prefill(_ ids: [Int]) throws { try model.interpreter.append(ids[...]) }

    /// Adds one token to the cache, and returns the logits of the next.
    public func decode(_ token: Int) throws -> [Float] { try model.interpreter.decode(token) }

    /// Keeps only the first `count` tokens. Recurrent state cannot go back, so such a model then keeps none.
    /// One with a sliding window may have to read them again.
    public func rewind(to count: Int) { model.interpreter.rewind(to: count) }
}
