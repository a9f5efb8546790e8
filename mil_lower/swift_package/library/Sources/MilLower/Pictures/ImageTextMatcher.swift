import Foundation

/// Puts pictures and texts in one space, as CLIP does. Embed your photos once, and rank them for each text.
public final class ImageTextMatcher: ModelTask {
    private struct Space: Decodable {
        let (name, text): (String, String)
        let (scale, bias): (Float, Float)
        let activation: String
    }

    private let looking: Looking<Space>
    private let reading: Reading<Space>

    public init(_ model: Model) throws {
        looking = try Looking(model)
        reading = try Reading(model, medium: model.description.details(Second.self).secondInput)
    }

    /// A vector of length 1.
    public func embed(_ picture: Picture) async throws -> [Float] {
        try await looking.look(at: picture).tensor(looking.meaning.name).floats
    }

    /// A vector of length 1. A long text is cut.
    public func embed(_ text: String) async throws -> [Float] {
        try await embed { [reading] in try reading.tokens(text).cut(to: reading.limit, keepsEnd: false) }
    }

    /// For the ids of a tokenizer of your own, with its special tokens and without padding.
    public func embed(ids: [Int]) async throws -> [Float] { try await embed { ids.map { Token(id: $0) } } }

    /// How well two embeddings match. Of a picture that has several vectors in a row, the nearest counts.
    public func logit(picture: [Float], text: [Float]) -> Float {
        let starts = stride(from: 0, to: picture.count, by: max(text.count, 1))
        let cosine = starts.map { zip(picture[$0...], text).reduce(0) { $0 + $1.0 * $1.1 } }.max() ?? 0
        return looking.meaning.scale * cosine + looking.meaning.bias
    }

    /// The labels, from the one that suits the picture best.
    public func classify(
        _ picture: Picture, labels: [String], template: String = "This is a photo of {}."
    ) async throws -> [Classification] {
        guard !labels.isEmpty, template.contains("{}") else {
            throw ModelError("There must be some labels, and a {} in the template where a label goes.")
        }
        var (seen, logits) = (try await embed(picture), [Float]())
        for label in labels {
            logits.append(
                logit(picture: seen, text: try await embed(template.replacingOccurrences(of: "{}", with: label))))
        }
        let scores = ClassScores(labels: labels, activation: looking.meaning.activation)
        return scores.ranked(scores.probabilities(logits), topK: nil)
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        guard arguments.texts.isEmpty || arguments.labels.isEmpty else {
            throw ModelError("Give --label for a word or --text for a whole sentence, and not both.")
        }
        guard let path = arguments.inputs.first, !path.lowercased().hasSuffix(".txt") else {
            guard arguments.labels.isEmpty else { throw ModelError("--label needs a picture, as --inputs FILE.") }
            return try await embed(arguments.texts(atMost: 1)[0])
        }
        let picture = try Picture(contentsOf: arguments.file(besideTexts: true))
        if !arguments.texts.isEmpty { return try await classify(picture, labels: arguments.texts, template: "{}") }
        return arguments.labels.isEmpty
            ? try await embed(picture) : try await classify(picture, labels: arguments.labels)
    }

    private func embed(_ tokens: @escaping @Sendable () throws -> [Token]) async throws -> [Float] {
        try await reading.model.perform { [reading] in
            try reading.outputs(for: tokens()).tensor(reading.meaning.text).rows(1).first ?? []
        }
    }
}
