import Foundation

/// Turns texts and chats into ids, and shows the interpreter their pictures. It is used on the model's queue alone.
final class Prompts: @unchecked Sendable {
    private let model: Model
    /// The last pictures, by their hash, so that each is encoded once. The newest is last.
    private var encoded: [(key: Int, picture: Sight.Encoded)] = []
    /// Beside those of the last prompt.
    private let kept = 8

    init(_ model: Model) { self.model = model }

    /// The text has the model's marker for each picture.
    func ids(of text: String, pictures: [Picture]) throws -> [Int] {
        guard let sight = try sight(for: pictures) else {
            return try model.tokenizer.encode(text, addSpecialTokens: true)
        }
        return try showing(pictures, sight) {
            let whole = try sight.joined(text.components(separatedBy: sight.marker), around: $0) { $0 }
            return try model.tokenizer.encode(whole, addSpecialTokens: sight.textGetsSpecialTokens)
        }
    }

    func ids(of chat: [ChatMessage]) throws -> [Int] {
        let (tokenizer, pictures) = (try model.tokenizer, chat.flatMap(\.pictures))
        guard let sight = try sight(for: pictures) else { return try tokenizer.encode(chat: chat) }
        return try showing(pictures, sight) { encoded in
            // swift-transformers gives a chat only as ids. A picture's text may join up with the text around it, so
            // they are turned back into text, unless that would change them.
            var ids = try tokenizer.encode(chat: chat)
            let text = try tokenizer.decode(ids, skipSpecialTokens: false)
            if try tokenizer.encode(text, addSpecialTokens: false) == ids {
                let whole = try sight.joined(text.components(separatedBy: sight.marker), around: encoded) { $0 }
                ids = try tokenizer.encode(whole, addSpecialTokens: false)
            } else {
                let pieces = ids.split(
                    separator: try tokenizer.id(of: sight.marker) ?? -1, omittingEmptySubsequences: false)
                ids = try sight.joined(pieces.map(Array.init), around: encoded) {
                    try tokenizer.encode($0, addSpecialTokens: false)
                }
            }
            guard sight.chatGetsSpecialTokens, let slots = model.description.tokenizer?.templates.first else {
                return ids
            }
            return slots.flatMap { $0.text == nil ? [$0.id] : ids }
        }
    }

    private func sight(for pictures: [Picture]) throws -> Sight? {
        let sight = try model.interpreter.stage.sight
        guard sight != nil || pictures.isEmpty else { throw ModelError("This model reads no pictures.") }
        return sight
    }

    private func showing(_ pictures: [Picture], _ sight: Sight, ids: ([Sight.Encoded]) throws -> [Int]) throws -> [Int]
    {
        let own = try pictures.map { picture in
            var hasher = Hasher()
            hasher.combine([picture.width, picture.height])
            picture.pixels.withUnsafeBytes { hasher.combine(bytes: $0) }
            let key = hasher.finalize()
            let found = try encoded.first { $0.key == key }?.picture ?? model.interpreter.see(picture, with: sight)
            encoded = encoded.filter { $0.key != key } + [(key, found)]
            return found
        }
        encoded = encoded.suffix(kept + own.count)
        let found = try ids(own)
        model.interpreter.show(try sight.shown(own, in: found))
        return found
    }
}
