import Foundation

/// A class with its probability.
public struct Classification: Codable, Sendable, Equatable {
    public let label: String
    public let score: Double
}

/// The meaning of an output that has a score for each class.
struct ClassScores: Decodable, Sendable {
    /// Empty if they are not known.
    let labels: [String]
    /// "softmax", "sigmoid" or "none".
    let activation: String

    func probabilities(_ row: [Float]) -> [Double] {
        activation == "softmax"
            ? softmax(row) : row.map { activation == "sigmoid" ? 1 / (1 + exp(-Double($0))) : Double($0) }
    }

    /// The best `topK` classes, or all.
    func ranked(_ probabilities: [Double], topK: Int?) -> [Classification] {
        order(of: probabilities).prefix(max(topK ?? .max, 0)).map {
            Classification(label: labels.indices.contains($0) ? labels[$0] : "LABEL_\($0)", score: probabilities[$0])
        }
    }
}

func softmax(_ logits: [Float]) -> [Double] {
    let highest = Double(logits.max() ?? 0)
    let odds = logits.map { exp(Double($0) - highest) }
    let total = odds.reduce(0, +)
    return odds.map { $0 / total }
}

/// The indices from that of the highest value down. Equal values keep their order.
func order(of values: [Double]) -> [Int] {
    values.indices.sorted { (values[$1], $0) < (values[$0], $1) }
}
