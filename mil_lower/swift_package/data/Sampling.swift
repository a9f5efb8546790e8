import Foundation

/// How to choose the next token. The settings mean what they do in transformers.
public struct Sampling: Sendable {
    /// 0 takes the likeliest token.
    public var temperature: Double
    /// 0 keeps every token.
    public var topK: Int
    public var topP: Double
    public var minP: Double
    public var topH: Double?
    public var typicalP: Double
    public var epsilonCutoff: Double
    public var etaCutoff: Double
    /// In addition to the checkpoint's own, which always applies.
    public var repetitionPenalty: Double
    /// With a seed, the random numbers are those of `mil-lower generate --seed`.
    public var seed: UInt64?

    public init(
        temperature: Double = 1, topK: Int = 50, topP: Double = 1, minP: Double = 0, topH: Double? = nil,
        typicalP: Double = 1, epsilonCutoff: Double = 0, etaCutoff: Double = 0, repetitionPenalty: Double = 1,
        seed: UInt64? = nil
    ) {
        self.temperature = temperature
        self.topK = topK
        self.topP = topP
        self.minP = minP
        self.topH = topH
        self.typicalP = typicalP
        self.epsilonCutoff = epsilonCutoff
        self.etaCutoff = etaCutoff
        self.repetitionPenalty = repetitionPenalty
        self.seed = seed
    }

    public static let greedy = Sampling(temperature: 0)

    /// What the checkpoint asks for: its own settings if it sets do_sample, and otherwise the likeliest token.
    public static let recommended: Sampling = Facts.recommended
}

public struct Sampler {
    private let sampling: Sampling
    private var random: UInt64

    public init(_ sampling: Sampling) {
        self.sampling = sampling
        random = sampling.seed ?? UInt64.random(in: UInt64.min...UInt64.max)
    }

    /// The token that comes after `tokens`, given its logits.
    public mutating func sample(_ logits: [Float], after tokens: [Int]) -> Int {
        return sample(logits.map { Double($0) }, after: tokens)
    }

    /// The same, given the scores from `Limits`.
    public mutating func sample(_ given: [Double], after tokens: [Int]) -> Int {
        var scores = given
        penalize(&scores, tokens: tokens, by: sampling.repetitionPenalty)
        var best = 0
        for token in scores.indices where scores[token] > scores[best] {
            best = token
        }
        guard sampling.temperature > 0 && scores[best].isFinite else {
            return best
        }
        let weights = odds(of: scores, highest: scores[best])
        let total: Double = weights.reduce(0, +)
        let goal = uniform() * total
        var reached = 0.0
        for token in weights.indices {
            reached += weights[token]
            if reached > goal {
                return token
            }
        }
        return best
    }

    /// 0 for the tokens that the settings rule out. Each step works on what the last one left.
    private func odds(of scores: [Double], highest: Double) -> [Double] {
        var odds: [Double] = scores.map { exp(($0 - highest) / sampling.temperature) }
        if let share = sampling.topH {
            let order = ranked(odds)
            // transformers measures the entropy of only the likeliest.
            let entropies = runningSums(entropyTerms(order.prefix(100).map { odds[$0] }))
            let most: Double = share * (entropies.last ?? 0)
            drop(order.dropFirst(max(entropies.filter { $0 <= most }.count, 1)), from: &odds)
        }
        if sampling.topK > 0 && sampling.topK < odds.count {
            drop(below: odds.sorted(by: >)[sampling.topK - 1], from: &odds)
        }
        if sampling.topP < 1 {
            let order = ranked(odds)
            drop(order.dropFirst(countToReach(sampling.topP, of: order.map { odds[$0] })), from: &odds)
        }
        drop(below: sampling.minP, from: &odds)
        if sampling.typicalP < 1 {
            let total: Double = odds.reduce(0, +)
            let entropy: Double = entropyTerms(odds).reduce(0, +)
            let distances: [Double] = odds.map { abs(log($0 / total) + entropy) }
            let order: [Int] = ranked(odds).sorted { distances[$0] < distances[$1] }
            let farthest: Double = distances[order[countToReach(sampling.typicalP, of: order.map { odds[$0] }) - 1]]
            drop(order.filter { distances[$0] > farthest }, from: &odds)
        }
        if sampling.epsilonCutoff > 0 && sampling.epsilonCutoff < 1 {
            drop(below: sampling.epsilonCutoff * odds.reduce(0, +), from: &odds)
        }
        if sampling.etaCutoff > 0 && sampling.etaCutoff < 1 {
            let entropy: Double = entropyTerms(odds).reduce(0, +)
            let least: Double = min(sampling.etaCutoff, sampling.etaCutoff.squareRoot() * exp(-entropy))
            drop(below: least * odds.reduce(0, +), from: &odds)
        }
        return odds
    }

    /// SplitMix64.
    private mutating func uniform() -> Double {
        random = random &+ 0x9E37_79B9_7F4A_7C15
        var bits: UInt64 = random
        bits = (bits ^ (bits >> 30)) &* 0xBF58_476D_1CE4_E5B9
        bits = (bits ^ (bits >> 27)) &* 0x94D0_49BB_1331_11EB
        bits = bits ^ (bits >> 31)
        return Double(bits >> 11) / 9_007_199_254_740_992.0
    }
}

/// The tokens that are left, from the likeliest.
private func ranked(_ odds: [Double]) -> [Int] {
    return odds.indices.filter { odds[$0] > 0 }.sorted { odds[$0] > odds[$1] }
}

private func drop(_ tokens: some Sequence<Int>, from odds: inout [Double]) {
    for token in tokens {
        odds[token] = 0
    }
}

/// The likeliest token always stays.
private func drop(below least: Double, from odds: inout [Double]) {
    let bound: Double = min(least, odds.max() ?? 0)
    odds = odds.map { $0 < bound ? 0 : $0 }
}

/// How many of the first odds it takes to hold this share of them all. At least one.
private func countToReach(_ share: Double, of odds: [Double]) -> Int {
    let sums = runningSums(odds)
    let goal: Double = share * (sums.last ?? 0)
    return sums.dropLast().filter { $0 < goal }.count + 1
}

private func runningSums(_ terms: [Double]) -> [Double] {
    var sum = 0.0
    return terms.map { term in
        sum += term
        return sum
    }
}

private func entropyTerms(_ odds: [Double]) -> [Double] {
    let total: Double = odds.reduce(0, +)
    let shares: [Double] = odds.map { $0 / total }
    return shares.map { $0 > 0 ? -$0 * log($0) : 0 }
}
