import Foundation

/// Classifies a text or a pair: by the model's own labels, or by any labels if it is a model of entailment.
public final class TextClassifier: ModelTask {
    private let reading: Reading<ClassScores>

    public init(_ model: Model) throws { reading = try Reading(model) }

    /// The likeliest classes, or with nil all of them. A long text is cut.
    public func classify(_ text: String, pair: String? = nil, topK: Int? = 1) async throws -> [Classification] {
        let logits = try await reading.model.perform { [reading] in
            try reading.row(for: reading.tokens(text, pair).cut(to: reading.longest, keepsEnd: reading.medium.keepsEnd))
        }
        return reading.meaning.ranked(reading.meaning.probabilities(logits), topK: topK)
    }

    /// Asks for each label whether the text entails a sentence about it. With `multiLabel`, they do not compete.
    public func classify(
        _ text: String, labels: [String], template: String = "This example is {}.", multiLabel: Bool = false
    ) async throws -> [Classification] {
        guard !labels.isEmpty, template.contains("{}") else {
            throw ModelError("There must be some labels, and a {} in the template where a label goes.")
        }
        let logits = try await reading.model.perform { [reading] in
            try labels.map { label in
                let pair = try reading.tokens(text, template.replacingOccurrences(of: "{}", with: label))
                return try reading.row(for: pair.cut(to: reading.limit, keepsEnd: reading.medium.keepsEnd, only: 0))
            }
        }
        let last = logits[0].count - 1
        let entails = reading.meaning.labels.firstIndex { $0.lowercased().hasPrefix("entail") } ?? last
        let scores =
            multiLabel || labels.count == 1
            ? logits.map { softmax([$0[entails == 0 ? last : 0], $0[entails]])[1] }
            : softmax(logits.map { $0[entails] })
        return order(of: scores.map(-)).reversed().map { Classification(label: labels[$0], score: scores[$0]) }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        struct Ranking: Encodable {
            let (sequence, labels, scores): (String, [String], [Double])
        }
        let texts = try arguments.texts(atMost: arguments.labels.isEmpty ? 2 : 1)
        guard arguments.labels.isEmpty else {
            let found = try await classify(texts[0], labels: arguments.labels)
            return Ranking(sequence: texts[0], labels: found.map(\.label), scores: found.map(\.score))
        }
        return texts.count == 1 ? try await classify(texts[0]) : try await classify(texts[0], pair: texts[1])[0]
    }
}
