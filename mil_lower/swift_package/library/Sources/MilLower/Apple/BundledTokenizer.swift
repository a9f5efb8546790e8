#if canImport(CoreML)
import Foundation

#if canImport(Tokenizers)
import Tokenizers

private struct BundledTokenizer: TextTokenizer {
    let inner: any Tokenizer
    let letter: Int?

    func encode(_ text: String, addSpecialTokens: Bool) -> [Int] {
        inner.encode(text: text, addSpecialTokens: addSpecialTokens)
    }

    func encode(chat: [ChatMessage]) throws -> [Int] {
        try inner.applyChatTemplate(messages: chat.map { ["role": $0.role.rawValue, "content": $0.content] })
    }

    func decode(_ ids: [Int], skipSpecialTokens: Bool) -> String {
        guard let letter else {
            return ids.isEmpty ? "" : inner.decode(tokens: ids, skipSpecialTokens: skipSpecialTokens)
        }
        // swift-transformers decodes byte tokens, such as <0x0A>, only when another kind of token follows them.
        var text = inner.decode(tokens: ids + [letter], skipSpecialTokens: skipSpecialTokens)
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
    #if canImport(Tokenizers)
    if let facts = description.tokenizer, facts.isPortable {
        let inner = try await AutoTokenizer.from(modelFolder: folder.appendingPathComponent("Tokenizer"))
        return BundledTokenizer(inner: inner, letter: facts.letter)
    }
    #endif
    return nil
}
#endif
