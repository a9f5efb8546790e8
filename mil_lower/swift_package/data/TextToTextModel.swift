import CoreML
import Foundation
import Tokenizers

/// An encoder-decoder that answers one text, such as T5 or BART. Streams take turns on a queue of their own. The other
/// methods block, and must not be called from two threads or while a stream is running.
public final class TextToTextModel: @unchecked Sendable {
    /// The most tokens in a prompt.
    public static let sourceLength: Int = Facts.sourceLength
    /// The most tokens in an answer.
    public static let context: Int = Facts.context
    /// The token that `decode` starts from.
    public static let startToken: Int = Facts.startToken

    public let tokenizer: (any Tokenizer)?

    private let model: EncoderDecoder
    private let queue = DispatchQueue(label: "TextToTextModel", qos: .userInitiated)

    private init(functions: Functions, tokenizer: (any Tokenizer)?) {
        model = EncoderDecoder(functions)
        self.tokenizer = tokenizer
    }

    /// `url` is of the .mlmodelc that Xcode compiles, or of the .mlpackage, which is then compiled on each load.
    public static func load(from url: URL, computeUnits: MLComputeUnits? = nil) async throws -> TextToTextModel {
        let functions = try await Functions.load(from: url, computeUnits: computeUnits)
        let tokenizer = try await bundledTokenizer()
        return TextToTextModel(functions: functions, tokenizer: tokenizer)
    }

    // MARK: Text

    /// The answer to `prompt`, piece by piece. `language` is for a model that is told which one to write by the first
    /// token of its answer, such as "fra_Latn" for NLLB.
    public func stream(
        _ prompt: String, language: String? = nil, maxTokens: Int? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<String, Error> {
        return streaming(String.self, on: queue) { emit in
            let coder = try need(self.tokenizer)
            var first: Int? = nil
            if let name = language {
                first = try languageToken(name, in: coder)
            }
            let ids = coder.encode(text: prompt)
            var pieces = TextStream(coder)
            try self.generate(from: ids, firstToken: first, maxTokens: maxTokens, sampling: sampling) { token in
                try emit(pieces.add(token))
            }
            try emit(pieces.finish())
        }
    }

    // MARK: Tokens

    /// Hands each token of the answer to `receive`, up to an end token, a stop string, `maxTokens` or a full context.
    /// `maxTokens` is by default the checkpoint's limit.
    public func generate(
        from source: [Int], firstToken: Int? = nil, maxTokens: Int? = nil, sampling: Sampling = .greedy,
        receive: (Int) throws -> Void
    ) throws {
        if let first = firstToken {
            try checkVocabulary([first])
        }
        try encode(source)
        var sampler = Sampler(sampling)
        let most: Int = maxTokens ?? Facts.rules.mostNewTokens(promptLength: 1) ?? Int.max
        _ = try model.answer(
            after: [Facts.startToken], maxTokens: most, source: source, firstToken: firstToken,
            stops: { endsWithStopString($0, in: tokenizer) }
        ) { scores, ids in
            let token = sampler.sample(scores, after: ids)
            try receive(token)
            return token
        }
    }

    /// Runs the encoder, and starts a new answer.
    public func encode(_ source: [Int]) throws {
        let length = Facts.sourceLength
        guard !source.isEmpty && source.count <= length else {
            throw GenerationError("The prompt has \(source.count) tokens, but the model takes 1 to \(length).")
        }
        try checkVocabulary(source, size: Facts.sourceVocabularySize)
        let padding = [Int](repeating: Facts.padding, count: length - source.count)
        let mask: [Int] = (0..<length).map { $0 < source.count ? 1 : 0 }
        var inputs: [String: MLMultiArray] = [:]
        inputs["input_ids"] = integers(source + padding, shape: [1, length])
        inputs["attention_mask"] = integers(mask, shape: [1, length])
        try model.encode(inputs)
    }

    /// Adds one token to the answer, and returns the logits of the next.
    public func decode(_ token: Int) throws -> [Float] {
        return try model.decode(token)
    }
}

private func languageToken(_ language: String, in tokenizer: any Tokenizer) throws -> Int {
    for spelling in [language, "__\(language)__"] {
        // A token that the tokenizer lacks is given the id of its unknown token. Special tokens have no text.
        if let token = tokenizer.convertTokenToId(spelling), tokenizer.convertIdToToken(token) == spelling,
            text(of: [token], in: tokenizer).isEmpty
        {
            return token
        }
    }
    throw GenerationError("The tokenizer has no token for the language \(language).")
}
