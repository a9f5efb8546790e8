import Foundation

/// Gives one vector for a text, as sentence-transformers does.
public final class TextEmbedder: ModelTask {
    private struct Worded: Decodable {
        let wording: Wording
    }

    /// What is done to a text before the tokenizer sees it.
    private struct Wording: Decodable {
        let prompts: [String: String]
        let defaultPrompt: String
        let strips: Bool
        let lowers: Bool
        /// If the text is a message in a chat: the strings around it, and those around a prompt and it.
        let chat: [[String]]?
    }

    private let reading: Reading<ModelDescription.End>
    private let wording: Wording

    public init(_ model: Model) throws {
        reading = try Reading(model)
        wording = try model.description.details(Ends<Worded, ModelDescription.End>.self).input.wording
    }

    /// `promptName` chooses one of the checkpoint's prompts, such as "query". A long text is cut.
    public func embed(
        _ text: String, promptName: String? = nil, prompt: String? = nil, normalize: Bool = false
    ) async throws -> [Float] {
        let prompts = wording.prompts.merging(["query": "", "document": ""]) { own, _ in own }
        guard let prompt = prompt ?? (promptName == nil ? wording.defaultPrompt : prompts[promptName ?? ""]) else {
            throw ModelError("The model has no prompt '\(promptName ?? "")'. It has \(prompts.keys.sorted()).")
        }
        let vector = try await reading.model.perform { [self] in
            try reading.row(for: tokens(prompt, text).cut(to: reading.limit, keepsEnd: reading.medium.keepsEnd))
        }
        let length = vector.reduce(0) { $0 + $1 * $1 }.squareRoot()
        return normalize && length > 0 ? vector.map { $0 / length } : vector
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        try await embed(arguments.texts(atMost: 1)[0])
    }

    private func tokens(_ prompt: String, _ text: String) throws -> [Token] {
        func worded(_ text: String) -> String {
            let cased = wording.lowers ? text.lowercased() : text
            return wording.strips ? cased.trimmingCharacters(in: .whitespacesAndNewlines) : cased
        }
        guard let around = wording.chat?[prompt.isEmpty ? 0 : 1] else {
            return try reading.tokens(worded(prompt + text))
        }
        func ids(_ text: String) throws -> [Int] {
            let said = (prompt.isEmpty ? [] : [worded(prompt)]) + [worded(text), ""]
            return try reading.model.tokenizer.encode(zip(around, said).map(+).joined(), addSpecialTokens: false)
        }
        // Pooling may read the template's closing tokens, so they must outlast a cut. They are what two texts share.
        let (all, closing) = (
            try ids(text), try zip(ids("a").reversed(), ids("b").reversed()).prefix { $0 == $1 }.count
        )
        return all.indices.map { Token(id: all[$0], text: $0 < all.count - closing ? 0 : nil) }
    }
}

/// Gives a vector for each token of a text.
public final class TextFeatureExtractor: ModelTask {
    private let reading: Reading<ModelDescription.End>

    public init(_ model: Model) throws { reading = try Reading(model) }

    /// A long text is cut.
    public func features(of text: String) async throws -> [[Float]] {
        try await reading.model.perform { [reading] in
            try reading.rows(for: reading.tokens(text).cut(to: reading.longest, keepsEnd: reading.medium.keepsEnd))
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        [try await features(of: arguments.texts(atMost: 1)[0])]
    }
}
