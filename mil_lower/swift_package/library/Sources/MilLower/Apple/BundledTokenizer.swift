#if canImport(CoreML)
import Foundation

// Not canImport, which also finds the module if another package of the app depends on it.
#if TOKENIZERS
import Tokenizers

private struct BundledTokenizer: TextTokenizer {
    let inner: any Tokenizer
    let facts: TokenizerFacts
    let sees: Bool

    func encode(_ text: String, addSpecialTokens: Bool) -> [Int] {
        inner.encode(text: text, addSpecialTokens: addSpecialTokens)
    }

    func encode(chat: [ChatMessage]) throws -> [Int] {
        func content(of message: ChatMessage) -> any Sendable { sees ? message.parts : message.content }
        return try inner.applyChatTemplate(
            messages: chat.map { ["role": $0.role.rawValue, "content": content(of: $0)] })
    }

    func decode(_ ids: [Int], skipSpecialTokens: Bool) -> String {
        // The WordPiece decoder of swift-transformers ends the app if no token is left for it.
        let kept = ids.filter {
            !(skipSpecialTokens && facts.special.contains($0)) && inner.convertIdToToken($0) != nil
        }
        guard let letter = facts.letter else {
            return kept.isEmpty ? "" : inner.decode(tokens: kept, skipSpecialTokens: false)
        }
        // swift-transformers decodes byte tokens, such as <0x0A>, only when another kind of token follows them.
        var text = inner.decode(tokens: kept + [letter], skipSpecialTokens: false)
        _ = text.unicodeScalars.popLast()
        return text
    }

    func tokens(_ ids: [Int]) -> [String] { ids.map { inner.convertIdToToken($0) ?? "" } }

    /// swift-transformers gives a token that it lacks the id of its unknown token.
    func id(of token: String) -> Int? {
        inner.convertTokenToId(token).flatMap { inner.convertIdToToken($0) == token ? $0 : nil }
    }
}
#endif

func bundledTokenizer(_ description: ModelDescription, in folder: URL) async throws -> (any TextTokenizer)? {
    #if TOKENIZERS
    if let facts = description.tokenizer, facts.isPortable {
        let inner = try await AutoTokenizer.from(modelFolder: folder.appendingPathComponent("Tokenizer"))
        return BundledTokenizer(inner: inner, facts: facts, sees: description.generate?.sight != nil)
    }
    #endif
    return try WordTokenizer(description, in: folder)
}
#endif
