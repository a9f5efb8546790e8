/// A model that continues a text, or chats. Some take pictures too.
///
/// Streams take turns. The methods that block must not be called from two threads, or while a stream is running.
public final class LanguageModel: ModelTask {
    public let model: Model
    private let (stage, prompts): (Generate, Prompts)

    public init(_ model: Model) throws {
        (self.model, stage, prompts) = (model, try model.interpreter.stage, Prompts(model))
    }

    /// The tokens that are in the cache.
    public var tokens: [Int] { model.interpreter.held }

    // MARK: Text

    /// The text that follows `prompt`, piece by piece. `maxTokens` is by default the checkpoint's limit, or else 64.
    /// For each of any `pictures`, the prompt has the model's marker, such as "<image>".
    public func stream(_ prompt: String, pictures: [Picture] = [], maxTokens: Int? = nil, sampling: Sampling = .greedy)
        -> AsyncThrowingStream<String, Error>
    {
        stream(prompt, pictures: pictures, maxTokens: maxTokens, otherwise: 64, sampling: sampling)
    }

    /// The assistant's next message. Pass the whole conversation each time: only its new tokens are computed.
    public func stream(
        chat messages: [ChatMessage], maxTokens: Int? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<String, Error> {
        model.stream { [self] emit in
            let (ids, ends) = (try prompts.ids(of: messages), model.description.chatEndTokens)
            try model.write(after: [], emit: emit) {
                try model.generate(
                    after: ids, source: ids, rules: stage.rules, maxTokens: maxTokens, sampling: sampling,
                    alsoEnding: ends, receive: $0)
            }
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let most = arguments.maxTokens
        guard let sight = stage.sight else {
            let prompt = try arguments.texts(atMost: 1)[0]
            let pieces = stream(
                prompt, pictures: [], maxTokens: most, otherwise: Generated.mostTokens, sampling: .greedy)
            return [Generated(generatedText: try await pieces.reduce(prompt, +))]
        }
        let (pictures, text) = try arguments.picturesAndText()
        let (marker, isUsual) = (sight.marker, text.isEmpty && pictures.count == 1 && !sight.usualPrompt.isEmpty)
        let marked = text.contains(marker) ? text : String(repeating: marker, count: pictures.count) + text
        let prompt = isUsual ? sight.usualPrompt : marked
        let pieces =
            model.description.hasChatTemplate == true && !text.contains(marker)
            ? stream(
                chat: [ChatMessage(.user, text, pictures: pictures)],
                maxTokens: most ?? stage.rules.maxNewTokens ?? Generated.mostTokens)
            : stream(prompt, pictures: pictures, maxTokens: most, otherwise: Generated.mostTokens, sampling: .greedy)
        return [Generated(generatedText: try await pieces.reduce("", +))]
    }

    private func stream(_ prompt: String, pictures: [Picture], maxTokens: Int?, otherwise: Int, sampling: Sampling)
        -> AsyncThrowingStream<
            String, Error
        >
    {
        model.stream { [self] emit in
            let ids = try prompts.ids(of: prompt, pictures: pictures)
            let most = maxTokens ?? stage.rules.mostNewTokens(promptLength: ids.count) ?? otherwise
            try model.write(after: ids, emit: emit) {
                try model.generate(
                    after: ids, source: ids, rules: stage.rules, maxTokens: most, sampling: sampling, receive: $0)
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
        model.interpreter.show([])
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
    public func rewind(to count: Int) {
        model.interpreter.rewind(to: count)
        model.interpreter.show(model.interpreter.shown.filter { $0.places.last! < tokens.count })
    }
}
