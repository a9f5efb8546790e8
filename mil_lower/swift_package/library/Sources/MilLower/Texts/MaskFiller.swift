public struct Filling: Encodable, Sendable, Equatable {
    public let score: Double
    public let token: Int
    /// The token's text.
    public let tokenStr: String
    /// The whole text, with this token in the mask's place.
    public let sequence: String
}

/// Fills in the masked tokens of a text.
public final class MaskFiller: ModelTask {
    private struct Masked: Decodable {
        let maskToken: Int?
        /// Decoded text loses the space before punctuation and English contractions.
        let tidies: Bool
    }

    private let reading: Reading<Masked>

    public init(_ model: Model) throws { reading = try Reading(model) }

    /// For each mask, the likeliest tokens.
    public func fill(_ text: String, topK: Int = 5) async throws -> [[Filling]] {
        guard let mask = reading.meaning.maskToken else { throw ModelError("The model's tokenizer has no mask token.") }
        return try await reading.model.perform { [self] in
            let tokens = try around(mask, in: reading.tokens(text))
            let (rows, places) = (try reading.rows(for: tokens), tokens.indices.filter { tokens[$0].id == mask })
            return try places.map { place in
                let scores = softmax(rows[place])
                return try order(of: scores).prefix(max(topK, 0)).map { token in
                    let ids = tokens.indices.map { $0 == place ? token : tokens[$0].id }
                    // Among several masks the special tokens stay, since the other masks are some of them.
                    return Filling(
                        score: scores[token], token: token, tokenStr: try decoded([token], skipsSpecial: false),
                        sequence: try decoded(ids, skipsSpecial: places.count == 1))
                }
            }
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let found = try await fill(arguments.texts(atMost: 1)[0])
        return found.count == 1 ? found[0] : found
    }

    /// A long text keeps its start, or if that would lose a mask, the stretch with the masks in its middle.
    private func around(_ mask: Int, in tokens: [Token]) throws -> [Token] {
        let (own, room) = (tokens.filter { $0.text == 0 }.map(\.id), tokens.room(for: 0, within: reading.longest))
        guard let first = own.firstIndex(of: mask), let last = own.lastIndex(of: mask) else {
            throw ModelError("The text has no \(try reading.model.tokenizer.tokens([mask]).joined()) to fill in.")
        }
        guard last - first < room else {
            throw ModelError("The text's masks do not all fit in the \(reading.longest) tokens that are read at once.")
        }
        let start = last < room ? 0 : max(min(first - (room - (last + 1 - first)) / 2, own.count - room), 0)
        return tokens.excerpt(of: 0, from: start, count: room)
    }

    private func decoded(_ ids: [Int], skipsSpecial: Bool) throws -> String {
        let text = try reading.model.tokenizer.decode(ids, skipSpecialTokens: skipsSpecial)
        return reading.meaning.tidies ? tidied(text) : text
    }
}
