import Foundation

/// How to choose the next token. The settings mean what they do in transformers.
public struct Sampling: Decodable, Sendable {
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
        var (best, highest) = (0, -Double.infinity)
        for (token, score) in scores.enumerated() where score > highest { (best, highest) = (token, score) }
        guard sampling.temperature > 0 && highest.isFinite else { return best }
        // Where only the likeliest can be chosen, the work after this is on those alone.
        let most = sampling.topH == nil ? sampling.topK : Sampler.entropyTokens
        var candidates: [Int]?
        if most > 0 && most < scores.count {
            let least = largest(most, of: scores)
            let kept = scores.indices.filter { scores[$0] >= least }
            (candidates, scores) = (kept, kept.map { scores[$0] })
        }
        for index in scores.indices { scores[index] = exp((scores[index] - highest) / sampling.temperature) }
        restrict(&scores)
        var left = uniform(from: &random) * scores.reduce(0, +)
        for (index, odds) in scores.enumerated() {
            left -= odds
            if left < 0 { return candidates?[index] ?? index }
        }
        return best
    }

    /// transformers measures the entropy of only the likeliest tokens.
    private static let entropyTokens = 100

    /// Gives 0 to the tokens that the settings rule out. The likeliest has 1. Each step works on what the last one left.
    private func restrict(_ odds: inout [Double]) {
        if let share = sampling.topH {
            let order = order(of: odds)
            let entropies = runningSums(entropyTerms(order.prefix(Sampler.entropyTokens).map { odds[$0] }))
            let most = share * (entropies.last ?? 0)
            drop(order.dropFirst(max(entropies.filter { $0 <= most }.count, 1)), from: &odds)
            if sampling.topK > 0 && sampling.topK < odds.count {
                drop(below: largest(sampling.topK, of: odds), from: &odds)
            }
        }
        if sampling.topP < 1 { keepLikeliest(holding: sampling.topP, of: &odds) }
        if sampling.minP > 0 { drop(below: sampling.minP, from: &odds) }
        if sampling.typicalP < 1 {
            let (total, entropy) = (odds.reduce(0, +), entropyTerms(odds).reduce(0, +))
            let distances = odds.map { abs(log($0 / total) + entropy) }
            let order = odds.indices.filter { odds[$0] > 0 }.sorted { distances[$0] < distances[$1] }
            let farthest = distances[order[countToReach(sampling.typicalP * total, of: order.map { odds[$0] }) - 1]]
            drop(order.filter { distances[$0] > farthest }, from: &odds)
        }
        if sampling.epsilonCutoff > 0 && sampling.epsilonCutoff < 1 {
            drop(below: sampling.epsilonCutoff * odds.reduce(0, +), from: &odds)
        }
        if sampling.etaCutoff > 0 && sampling.etaCutoff < 1 {
            let entropy = entropyTerms(odds).reduce(0, +)
            let least = min(sampling.etaCutoff, sampling.etaCutoff.squareRoot() * exp(-entropy))
            drop(below: least * odds.reduce(0, +), from: &odds)
        }
    }
}

/// SplitMix64.
func uniform(from random: inout UInt64) -> Double {
    random = random &+ 0x9E37_79B9_7F4A_7C15
    var bits: UInt64 = random
    bits = (bits ^ (bits >> 30)) &* 0xBF58_476D_1CE4_E5B9
    bits = (bits ^ (bits >> 27)) &* 0x94D0_49BB_1331_11EB
    bits = bits ^ (bits >> 31)
    return Double(bits >> 11) / 9_007_199_254_740_992.0
}

/// The value that is `rank`th from the top.
private func largest(_ rank: Int, of values: [Double]) -> Double {
    // Few values beat the best so far, so it is cheap to gather those and to sort them now and then.
    var (kept, least) = ([Double](), -Double.infinity)
    for value in values where value > least {
        kept.append(value)
        if kept.count == 2 * rank {
            kept = Array(kept.sorted(by: >).prefix(rank))
            least = kept[rank - 1]
        }
    }
    return kept.count < rank ? least : kept.sorted(by: >)[rank - 1]
}

/// Keeps the fewest tokens that hold this share of the odds. Sorting a whole vocabulary would take too long, so the odds
/// are summed in bins by their leading bits, and only the bin in which the share is reached is sorted.
private func keepLikeliest(holding share: Double, of odds: inout [Double]) {
    let (lastBin, one) = (4095, 1.0.bitPattern)
    func bin(_ value: Double) -> Int { min(Int(truncatingIfNeeded: (one &- value.bitPattern) >> 46), lastBin) }
    var sums = [Double](repeating: 0, count: lastBin + 1)
    for value in odds { sums[bin(value)] += value }
    let goal = share * sums.reduce(0, +)
    let edge = countToReach(goal, of: sums) - 1
    var members: [Int] = []
    for index in odds.indices {
        let own = bin(odds[index])
        if own == edge { members.append(index) }
        odds[index] = own > edge ? 0 : odds[index]
    }
    let ranked = order(of: members.map { odds[$0] }).map { members[$0] }
    drop(ranked.dropFirst(countToReach(goal - sums[..<edge].reduce(0, +), of: ranked.map { odds[$0] })), from: &odds)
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

/// How many of the first odds it takes to add up to `goal`. At least one.
private func countToReach(_ goal: Double, of odds: [Double]) -> Int {
    runningSums(odds).dropLast().filter { $0 < goal }.count + 1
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
