import Foundation

/// A byte-pair encoding that marks the end of each word, as CLIP's does. swift-transformers has none.
struct WordTokenizer: TextTokenizer {
    private struct Stored: Decodable {
        /// What it matches is a word, and the rest of a text is dropped.
        let pattern: String
        let spellings: [String]
        /// The first and the second token of each merge, and the token that they become.
        let merges: [[Int]]
        /// The tokens that are found in a text before it is cut into words.
        let added: [Int]
    }

    private let (stored, facts): (Stored, TokenizerFacts)
    private let ids: [String: Int]
    private let ranks: [[Int]: Int]
    private let letters = Dictionary(uniqueKeysWithValues: Spelling.bytes.map { ($1, String($0)) })

    /// Nil if the model in this folder has another kind.
    init?(_ description: ModelDescription, in folder: URL) throws {
        guard let facts = description.tokenizer,
            let data = try? Data(contentsOf: folder.appendingPathComponent("words.json"))
        else { return nil }
        (stored, self.facts) = (try ModelDescription.decoded(data), facts)
        ids = Dictionary(zip(stored.spellings, 0...)) { first, _ in first }
        ranks = Dictionary(zip(stored.merges.map { [$0[0], $0[1]] }, 0...)) { first, _ in first }
    }

    func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int] {
        let found = try encode(text, finding: stored.added[...])
        return addSpecialTokens ? facts.templates[0].flatMap { $0.text == nil ? [$0.id] : found } : found
    }

    func encode(chat: [ChatMessage]) throws -> [Int] { throw ModelError("This tokenizer has no chat template.") }

    func decode(_ ids: [Int], skipSpecialTokens: Bool) -> String {
        let spelled = tokens(ids.filter { !(skipSpecialTokens && facts.special.contains($0)) }).joined()
        let scalars = spelled.replacingOccurrences(of: facts.spelling.suffix ?? "", with: "Ġ").unicodeScalars
        return String(decoding: scalars.compactMap { Spelling.bytes[$0] }, as: UTF8.self)
            .trimmingCharacters(in: .whitespaces)
    }

    func tokens(_ ids: [Int]) -> [String] {
        ids.map { stored.spellings.indices.contains($0) ? stored.spellings[$0] : "" }
    }

    func id(of token: String) -> Int? { ids[token] }

    private func encode(_ text: String, finding added: ArraySlice<Int>) throws -> [Int] {
        if let token = added.first {
            let parts = text.components(separatedBy: stored.spellings[token])
            return Array(try parts.map { try encode($0, finding: added.dropFirst()) }.joined(separator: [token]))
        }
        let plain = text.precomposedStringWithCanonicalMapping.lowercased()
        let (whole, words) = (NSString(string: plain), try NSRegularExpression(pattern: stored.pattern))
        return words.matches(in: plain, range: NSRange(location: 0, length: whole.length)).flatMap {
            merged(Array(whole.substring(with: $0.range).utf8))
        }
    }

    private func merged(_ word: [UInt8]) -> [Int] {
        var tokens = word.indices.compactMap {
            ids[letters[word[$0], default: ""] + ($0 == word.count - 1 ? facts.spelling.suffix ?? "" : "")]
                ?? facts.spelling.unknown
        }
        while let (rank, at) = tokens.indices.dropLast()
            .compactMap({ at in ranks[[tokens[at], tokens[at + 1]]].map { ($0, at) } }).min(by: <)
        {
            tokens.replaceSubrange(at...at + 1, with: [stored.merges[rank][2]])
        }
        return tokens
    }
}
