import Foundation

public struct ChatMessage: Sendable {
    public enum Role: String, Sendable {
        case system, user, assistant
    }

    public var role: Role
    public var content: String
    /// For a model that sees. They come before the text.
    public var pictures: [Picture]

    public init(_ role: Role, _ content: String, pictures: [Picture] = []) {
        (self.role, self.content, self.pictures) = (role, content, pictures)
    }

    /// As the chat template of a model that sees takes the content.
    var parts: [[String: String]] {
        pictures.map { _ in ["type": "image"] } + (content.isEmpty ? [] : [["type": "text", "text": content]])
    }
}

/// Between text and tokens. On Apple's systems it is swift-transformers, and elsewhere the tokenizer of mil-lower.
public protocol TextTokenizer: Sendable {
    func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int]
    /// Up to where the assistant's next message starts.
    func encode(chat: [ChatMessage]) throws -> [Int]
    func decode(_ ids: [Int], skipSpecialTokens: Bool) throws -> String
    /// Each as the vocabulary spells it.
    func tokens(_ ids: [Int]) throws -> [String]
    func id(of token: String) throws -> Int?
}

struct TokenizerFacts: Decodable, Sendable {
    /// A token that the tokenizer adds, or the place of one of the texts.
    struct Slot: Decodable {
        let id: Int
        let type: Int
        let text: Int?
    }

    /// Whether swift-transformers can load it.
    let isPortable: Bool
    /// If there are byte tokens, the token of a letter.
    let letter: Int?
    let special: Set<Int>
    /// What it makes of one text, and of a pair.
    let templates: [[Slot]]
    let spelling: Spelling
}

/// Core ML would read outside its tables without an error.
func checkTokens(_ ids: some Sequence<Int>, vocabularySize: Int) throws {
    if let stray = ids.first(where: { $0 < 0 || $0 >= vocabularySize }) {
        throw ModelError("The token \(stray) is outside the vocabulary, 0 to \(vocabularySize - 1).")
    }
}

/// Without the spaces before punctuation and English contractions, as transformers may leave a decoded text.
func tidied(_ text: String) -> String {
    [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"].reduce(text) {
        $0.replacingOccurrences(of: $1, with: $1.trimmingCharacters(in: .whitespaces))
    }
}
