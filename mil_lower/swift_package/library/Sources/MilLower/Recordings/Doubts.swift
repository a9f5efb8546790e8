/// When Whisper takes a window for silence, or decodes it again. They mean what they do in transformers, and nil turns
/// one off.
public struct Thresholds: Decodable, Sendable {
    public var noSpeechThreshold: Double?
    public var logprobThreshold: Double?
    public var compressionRatioThreshold: Double?

    public init(noSpeech: Double? = 0.6, logprob: Double? = -1, compressionRatio: Double? = 2.4) {
        (noSpeechThreshold, logprobThreshold, compressionRatioThreshold) = (noSpeech, logprob, compressionRatio)
    }

    /// Whether it is silence, or steady noise that is faint or in which the model doubts that anyone speaks.
    func isStill(_ samples: ArraySlice<Float>, rate: Int, isDoubted: Bool = false) -> Bool {
        let (inaudible, faint, fewest) = (1e-9, 1e-4, 5)
        let powers = levels(of: samples, rate: rate).sorted()
        guard noSpeechThreshold != nil, let loudest = powers.last else { return false }
        let median = powers[powers.count / 2]
        let usual = powers.count >= fewest ? median : isDoubted ? min(median, faint) : 0
        return loudest <= (isDoubted ? 2 * usual : 1.5 * min(usual, faint)) + inaudible
    }
}

/// About what zlib gives. It spends 2 bytes on a new token, a little more on a repeated run, and 8 on a stream.
func compressionRatio(_ tokens: [Int]) -> Double {
    var (size, at) = (8.0, 0)
    while at < tokens.count {
        let longest = (0..<at).map { zip(tokens[$0...], tokens[at...]).prefix { $0 == $1 }.count }.max() ?? 0
        (size, at) = longest > 1 ? (size + 2.25, at + longest) : (size + 2, at + 1)
    }
    return Double(2 * tokens.count) / size
}

/// The samples up to the middle of the quietest moment in the window's last third.
func untilPause(in window: ArraySlice<Float>, rate: Int) -> Int {
    let last = window.suffix(window.count / 3)
    let (powers, size) = (levels(of: last, rate: rate), min(rate / 10, last.count))
    return window.count - last.count + (powers.firstIndex(of: powers.min() ?? 0) ?? 0) * size + size / 2
}

/// The power of each tenth of a second.
private func levels(of samples: ArraySlice<Float>, rate: Int) -> [Double] {
    let size = max(min(rate / 10, samples.count), 1)
    return (0..<samples.count / size).map { number in
        let own = samples.dropFirst(number * size).prefix(size).map(Double.init)
        let mean = own.reduce(0, +) / Double(size)
        return own.reduce(0) { $0 + ($1 - mean) * ($1 - mean) } / Double(size)
    }
}
