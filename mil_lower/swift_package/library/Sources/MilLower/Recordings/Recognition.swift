/// The meaning of an output that scores a tokenizer's tokens for each frame.
struct Subwords: Decodable, Sendable { let blank: Int }

/// The stage that scores a few frames after a token, until no frame is left.
struct Transduce: Decodable, Sendable {
    let function: String
    /// The first token.
    let start: Int
    /// The frames to go on by, for each class of that output.
    let durations: [Int]
    /// Tokens at one frame.
    let mostAtOnce: Int
}

/// From samples to tokens, as they come: by a transducer's greedy decoding, or else by CTC's.
struct Recognition {
    /// A token, and its frames.
    struct Heard: Sendable {
        let (token, start): (Int, Int)
        var end: Int
    }

    private var frames: FrameStream<Subwords>
    private var decoder: Decoding

    var samples: Int { frames.samples }

    init(_ listening: Listening<Subwords>, stage: Transduce?) {
        let blank = listening.meaning.blank
        frames = FrameStream(listening)
        decoder = Decoding(model: listening.model, stage: stage, blank: blank, token: stage?.start ?? blank)
    }

    mutating func add(_ samples: [Float], isLast: Bool) throws -> [Heard] {
        var (found, decoder) = ([Heard](), decoder)
        defer { self.decoder = decoder }
        try frames.add(samples) { found += try decoder.add($0) }
        guard isLast else { return found }
        try frames.finish { found += try decoder.add($0) }
        return found + decoder.unfinished
    }

    private struct Decoding {
        let (model, stage, blank): (Model, Transduce?, Int)
        var token: Int
        var state: [String: Value] = [:]
        /// The next frame to read, and those that have come.
        var at = 0
        var seen = 0
        /// A transducer's tokens at this frame.
        var atOnce = 0
        /// The frame at which CTC's token began.
        var began = 0

        var unfinished: [Heard] { stage == nil && token != blank ? [Heard(token: token, start: began, end: at)] : [] }

        mutating func add(_ rows: [[Float]]) throws -> [Heard] {
            guard let stage else { return try collapsed(rows) }
            let (base, size) = (seen, try model.description.input(named: "frames").shape[1].most)
            var heard: [Heard] = []
            seen += rows.count
            for name in ["hidden", "cell"] where state[name] == nil {
                state[name] = try model.description.zeros(for: name)
            }
            // A call's scores hold until one of its frames gives a token.
            while at < seen {
                let (first, block, width) = (at, rows[(at - base)...].prefix(size), rows[0].count)
                let padded = Array(block.joined()) + repeatElement(0, count: (size - block.count) * width)
                var given = state
                given["frames"] = .tensor(Tensor(padded, shape: [1, size, width]))
                given["token"] = .tensor(Tensor(integers: [token], shape: [1]))
                let found = try model.interpreter.call(stage.function, given)
                let logits = try found.tensor("logits").rows()
                let durations = stage.durations.isEmpty ? nil : try found.tensor("durations").rows()
                var best = blank
                while best == blank && at < first + block.count {
                    best = try likeliest(logits[at - first])
                    let step = try durations.map { stage.durations[try likeliest($0[at - first])] }
                    if best != blank {
                        heard.append(Heard(token: best, start: at, end: at + (step ?? 1)))
                        (token, atOnce) = (best, atOnce + 1)
                        for name in state.keys { state[name] = .tensor(try found.tensor("next_" + name)) }
                    }
                    if best == blank || step ?? 0 > 0 || atOnce >= stage.mostAtOnce {
                        (at, atOnce) = (at + max(step ?? 1, 1), 0)
                    }
                }
            }
            return heard
        }

        /// A run of frames with the same best class gives its token once.
        private mutating func collapsed(_ rows: [[Float]]) throws -> [Heard] {
            var heard: [Heard] = []
            for best in try rows.map(likeliest) {
                if best != token {
                    heard += unfinished
                    (token, began) = (best, at)
                }
                at += 1
            }
            return heard
        }
    }
}

private func likeliest(_ scores: [Float]) throws -> Int {
    guard scores.allSatisfy({ $0 < .infinity }), let best = scores.firstIndex(of: scores.max() ?? 0) else {
        throw ModelError("The scores are not finite. Convert the model with a higher --precision.")
    }
    return best
}
