import Foundation

/// What the checkpoint says of the tokens that it may write. The settings mean what they do in transformers.
struct TokenRules: Decodable, Sendable {
    /// Two values that JSON holds as a list.
    struct Pair<First: Decodable & Sendable, Second: Decodable & Sendable>: Decodable, Sendable {
        let values: (First, Second)

        init(from decoder: any Decoder) throws {
            var list = try decoder.unkeyedContainer()
            values = (try list.decode(First.self), try list.decode(Second.self))
        }
    }

    let suppressTokens: [Int]
    let beginSuppressTokens: [Int]
    let badWordsIds: [[Int]]
    /// Some ids, and the bias of the last one.
    let sequenceBias: [Pair<[Int], Double>]
    var forcedBosTokenId: Int?
    let forcedEosTokenId: Int?
    let minLength: Int
    let minNewTokens: Int
    let maxLength: Int?
    let maxNewTokens: Int?
    let noRepeatNgramSize: Int
    let encoderNoRepeatNgramSize: Int
    let repetitionPenalty: Double
    let encoderRepetitionPenalty: Double
    /// Its start and its factor.
    let exponentialDecayLengthPenalty: Pair<Int, Double>?
    let stopStrings: [String]

    /// The checkpoint's own limit. A `maxLength` that the prompt already reaches sets none.
    func mostNewTokens(promptLength: Int) -> Int? {
        if maxNewTokens == nil, let most = maxLength, most > promptLength {
            return most - promptLength
        }
        return maxNewTokens
    }
}

/// Applies the rules to the scores of each token of one answer, in transformers' order.
public struct Limits: Sendable {
    let rules: TokenRules
    let endTokens: [Int]
    let promptLength: Int
    /// With the prompt.
    let mostTokens: Int
    /// What the encoder read. For a decoder, its prompt.
    let source: [Int]

    /// The scores for the token after `ids`, with -infinity for those that may not come.
    public func apply(to logits: [Float], after ids: [Int]) -> [Double] {
        var scores: [Double] = logits.map { Double($0) }
        let written = ids.count - promptLength
        let ends: Set<Int> = Set(endTokens.filter { scores.indices.contains($0) })
        for (phrase, bias) in rules.sequenceBias.map(\.values) {
            if let token = completion(of: phrase, after: ids) {
                scores[token] += bias
            }
        }
        penalize(&scores, tokens: source, by: 1 / rules.encoderRepetitionPenalty)
        penalize(&scores, tokens: ids, by: rules.repetitionPenalty)

        var phrases: [[Int]] = rules.badWordsIds
        phrases += runs(in: ids, of: rules.noRepeatNgramSize)
        phrases += runs(in: source, of: rules.encoderNoRepeatNgramSize)
        ban(phrases.compactMap { completion(of: $0, after: ids) }, in: &scores)
        if rules.minNewTokens > 0 ? written < rules.minNewTokens : ids.count < rules.minLength {
            ban(Array(ends), in: &scores)
        }

        let last: Int? = ids.count == mostTokens - 1 ? rules.forcedEosTokenId : nil
        let first: Int? = ids.count == 1 ? rules.forcedBosTokenId : nil
        if let forced = last ?? first {
            scores = scores.indices.map { $0 == forced ? 0 : -Double.infinity }
        }

        if let (start, factor) = rules.exponentialDecayLengthPenalty?.values, written > start {
            let growth: Double = min(pow(factor, Double(written - start)), 1e200) - 1
            for token in ends where scores[token].isFinite {
                scores[token] += abs(scores[token]) * growth
            }
        }

        ban(rules.suppressTokens, in: &scores)
        let followsForced: Bool = promptLength == 1 && rules.forcedBosTokenId != nil
        if written == (followsForced ? 1 : 0) {
            ban(rules.beginSuppressTokens, in: &scores)
        }
        return scores
    }
}

extension Limits {
    init(
        after prompt: [Int], maxTokens: Int, source: [Int], stage: Generate, rules: TokenRules? = nil,
        alsoEnding: [Int] = []
    ) {
        // The last token is never read, so a sequence can be one longer than the context.
        let most = prompt.count + min(max(maxTokens, 0), stage.context + 1 - prompt.count)
        self.init(
            rules: rules ?? stage.rules, endTokens: stage.endTokens + alsoEnding, promptLength: prompt.count,
            mostTokens: most, source: source)
    }
}

/// Whether the last token completes one of the strings. `decode` must keep special tokens.
func completesStopString(_ strings: [String], ids: [Int], decode: ([Int]) throws -> String) throws -> Bool {
    func scalars(_ tokens: [Int]) throws -> [Unicode.Scalar] {
        var found = Array(try decode(tokens).unicodeScalars)
        while found.last?.value == 0xFFFD {  // Part of a character.
            found.removeLast()
        }
        return found
    }
    guard !strings.isEmpty else {
        return false
    }
    let text = try scalars(ids)
    let old = min(try scalars(Array(ids.dropLast())).count, text.count)
    return (old..<text.count).contains { end in
        strings.contains { text[...end].reversed().starts(with: $0.unicodeScalars.reversed()) }
    }
}

/// Above 1, it makes these tokens less likely.
func penalize(_ scores: inout [Double], tokens: [Int], by penalty: Double) {
    guard penalty != 1 else { return }
    for token in Set(tokens) where scores.indices.contains(token) {
        scores[token] *= scores[token] < 0 ? penalty : 1 / penalty
    }
}

private func ban(_ tokens: [Int], in scores: inout [Double]) {
    for token in tokens where scores.indices.contains(token) {
        scores[token] = -Double.infinity
    }
}

/// The last token of the phrase, if `ids` end with the rest of it.
private func completion(of phrase: [Int], after ids: [Int]) -> Int? {
    return ids.suffix(max(phrase.count - 1, 0)).elementsEqual(phrase.dropLast()) ? phrase.last : nil
}

private func runs(in ids: [Int], of size: Int) -> [[Int]] {
    guard size > 0 && size <= ids.count else {
        return []
    }
    return (0...(ids.count - size)).map { start in Array(ids[start..<(start + size)]) }
}
