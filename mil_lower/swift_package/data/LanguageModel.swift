import CoreML
import Foundation
import Tokenizers

public struct ChatMessage: Sendable {
    public enum Role: String, Sendable {
        case system, user, assistant
    }

    public var role: Role
    public var content: String

    public init(_ role: Role, _ content: String) {
        self.role = role
        self.content = content
    }
}

/// A language model with one cache. Streams take turns on a queue of their own. The other methods block, and must not
/// be called from two threads or while a stream is running.
public final class LanguageModel: @unchecked Sendable {
    /// The most tokens in a sequence.
    public static let context: Int = Facts.context

    public let tokenizer: (any Tokenizer)?

    /// The tokens that are in the cache.
    public private(set) var tokens: [Int] = []

    private let functions: Functions
    private let keyCache = PassedCache()
    private let valueCache = PassedCache()
    private let queue = DispatchQueue(label: "LanguageModel", qos: .userInitiated)

    private init(functions: Functions, tokenizer: (any Tokenizer)?) {
        self.functions = functions
        self.tokenizer = tokenizer
    }

    /// `url` is of the .mlmodelc that Xcode compiles, or of the .mlpackage, which is then compiled on each load.
    public static func load(from url: URL, computeUnits: MLComputeUnits? = nil) async throws -> LanguageModel {
        let functions = try await Functions.load(from: url, computeUnits: computeUnits)
        let tokenizer = try await bundledTokenizer()
        return LanguageModel(functions: functions, tokenizer: tokenizer)
    }

    // MARK: Text

    /// The text that follows `prompt`, piece by piece. `maxTokens` is by default the checkpoint's limit, or else 64.
    public func stream(
        _ prompt: String, maxTokens: Int? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<String, Error> {
        return streaming(String.self, on: queue) { emit in
            let coder = try need(self.tokenizer)
            let ids = coder.encode(text: prompt)
            var pieces = TextStream(coder, after: ids)
            let most: Int = maxTokens ?? Facts.rules.mostNewTokens(promptLength: ids.count) ?? 64
            try self.generate(after: ids, maxTokens: most, sampling: sampling) { token in
                try emit(pieces.add(token))
            }
            try emit(pieces.finish())
        }
    }

    /// The assistant's next message. Pass the whole conversation each time: only its new tokens are computed.
    public func stream(
        chat messages: [ChatMessage], maxTokens: Int? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<String, Error> {
        return streaming(String.self, on: queue) { emit in
            let coder = try need(self.tokenizer)
            var history: [Tokenizers.Message] = []
            for message in messages {
                history.append(["role": message.role.rawValue, "content": message.content])
            }
            let ids = try coder.applyChatTemplate(messages: history)
            var pieces = TextStream(coder)
            try self.generate(after: ids, maxTokens: maxTokens, sampling: sampling, endTokens: Facts.chatEndTokens) {
                token in
                try emit(pieces.add(token))
            }
            try emit(pieces.finish())
        }
    }

    // MARK: Tokens

    /// Hands each new token to `receive`, up to an end token, a stop string, `maxTokens` or a full context.
    /// `maxTokens` is by default the checkpoint's limit. `endTokens` are in addition to the model's own.
    public func generate(
        after prompt: [Int], maxTokens: Int? = nil, sampling: Sampling = .greedy, endTokens: [Int] = [],
        receive: (Int) throws -> Void
    ) throws {
        guard var token = prompt.last, prompt.count <= Facts.context else {
            throw GenerationError("The prompt has \(prompt.count) tokens, but the model takes 1 to \(Facts.context).")
        }
        var shared = 0
        while shared < min(tokens.count, prompt.count - 1) && tokens[shared] == prompt[shared] {
            shared += 1
        }
        rewind(to: shared)
        try prefill(Array(prompt[tokens.count..<(prompt.count - 1)]))

        var sampler = Sampler(sampling)
        let most: Int = maxTokens ?? Facts.rules.mostNewTokens(promptLength: prompt.count) ?? Int.max
        let limits = Limits(after: prompt, maxTokens: most, source: prompt, rules: Facts.rules, alsoEnding: endTokens)
        while tokens.count + 1 < limits.mostTokens {
            let logits = try decode(token)
            token = sampler.sample(limits.apply(to: logits, after: tokens), after: tokens)
            try receive(token)
            if limits.endTokens.contains(token) || endsWithStopString(tokens + [token], in: tokenizer) {
                return
            }
        }
    }

    /// Adds tokens to the cache. Leave a prompt's last token for `decode`.
    public func prefill(_ ids: [Int]) throws {
        try check(ids)
        for start in stride(from: 0, to: ids.count, by: Facts.chunk) {
            let part = Array(ids[start..<min(start + Facts.chunk, ids.count)])
            try autoreleasepool {
                _ = try call(Facts.fillFunctions, with: part, paddedTo: Facts.chunk)
            }
        }
    }

    /// Adds one token to the cache, and returns the logits of the next.
    public func decode(_ token: Int) throws -> [Float] {
        try check([token])
        return try autoreleasepool {
            try logits(of: call(Facts.decodeFunctions, with: [token], paddedTo: 1))
        }
    }

    /// Keeps only the first `count` tokens. Recurrent state cannot go back, so such a model then keeps none.
    public func rewind(to count: Int) {
        guard count < tokens.count else {
            return
        }
        if Facts.isRecurrent {
            functions.emptyState()
            tokens = []
        } else {
            tokens.removeLast(tokens.count - max(count, 0))
        }
    }

    private func check(_ ids: [Int]) throws {
        try checkVocabulary(ids)
        guard tokens.count + ids.count <= Facts.context else {
            throw GenerationError("The context of \(Facts.context) tokens is full.")
        }
    }

    /// Calls the first of the `choices` that takes the next position. They are in order of cost.
    private func call(_ choices: [Choice], with ids: [Int], paddedTo length: Int) throws -> any MLFeatureProvider {
        let position = tokens.count
        guard let choice = choices.first(where: { position <= $0.lastPosition }) else {
            throw GenerationError("No function takes the position \(position).")
        }
        let padding = [Int](repeating: Facts.padding, count: length - ids.count)
        var inputs: [String: MLMultiArray] = [:]
        inputs["input_ids"] = integers(ids + padding, shape: [1, length])
        inputs["position"] = integers([position], shape: [1])
        if !Facts.hasState {
            inputs["key_cache"] = try keyCache.input(slots: choice.slots, filled: position)
            inputs["value_cache"] = try valueCache.input(slots: choice.slots, filled: position)
        }
        let outputs = try functions.call(choice.function, with: inputs)
        if !Facts.hasState {
            try keyCache.store(output("new_keys", of: outputs), count: ids.count, at: position)
            try valueCache.store(output("new_values", of: outputs), count: ids.count, at: position)
        }
        tokens += ids
        return outputs
    }
}

/// One of the model's functions. Those that attend over fewer slots of the cache are cheaper.
struct Choice {
    let function: String
    let lastPosition: Int
    let slots: Int
}
