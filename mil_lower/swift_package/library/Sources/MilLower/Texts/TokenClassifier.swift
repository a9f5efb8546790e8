public struct Entity: TextSpan, Sendable, Equatable {
    public let label: String
    public let score: Double
    /// As the tokenizer spells it. `range(in:)` finds it as it was written.
    public let word: String
    public let start: Int
    public let end: Int
    /// Of its first token, among those that the model read.
    public let index: Int
}

/// Finds named entities, or whatever else the model tags tokens with.
public final class TokenClassifier: ModelTask {
    /// How tokens become entities, as transformers' `aggregation_strategy`.
    public enum Grouping: Sendable {
        /// Each token stands alone, with its label's B- or I-.
        case none
        /// Neighbouring tokens of one class are joined.
        case simple
        /// So are words, which take the class of their first token, of their tokens' average, or of the surest one.
        case first, average, max
    }

    private struct Classes: Decodable {
        let labels: [String]
        let unknown: Int?
        /// A token that continues a word has a prefix, such as BERT's ##.
        let marksSubwords: Bool
    }

    /// A token or a word.
    private struct Piece {
        var tokens: [Token]
        let (spelling, scores, index): (String, [Double], Int)
        let continuesWord: Bool

        var best: Int { order(of: scores)[0] }
    }

    private let reading: Reading<Classes>

    public init(_ model: Model) throws { reading = try Reading(model) }

    /// A long text is cut, unless there is a `stride`: the tokens that a window shares with the one before.
    public func entities(
        in text: String, grouping: Grouping = .simple, ignoring ignored: [String] = ["O"], stride: Int? = nil
    ) async throws -> [Entity] {
        try await reading.model.perform { [self] in
            let tokens = try reading.tokens(text, located: true)
            let rows =
                try stride.map { try tokens.windows(of: 0, within: reading.limit, overlap: $0) }
                ?? [tokens.cut(to: reading.limit, keepsEnd: reading.medium.keepsEnd)]
            let found = try rows.filter { !$0.isEmpty }.flatMap {
                try entities(pieces(of: $0, in: text), grouping, text)
            }
            let kept = found.filter { !ignored.contains($0.label) }
            return rows.count > 1 ? withoutOverlaps(kept) : kept
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        struct Tagged: Encodable {
            let (entity, score, index, word, start, end): (String, Double, Int, String, Int, Int)
        }
        return try await entities(in: arguments.texts(atMost: 1)[0], grouping: .none).map {
            Tagged(entity: $0.label, score: $0.score, index: $0.index, word: $0.word, start: $0.start, end: $0.end)
        }
    }

    private func pieces(of tokens: [Token], in text: String) throws -> [Piece] {
        let (rows, scalars) = (try reading.rows(for: tokens), Array(text.unicodeScalars))
        let spellings = try reading.model.tokenizer.tokens(tokens.map(\.id))
        return tokens.indices.filter { tokens[$0].text != nil }.map { index in
            let (token, isUnknown) = (tokens[index], tokens[index].id == reading.meaning.unknown)
            let continues =
                reading.meaning.marksSubwords
                ? spellings[index].unicodeScalars.count != token.end - token.start
                : token.start > 0 && !scalars[(token.start - 1)...].prefix(2).contains(" ")
            return Piece(
                tokens: [token],
                spelling: isUnknown ? String(text.unicodeScalars[token.range(in: text)]) : spellings[index],
                scores: softmax(rows[index]), index: index, continuesWord: continues && !isUnknown)
        }
    }

    private func entities(_ given: [Piece], _ grouping: Grouping, _ text: String) throws -> [Entity] {
        let (labels, isByWords) = (reading.meaning.labels, grouping != .none && grouping != .simple)
        func tag(_ piece: Piece) -> Substring {
            labels[piece.best].dropFirst(["B-", "I-"].contains(labels[piece.best].prefix(2)) ? 2 : 0)
        }
        let pieces = runs(of: given) { isByWords && $1.continuesWord }.map { word($0, grouping) }
        let groups = runs(of: pieces) { grouping != .none && tag($0) == tag($1) && !labels[$1.best].hasPrefix("B-") }
        return try groups.map { run in
            let (tokens, label) = (run.flatMap(\.tokens), labels[run[0].best])
            let whole = Token(id: 0, start: tokens[0].start, end: tokens[tokens.count - 1].end)
            let word =
                grouping == .none
                ? run[0].spelling
                : tokens.contains { $0.id == reading.meaning.unknown }
                    ? String(text.unicodeScalars[whole.range(in: text)])
                    : try reading.model.tokenizer.decode(tokens.map(\.id), skipSpecialTokens: false)
            return Entity(
                label: grouping == .none ? label : String(label.split(separator: "-", maxSplits: 1).last ?? ""),
                score: run.reduce(0) { $0 + $1.scores[$1.best] } / Double(run.count), word: word, start: whole.start,
                end: whole.end, index: run[0].index)
        }
    }

    private func word(_ run: [Piece], _ grouping: Grouping) -> Piece {
        let scores =
            switch grouping {
            case .average: run[0].scores.indices.map { at in run.reduce(0) { $0 + $1.scores[at] } / Double(run.count) }
            case .max: run[order(of: run.map { $0.scores[$0.best] })[0]].scores
            default: run[0].scores
            }
        return Piece(
            tokens: run.flatMap(\.tokens), spelling: run[0].spelling, scores: scores, index: run[0].index,
            continuesWord: false)
    }

    /// Where windows have found entities that overlap, keeps the longer one, or else the likelier.
    private func withoutOverlaps(_ entities: [Entity]) -> [Entity] {
        entities.sorted { $0.start < $1.start }.reduce(into: []) { kept, new in
            guard let last = kept.last, new.start < last.end else { return kept.append(new) }
            if (new.end - new.start, new.score) > (last.end - last.start, last.score) { kept[kept.count - 1] = new }
        }
    }
}

/// Splits before each item that does not continue the one before it.
func runs<Item>(of items: [Item], where continues: (Item, Item) -> Bool) -> [[Item]] {
    items.reduce(into: []) { runs, item in
        if let last = runs.last?.last, continues(last, item) {
            runs[runs.count - 1].append(item)
        } else {
            runs.append([item])
        }
    }
}
