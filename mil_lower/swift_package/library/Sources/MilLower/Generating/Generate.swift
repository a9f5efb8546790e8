/// The stage that writes tokens, one after another.
struct Generate: Decodable, Sendable {
    /// A function that reads some tokens, which follow those that are remembered.
    struct Reader: Decodable, Sendable {
        let name: String
        let tokens: Int
        let logits: Bool
        /// If all its tokens, with padding, must lie within the first so many.
        let reach: Int?
        /// It takes the features of pictures too.
        let looks: Bool?
    }

    /// Layers with a sliding window keep only their newest rows, which limits how far a call can go back.
    struct Ring: Decodable, Sendable {
        let slots: Int
        let back: Int
    }

    /// The first reads a chunk and the second one token.
    let functions: [Reader]
    let context: Int
    let vocabSize: Int
    let endTokens: [Int]
    let rules: TokenRules
    /// Some memory sums up all tokens so far. It cannot go back, except to position 0, and padding must be -1.
    let recurrent: Bool
    let ring: Ring?
    /// The tokens to start from. With none, it continues the user's text.
    let start: [Int]
    /// By code, the tokens of which one must come second.
    let languages: [String: Int]
    let language: String?
    let sight: Sight?

    /// Of the functions that take this many tokens at this position, and give logits if those are needed.
    func cheapest(at position: Int, tokens: Int, logits: Bool) -> Reader {
        let able = functions.filter {
            $0.tokens == tokens && ($0.logits || !logits) && position + tokens <= $0.reach ?? .max && $0.looks != true
        }
        func cost(_ reader: Reader) -> (Int, Int) { (reader.logits ? 1 : 0, reader.reach ?? context) }
        return able.min { cost($0) < cost($1) } ?? functions[1]
    }

    /// Whether a call at `position` finds the rows that it needs, after calls that reached `written`.
    func holds(_ position: Int, written: Int) -> Bool {
        ring.map { position == 0 || written <= $0.slots || written - position <= $0.back } ?? true
    }

    /// Where a call writes. Core ML would read or write outside its tables without an error (rule B16).
    func slots(of function: String, given inputs: [String: Value], written: Int) throws -> Range<Int>? {
        guard let reader = functions.first(where: { $0.name == function }) else { return nil }
        let (ids, position) = (try inputs.tensor("input_ids").integers, try inputs.tensor("position").integers.first)
        try checkTokens(ids.filter { !recurrent || $0 != -1 }, vocabularySize: vocabSize)
        let last = reader.reach.map { $0 - reader.tokens } ?? context - 1
        guard let position, position >= 0, position <= last else {
            throw ModelError("'\(function)' takes positions from 0 to \(last).")
        }
        guard holds(position, written: written) else {
            throw ModelError("The sliding windows no longer hold what position \(position) needs. Start again from 0.")
        }
        return position..<position + reader.tokens
    }
}

extension Interpreter {
    var stage: Generate {
        get throws {
            guard let stage = description.generate else { throw ModelError("This model generates no tokens.") }
            return stage
        }
    }

    /// Keeps only the first `count` tokens. A recurrent model cannot go back, so it then keeps none.
    func rewind(to count: Int) {
        if count < held.count {
            held.removeLast(description.generate?.recurrent == true ? held.count : held.count - max(count, 0))
        }
    }

    /// Adds tokens to the memories, and computes no more than that needs.
    func append(_ ids: ArraySlice<Int>) throws {
        let stage = try check(ids)
        var rest = ids
        while !rest.isEmpty {
            // The few tokens that an answer starts from are not worth loading another function for.
            let size = stage.start.isEmpty ? stage.functions[0].tokens : 1
            var reader = stage.cheapest(at: held.count, tokens: size, logits: false)
            var count = min(reader.tokens, rest.count)
            if let sight = stage.sight, let look = stage.functions.first(where: { $0.looks == true }) {
                let at = held.count
                let furthest = sight.stop(shown, from: at, to: at + min(look.tokens, rest.count))
                count = min(count, furthest - at)
                if shown.contains(where: { $0.span.overlaps(at..<at + count) }) {
                    (reader, count) = (look, furthest - at)
                }
            }
            _ = try read(rest.prefix(count), by: reader, of: stage)
            rest = rest.dropFirst(count)
        }
    }

    /// Adds one token, and returns the logits of the next.
    func decode(_ token: Int) throws -> [Float] {
        let stage = try check([token])
        guard !shown.contains(where: { $0.places.last == held.count }) else {
            throw ModelError("The prompt ends with a picture. Put some text after it.")
        }
        let reader = stage.cheapest(at: held.count, tokens: 1, logits: true)
        let logits = try read([token], by: reader, of: stage).tensor("logits").floats
        guard logits.count >= stage.vocabSize, logits.allSatisfy(\.isFinite) else {
            throw ModelError("The logits are not finite. Convert the model with a higher --precision.")
        }
        return logits
    }

