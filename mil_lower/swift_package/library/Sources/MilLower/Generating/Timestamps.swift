import Foundation

/// A segment in samples of its window.
struct Span {
    let start: Int
    let end: Int
    /// With the timestamps.
    let tokens: [Int]
}

/// Tokens with which a model writes each segment as its start, its words and its end. A last start with no words after
/// it says that the window ends in the middle of a segment.
struct Timestamps: Decodable, Sendable {
    /// The token that asks for none. They are the tokens after it.
    let off: Int
    /// From one to the next.
    let samples: Int
    /// How many of them into a window its first segment may begin.
    let latestStart: Int?

    private var timeZero: Int { off + 1 }

    /// The scores for the token after the `written` ones, with -infinity for those that would break the form.
    func allowed(_ logits: [Double], after written: [Int], words: Int) -> [Double] {
        var scores = logits
        func ban(_ start: Int, _ end: Int) {
            for token in stride(from: start, to: min(end, scores.count), by: 1) {
                scores[token] = -Double.infinity
            }
        }
        let latest: Int = written.last(where: { $0 >= timeZero }) ?? timeZero
        ban(off, timeZero)
        if written.isEmpty {
            ban(0, timeZero)
            if let limit = latestStart {
                ban(timeZero + limit + 1, logits.count)
            }
        } else if written[written.count - 1] < timeZero {
            // Among a segment's words. It must not be empty.
            ban(timeZero, latest + 1)
        } else if written.count == 1 || written[written.count - 2] >= timeZero {
            // After a segment's start.
            ban(timeZero, logits.count)
        } else {
            // After a segment's end.
            ban(0, words)
            ban(timeZero, latest)
        }
        // Neighbouring timestamps share their probability, so they compete with the words as one.
        let best: Double = scores.prefix(timeZero).max() ?? -Double.infinity
        var odds = 0.0
        for score in scores.dropFirst(timeZero) where score.isFinite {
            odds += exp(Double(score) - Double(best))
        }
        if odds > 1 {
            ban(0, timeZero)
        }
        return scores
    }

    /// The whole segments of a window of `length` samples, given its tokens without the end token, and where the next
    /// window starts.
    func wholeSegments(in tokens: [Int], length: Int) -> (spans: [Span], step: Int) {
        func sample(_ token: Int, otherwise: Int) -> Int {
            return token >= timeZero ? min((token - timeZero) * samples, length) : otherwise
        }
        var ends: [Int] = tokens.indices.dropFirst().filter { tokens[$0 - 1] >= timeZero && tokens[$0] >= timeZero }
        let isWhole: Bool =
            ends.isEmpty || (tokens[tokens.count - 2] < timeZero && tokens[tokens.count - 1] >= timeZero)
        if isWhole {
            ends.append(tokens.count)
        }
        var spans: [Span] = []
        var first = 0
        for end in ends where end > first {
            let part = Array(tokens[first..<end])
            let from = sample(tokens[first], otherwise: 0)
            spans.append(Span(start: from, end: sample(tokens[end - 1], otherwise: length), tokens: part))
            first = end
        }
        return (spans, isWhole ? length : spans[spans.count - 1].end)
    }
}
