import CoreML
import Foundation

/// The loop of an encoder-decoder: encode the source once, and decode token by token.
final class EncoderDecoder {
    private let functions: Functions
    private let selfCache = PassedCache()
    private var crossCache: MLMultiArray?
    private var isEncoded = false

    /// The decoder's tokens that are in the cache.
    private(set) var tokens: [Int] = []

    init(_ functions: Functions) {
        self.functions = functions
    }

    func encode(_ inputs: [String: MLMultiArray]) throws {
        isEncoded = false
        tokens = []
        try autoreleasepool {
            let outputs = try functions.call("encode", with: inputs)
            if !Facts.hasState {
                crossCache = try output("cross_cache", of: outputs)
            }
        }
        isEncoded = true
    }

    /// Adds one token to the cache, and returns the logits of the next.
    func decode(_ token: Int) throws -> [Float] {
        try checkVocabulary([token])
        guard isEncoded else {
            throw GenerationError("There is nothing to decode from. Call encode first.")
        }
        let position = tokens.count
        guard position < Facts.context else {
            throw GenerationError("The context of \(Facts.context) tokens is full.")
        }
        var inputs: [String: MLMultiArray] = [:]
        inputs["input_ids"] = integers([token], shape: [1, 1])
        inputs["position"] = integers([position], shape: [1])
        if !Facts.hasState {
            inputs["self_cache"] = try selfCache.input(slots: Facts.context, filled: position)
            inputs["cross_cache"] = crossCache
        }
        let scores = try autoreleasepool { () throws -> [Float] in
            let outputs = try functions.call("decode", with: inputs)
            if !Facts.hasState {
                try selfCache.store(output("new_rows", of: outputs), count: 1, at: position)
            }
            return try logits(of: outputs)
        }
        tokens.append(token)
        return scores
    }

    /// Decodes an answer from position 0. `choose` is given the scores and all tokens so far, and returns the next.
    /// The result is the new tokens, up to an end token, one at which it `stops`, `maxTokens` or a full context.
    func answer(
        after prompt: [Int], maxTokens: Int, source: [Int] = [], firstToken: Int? = nil,
        stops: ([Int]) -> Bool = { _ in false }, choose: ([Double], [Int]) throws -> Int
    ) throws -> [Int] {
        var rules = Facts.rules
        rules.forcedBosTokenId = firstToken ?? rules.forcedBosTokenId
        let limits = Limits(after: prompt, maxTokens: maxTokens, source: source, rules: rules, alsoEnding: [])
        var ids = prompt
        tokens = []
        while ids.count < limits.mostTokens {
            var scores: [Float] = []
            for token in ids.dropFirst(tokens.count) {
                scores = try decode(token)
            }
            let next = try choose(limits.apply(to: scores, after: ids), ids)
            ids.append(next)
            if Facts.endTokens.contains(next) || stops(ids) {
                break
            }
        }
        return Array(ids.dropFirst(prompt.count))
    }
}