    /// The logits of the token after `ids`. Tokens that the memories hold already cost nothing.
    func scores(after ids: [Int]) throws -> [Float] {
        rewind(to: zip(held, ids.dropLast()).prefix { $0 == $1 }.count)
        // Tokens that see the last one are read with it, and it is then read again.
        if ids.count == shown.first?.prompt.count, held.count < ids.count - 1 {
            guard let most = try stage.functions.first(where: { $0.looks == true })?.tokens, ids.count <= most else {
                throw ModelError("The prompt does not fit one call. Shorten its text, and give it one picture.")
            }
            try append(ids[held.count...])
            rewind(to: ids.count - 1)
        }
        try append(ids[held.count..<ids.count - 1])
        return try decode(ids[ids.count - 1])
    }

    /// Chooses the tokens after `prompt`, up to an end token or the limit, or until `receive` returns false.
    func tokens(
        after prompt: [Int], limits: Limits, choose: ([Double], [Int]) -> Int, receive: ([Int]) throws -> Bool
    ) throws {
        let context = try stage.context
        guard (1...context).contains(prompt.count) else {
            throw ModelError("The prompt has \(prompt.count) tokens, but the model takes 1 to \(context).")
        }
        var ids = prompt
        while ids.count < limits.mostTokens {
            ids.append(choose(limits.apply(to: try scores(after: ids), after: ids), ids))
            if try !receive(ids) || limits.endTokens.contains(ids[ids.count - 1]) { return }
        }
    }

    private func check(_ ids: ArraySlice<Int>) throws -> Generate {
        let stage = try stage
        try checkTokens(ids, vocabularySize: stage.vocabSize)
        guard held.count + ids.count <= stage.context else {
            throw ModelError("The context of \(stage.context) tokens is full.")
        }
        return stage
    }

    private func read(_ ids: ArraySlice<Int>, by reader: Generate.Reader, of stage: Generate) throws -> [String: Value]
    {
        if !stage.holds(held.count, written: written) {
            let earlier = held
            held = []
            try append(earlier[...])
        }
        let padded = ids + repeatElement(stage.recurrent ? -1 : ids[ids.startIndex], count: reader.tokens - ids.count)
        var inputs: [String: Value] = [
            "input_ids": .tensor(Tensor(integers: Array(padded), shape: [1, reader.tokens])),
            "position": .tensor(Tensor(integers: [held.count], shape: [1])),
        ]
        if let sight = stage.sight {
            inputs.merge(sight.positions(shown, from: held.count, tokens: reader.tokens)) { $1 }
            let range = held.count..<held.count + ids.count
            inputs.merge(reader.looks == true ? sight.features(shown, in: range, tokens: reader.tokens) : [:]) { $1 }
        }
        let outputs = try call(reader.name, inputs)
        held += ids
        return outputs
    }
}

extension Model {
    /// Hands each new token to `receive`, up to an end token, a stop string, `maxTokens` or a full context.
    func generate(
        after prompt: [Int], source: [Int], rules: TokenRules, maxTokens: Int?, sampling: Sampling,
        alsoEnding: [Int] = [],
        receive: (Int) throws -> Void
    ) throws {
        let most = maxTokens ?? rules.mostNewTokens(promptLength: prompt.count) ?? .max
        let limits = Limits(
            after: prompt, maxTokens: most, source: source, stage: try interpreter.stage, rules: rules,
            alsoEnding: alsoEnding)
        var sampler = Sampler(sampling)
        try interpreter.tokens(after: prompt, limits: limits) {
            sampler.sample($0, after: $1)
        } receive: { ids in
            try receive(ids[ids.count - 1])
            guard hasTokenizer else { return true }
            return try !completesStopString(rules.stopStrings, ids: ids) {
                try tokenizer.decode($0, skipSpecialTokens: false)
            }
        }
    }

    /// Emits the text that the tokens of `generate` add to those of `prompt`.
    func write(after prompt: [Int], emit: @escaping (String) -> Void, generate: ((Int) throws -> Void) throws -> Void)
        throws
    {
        // One token may hold part of a character, or a space that shows only mid-text, so all are decoded each time.
        // The prompt's end is enough for that, if it has some text and starts with a whole character.
        var (ids, shown) = (Array(prompt.suffix(16)), 0)
        while ids.count < prompt.count,
            try tokenizer.decode(ids, skipSpecialTokens: true).unicodeScalars.first ?? "\u{FFFD}" == "\u{FFFD}"
        {
            ids = Array(prompt.suffix(ids.count + 1))
        }
        func advance(isLast: Bool) throws -> String {
            var scalars = Array(try tokenizer.decode(ids, skipSpecialTokens: true).unicodeScalars)
            while !isLast, scalars.last == "\u{FFFD}" { scalars.removeLast() }
            defer { shown = max(shown, scalars.count) }
            return String(String.UnicodeScalarView(scalars.dropFirst(shown)))
        }
        _ = try advance(isLast: false)
        try generate { token in
            ids.append(token)
            if case let piece = try advance(isLast: false), !piece.isEmpty { emit(piece) }
        }
        if case let rest = try advance(isLast: true), !rest.isEmpty { emit(rest) }
    }
}

/// The answer of a model that writes.
struct Generated: Encodable, Sendable {
    let generatedText: String

    /// As many as `mil-lower run` writes, unless the checkpoint has a limit.
    static let mostTokens = 256
}
