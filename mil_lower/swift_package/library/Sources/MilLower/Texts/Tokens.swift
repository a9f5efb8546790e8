/// One token of a text or of a pair.
struct Token: Sendable {
    var id: Int
    var type = 0
    /// Which text of a pair it is from. None if the tokenizer added it.
    var text: Int?
    /// The number of its word, and its place in Unicode scalars. They are known only after `Spelling.locate`.
    var word = 0
    var start = 0
    var end = 0
}

/// Making tokens fit a length. Those that the tokenizer adds around the texts always stay.
extension [Token] {
    func length(of text: Int?) -> Int { filter { $0.text == text }.count }

    /// How many tokens of one text fit beside all the others.
    func room(for text: Int, within most: Int) -> Int { most - count + length(of: text) }

    /// With only `count` tokens of one of the texts, from its token number `start`.
    func excerpt(of text: Int, from start: Int, count: Int) -> [Token] {
        var seen = 0
        return filter { token in
            guard token.text == text else { return true }
            seen += 1
            return start < seen && seen <= start + count
        }
    }

    /// A pair loses tokens from its longer text first, or from the text `only` if some of that would be left.
    func cut(to most: Int, keepsEnd: Bool, only: Int? = nil) throws -> [Token] {
        guard count > most else { return self }
        let (lengths, room) = ([length(of: 0), length(of: 1)], most - length(of: nil))
        guard room > 0 else { throw ModelError("\(most) tokens leave no room for a text.") }
        var (spared, share) = (lengths[1] < lengths[0] ? 1 : 0, room / 2)
        if let only, lengths[1 - only] < room { (spared, share) = (1 - only, room) }
        let kept = Swift.min(lengths[spared], share)
        return [(spared, kept), (1 - spared, room - kept)].reduce(self) { tokens, part in
            tokens.excerpt(of: part.0, from: keepsEnd ? lengths[part.0] - part.1 : 0, count: part.1)
        }
    }

    /// Rows that between them hold all of one text. Each repeats the last `overlap` of its tokens in the one before.
    func windows(of text: Int, within most: Int, overlap: Int) throws -> [[Token]] {
        let room = room(for: text, within: most)
        guard length(of: text) > room else { return [self] }
        guard overlap >= 0, overlap < room else {
            throw ModelError("The stride is \(overlap), but must be less than the \(room) tokens of text in a window.")
        }
        let starts = stride(from: 0, to: length(of: text) - overlap, by: room - overlap)
        return starts.map { excerpt(of: text, from: $0, count: room) }
    }
}

/// What the tasks that read a text in one call have in common. Its methods belong inside `Model.perform`.
struct Reading<Meaning: Decodable & Sendable>: Sendable {
    struct Text: Decodable {
        let name: String
        let vocabSize: Int?
        let pad: Int
        /// The inputs that have 1 for each real token, and each token's type.
        let mask: String?
        let types: String?
        /// How many tokens the checkpoint's own library keeps.
        let limit: Int?
        let keepsEnd: Bool
        /// Padding changes the results, despite the mask.
        let feelsPadding: Bool
    }

    let (model, medium, meaning): (Model, Text, Meaning)
    private let input: ModelDescription.Input

    /// `medium` is for a text that is not the model's first input.
    init(_ model: Model, medium: Text? = nil) throws {
        self.medium = try medium ?? model.description.details(Ends<Text, Meaning>.self).input
        (self.model, meaning) = (model, try model.description.details(Ends<ModelDescription.End, Meaning>.self).output)
        input = try model.description.input(named: self.medium.name)
    }

    /// The most tokens that the package takes.
    var longest: Int { input.longest }
    /// The same, unless the checkpoint's library keeps fewer.
    var limit: Int { min(longest, medium.limit ?? .max) }

    /// Of one text or two, uncut. `located` ones know their word, their start and their end.
    func tokens(_ text: String, _ pair: String? = nil, located: Bool = false) throws -> [Token] {
        let (tokenizer, texts) = (try model.tokenizer, [text] + (pair.map { $0.isEmpty ? [] : [$0] } ?? []))
        guard let facts = model.description.tokenizer else { throw ModelError("The model has no tokenizer.") }
        return try facts.templates[texts.count - 1].flatMap { slot -> [Token] in
            guard let number = slot.text else { return [Token(id: slot.id, type: slot.type)] }
            let ids = try tokenizer.encode(texts[number], addSpecialTokens: false)
            let tokens = ids.map { Token(id: $0, type: slot.type, text: number) }
            return located
                ? facts.spelling.locate(tokens, spelled: try tokenizer.tokens(ids), in: texts[number]) : tokens
        }
    }

    /// They are padded to the shortest length that fits.
    func outputs(for tokens: [Token]) throws -> [String: Value] {
        guard (1...longest).contains(tokens.count) else {
            throw ModelError("The text has \(tokens.count) tokens, but the model takes 1 to \(longest).")
        }
        try checkTokens(tokens.map(\.id), vocabularySize: medium.vocabSize ?? .max)
        var rows = [medium.name: input.padded(tokens.map(\.id), with: medium.pad)]
        if medium.feelsPadding, let length = rows[medium.name]?.shape.last, length > tokens.count {
            throw ModelError("Padding \(tokens.count) tokens to \(length) would change this model's results.")
        }
        if let types = medium.types { rows[types] = input.padded(tokens.map(\.type), with: 0) }
        if let mask = medium.mask {
            rows[mask] = input.padded(tokens.map { _ in 1 }, with: 0)
            if (try? model.description.input(named: mask)) == nil, rows.removeValue(forKey: mask)?.0.last == 0 {
                throw ModelError("The text needs padding, which nothing hides. Convert without --fix \(mask).")
            }
        }
        return try model.interpreter.run(rows.mapValues { .tensor(Tensor(integers: $0, shape: $1)) })
    }

    /// The first output's row for each token.
    func rows(for tokens: [Token]) throws -> [[Float]] {
        try outputs(for: tokens).tensor(model.description.firstOutput).rows(tokens.count)
    }

    /// The first output, for a model that gives one row for a whole text.
    func row(for tokens: [Token]) throws -> [Float] {
        try outputs(for: tokens).tensor(model.description.firstOutput).rows(1).first ?? []
    }
}

/// A stretch of a text, counted in Unicode scalars as Python counts it.
public protocol TextSpan {
    var start: Int { get }
    var end: Int { get }
}

extension TextSpan {
    /// In the text that it was found in.
    public func range(in text: String) -> Range<String.Index> {
        let scalars = text.unicodeScalars
        return scalars.prefix(start).endIndex..<scalars.prefix(end).endIndex
    }
}

extension Token: TextSpan {}
