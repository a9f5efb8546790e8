import Foundation
import Tokenizers

/// The tokenizer that this Swift package holds, if it holds one.
func bundledTokenizer() async throws -> (any Tokenizer)? {
    guard Facts.hasTokenizer else {
        return nil
    }
    guard let folder = Bundle.module.url(forResource: "Tokenizer", withExtension: nil) else {
        throw GenerationError("The folder Tokenizer is missing from the resources.")
    }
    return try await AutoTokenizer.from(modelFolder: folder)
}

func need(_ tokenizer: (any Tokenizer)?) throws -> any Tokenizer {
    guard let found = tokenizer else {
        throw GenerationError("This model has no tokenizer that swift-transformers can load. Work with token ids.")
    }
    return found
}

/// The text that tokens add to a prompt. One may hold part of a character, or a space that shows only mid-text.
struct TextStream {
    private let tokenizer: any Tokenizer
    private var tokens: [Int]
    private var shown = 0

    init(_ tokenizer: any Tokenizer, after prompt: [Int] = []) {
        self.tokenizer = tokenizer
        tokens = prompt
        _ = advance(holdingBack: true)
    }

    /// The characters that this token completes.
    mutating func add(_ token: Int) -> String {
        tokens.append(token)
        return advance(holdingBack: true)
    }

    /// What was held back in case a later token completed it.
    mutating func finish() -> String {
        return advance(holdingBack: false)
    }

    /// Counts scalars, since a new one may join the last character.
    private mutating func advance(holdingBack: Bool) -> String {
        var scalars = Array(text(of: tokens, in: tokenizer).unicodeScalars)
        while holdingBack, let last = scalars.last, last.value == 0xFFFD {
            scalars.removeLast()
        }
        var added = ""
        added.unicodeScalars.append(contentsOf: scalars.dropFirst(shown))
        shown = max(shown, scalars.count)
        return added
    }
}

/// Whether the last of `ids` completes one of the checkpoint's stop strings.
func endsWithStopString(_ ids: [Int], in tokenizer: (any Tokenizer)?) -> Bool {
    guard let coder = tokenizer else {
        return false
    }
    return completesStopString(Facts.rules.stopStrings, ids: ids) { text(of: $0, in: coder, skipSpecialTokens: false) }
}

func text(of tokens: [Int], in tokenizer: any Tokenizer, skipSpecialTokens: Bool = true) -> String {
    guard let letter = Facts.letterToken else {
        return tokens.isEmpty ? "" : tokenizer.decode(tokens: tokens, skipSpecialTokens: skipSpecialTokens)
    }
    // swift-transformers decodes byte tokens, such as <0x0A>, only when another kind of token follows them.
    var decoded = tokenizer.decode(tokens: tokens + [letter], skipSpecialTokens: skipSpecialTokens)
    decoded.unicodeScalars.removeLast()
    return decoded
}

/// Runs `work` on the queue, and streams what it emits. When the reader stops or is cancelled, emitting throws.
func streaming<Item: Sendable>(
    _ type: Item.Type, on queue: DispatchQueue, _ work: @escaping @Sendable ((Item) throws -> Void) throws -> Void
) -> AsyncThrowingStream<Item, Error> {
    let (stream, continuation) = AsyncThrowingStream<Item, Error>.makeStream()
    queue.async {
        do {
            try work { item in
                if case .terminated = continuation.yield(item) {
                    throw CancellationError()
                }
            }
            continuation.finish()
        } catch {
            continuation.finish(throwing: error)
        }
    }
    return stream
}
