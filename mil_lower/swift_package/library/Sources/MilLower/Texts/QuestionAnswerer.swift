public struct Answer: TextSpan, Encodable, Sendable, Equatable {
    public fileprivate(set) var score: Double
    public let start: Int
    public let end: Int
    /// Empty if the context has none.
    public let answer: String
}

/// Answers a question with a stretch of a context, which may be of any length.
public final class QuestionAnswerer: ModelTask {
    private struct Starts: Decodable {
        let name: String
        /// The output with the logits that the answer ends at a token.
        let ends: String
        /// The tokens that are read at once, unless the package takes fewer.
        let window: Int
        /// The token at which the model points if the context has no answer.
        let noAnswer: Int?
        let contextFirst: Bool
    }

    private let reading: Reading<Starts>
    /// Which text of the pair the context is.
    private var own: Int { reading.meaning.contextFirst ? 0 : 1 }

    public init(_ model: Model) throws { reading = try Reading(model) }

    /// The best is first. `longest` is in tokens. With `allowsNone`, the empty answer competes with the others.
    public func answers(
        to question: String, in context: String, topK: Int = 1, longest: Int = 15, allowsNone: Bool = false
    ) async throws -> [Answer] {
        try await reading.model.perform { [self] in
            var (found, none) = ([Answer](), 1.0)
            for row in try rows(question, context) {
                let (outputs, null) = (
                    try reading.outputs(for: row), row.firstIndex { $0.id == reading.meaning.noAnswer }
                )
                func chances(_ name: String) throws -> [Double] {
                    let logits = zip(row, try outputs.tensor(name).floats)
                    return softmax(logits.map { $0.text == own || $0.id == reading.meaning.noAnswer ? $1 : -.infinity })
                }
                let (starts, ends) = (try chances(reading.meaning.name), try chances(reading.meaning.ends))
                none = min(none, starts[null ?? 0] * ends[null ?? 0])
                let places = row.indices.filter { row[$0].text == own }
                let spans = places.flatMap { first in
                    places.drop { $0 < first }.prefix(max(longest, 0)).map { (first, $0) }
                }
                let scores = spans.map { starts[$0] * ends[$1] }
                // Several spans of tokens may become the same words, which add up their scores. So more are needed.
                for best in order(of: scores).prefix(2 * min(max(topK, 0), spans.count) + 10) {
                    let words = row[spans[best].0].word...row[spans[best].1].word
                    let tokens = row.filter { $0.text == own && words.contains($0.word) }
                    let whole = Token(id: 0, start: tokens[0].start, end: tokens[tokens.count - 1].end)
                    let text = String(context.unicodeScalars[whole.range(in: context)])
                    if let same = found.firstIndex(where: { $0.answer.lowercased() == text.lowercased() }) {
                        found[same].score += scores[best]
                    } else {
                        found.append(Answer(score: scores[best], start: whole.start, end: whole.end, answer: text))
                    }
                }
            }
            if allowsNone { found.append(Answer(score: none, start: 0, end: 0, answer: "")) }
            return order(of: found.map(\.score)).prefix(max(topK, 0)).map { found[$0] }
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let texts = try arguments.texts(atMost: 2)
        guard texts.count == 2 else { throw ModelError("Give the question, and then its context.") }
        return try await answers(to: texts[0], in: texts[1]).first
    }

    /// The question, with one window of the context after another.
    private func rows(_ question: String, _ context: String) throws -> [[Token]] {
        var tokens = try reading.tokens(own == 1 ? question : context, own == 1 ? context : question, located: true)
        guard tokens.length(of: 0) > 0, tokens.length(of: 1) > 0 else {
            throw ModelError("The question or the context is empty.")
        }
        let most = min(reading.meaning.window, reading.longest)
        var overlap = min(most / 2, 128)
        if tokens.count > most && tokens.room(for: own, within: most) <= overlap {  // The windows would not advance.
            tokens = tokens.excerpt(of: 1 - own, from: 0, count: min(64, (most - tokens.length(of: nil)) / 2))
            overlap = min(overlap, max(tokens.room(for: own, within: most) / 2, 0))
        }
        return try tokens.windows(of: own, within: most, overlap: overlap)
    }
}
