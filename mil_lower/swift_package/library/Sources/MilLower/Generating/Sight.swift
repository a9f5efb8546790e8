import Foundation

/// How pictures enter a language model's prompt. It is the twin of mil-lower's `Sight` in Python.
struct Sight: Decodable, Sendable {
    /// A picture as the encoder gave it.
    final class Encoded: Sendable {
        let (features, count, grid): ([Float], Int, Dimensions)

        init(features: [Float], count: Int, grid: Dimensions) {
            (self.features, self.count, self.grid) = (features, count, grid)
        }
    }

    /// A picture in a prompt, with the places of its tokens.
    struct Shown: Equatable {
        let picture: Encoded
        let places: [Int]
        /// All its ids, if they all see each other.
        let prompt: [Int]

        /// The places whose keys and values may depend on what comes later within it.
        var span: Range<Int> { prompt.isEmpty ? places[0]..<places[places.count - 1] + 1 : prompt.indices }

        static func == (one: Shown, other: Shown) -> Bool {
            one.picture === other.picture && one.places == other.places && one.prompt == other.prompt
        }
    }

    let encoder: String
    /// What a text or a chat template writes for a picture.
    let marker: String
    /// The token that stands for a vector, and its id.
    let placeholder: String
    let token: Int
    /// What takes the marker's place, by the grid. A placeholder there stands for a run of them.
    let texts: [String: String]
    let run: Int?
    let tiling: Tiling?
    let grid: [Int]?
    let hasGridPositions: Bool
    /// A picture's tokens all see each other, so one call must read them.
    let isWhole: Bool
    /// So do all those of the prompt.
    let hasWholePrompt: Bool
    /// What stands between the rows of a sheet's tokens.
    let rowEnd: String
    /// What follows a prompt that has pictures.
    let ending: String
    /// For a picture that comes without a text.
    let usualPrompt: String
    let textGetsSpecialTokens: Bool
    let chatGetsSpecialTokens: Bool

    /// What takes the place of this picture's marker.
    func text(for picture: Encoded) -> String {
        let rows = rowEnd.isEmpty ? 1 : picture.grid.height
        let row = String(repeating: placeholder, count: (run ?? picture.count) / rows)
        return (texts["\(picture.grid.width)x\(picture.grid.height)"] ?? texts[""] ?? "")
            .replacingOccurrences(of: placeholder, with: repeatElement(row, count: rows).joined(separator: rowEnd))
    }

    /// The pieces of a prompt around its markers, with what stands for each picture between them.
    func joined<Piece: RangeReplaceableCollection>(
        _ pieces: [Piece], around pictures: [Encoded], as convert: (String) throws -> Piece
    ) throws -> Piece {
        guard pieces.count == pictures.count + 1 else {
            throw ModelError("The prompt has \(marker) \(pieces.count - 1) times for \(pictures.count) pictures.")
        }
        let all = try zip(pictures, pieces.dropFirst()).reduce(pieces[0]) { try $0 + convert(text(for: $1.0)) + $1.1 }
        return pictures.isEmpty || ending.isEmpty ? all : try all + convert(ending)
    }

    func shown(_ pictures: [Encoded], in ids: [Int]) throws -> [Shown] {
        var places = ids.indices.filter { ids[$0] == token }[...]
        guard pictures.isEmpty || places.count == pictures.reduce(0, { $0 + $1.count }) else {
            throw ModelError("The prompt has \(placeholder) outside its pictures. Take that out of the text.")
        }
        return pictures.map { picture in
            defer { places = places.dropFirst(picture.count) }
            return Shown(
                picture: picture, places: Array(places.prefix(picture.count)), prompt: hasWholePrompt ? ids : [])
        }
    }

    /// Where a call must end, so that it does not take only the first part of a whole picture.
    func stop(_ shown: [Shown], from start: Int, to stop: Int) -> Int {
        shown.first { isWhole && start < $0.places[0] && $0.places[0] < stop && stop <= $0.places.last! }?.places[0]
            ?? stop
    }

    /// The inputs with which a call of `tokens` tokens looks at those in `range`.
    func features(_ shown: [Shown], in range: Range<Int>, tokens: Int) -> [String: Value] {
        let width = shown[0].picture.features.count / shown[0].picture.count
        var (features, left) = ([Float](repeating: 0, count: tokens * width), [Int](repeating: 0, count: tokens))
        for place in range { left[place - range.lowerBound] = min(place - shown[0].prompt.count, 0) }
        for one in shown {
            for (row, place) in one.places.enumerated() where range.contains(place) {
                let at = place - range.lowerBound
                features[at * width..<(at + 1) * width] = one.picture.features[row * width..<(row + 1) * width]
                left[at] = one.span.upperBound - place
            }
        }
        return [
            "features": .tensor(Tensor(features, shape: [1, tokens, width])),
            "picture_tokens_left": .tensor(Tensor(integers: left, shape: [1, tokens])),
        ]
    }

    /// A picture's tokens count on from its start by their row and column. The text goes on after the largest.
    func positions(_ shown: [Shown], from start: Int, tokens: Int) -> [String: Value] {
        guard hasGridPositions else { return [:] }
        let found = (0..<3 * tokens).map { index in
            let (axis, place) = (index / tokens, start + index % tokens)
            return shown.filter { $0.places[0] <= place }.reduce(place) { position, one in
                let (number, (across, down)) = (place - one.places[0], one.picture.grid)
                guard number < across * down else { return position + max(across, down) - across * down }
                return position - number + [0, number / across, number % across][axis]
            }
        }
        return ["position_ids": .tensor(Tensor(integers: found, shape: [3, tokens]))]
    }
}

extension Interpreter {
    /// Encodes a picture.
    func see(_ picture: Picture, with sight: Sight) throws -> Sight.Encoded {
        var calls: [[String: Value]] = [["pixel_values": .picture(picture)]]
        var grid: Dimensions = (sight.grid?[0] ?? 1, sight.grid?[1] ?? 1)
        if let tiling = sight.tiling, let input = description.functions[sight.encoder]?.inputs.first {
            let size: Dimensions = (input.shape[1].most, input.shape[0].most)
            grid = tiling.grid(of: picture, slots: size.width / tiling.cell * (size.height / tiling.cell))
            let cells = try tiling.cells(of: picture.with(channels: 3), in: grid, by: input.framing?.filter ?? .bicubic)
            calls = cells.map { ["pixel_values": .picture($0)] }
            if tiling.hasSheet {
                let counts = Tensor(integers: [grid.width, grid.height], shape: [2])
                calls = [["pixel_values": .picture(try tiling.sheet(of: cells, size: size)), "grid": .tensor(counts)]]
            }
        }
        let outputs = try calls.map { try call(sight.encoder, $0).tensor("features") }
        let (all, rows, width) = (outputs.flatMap(\.floats), outputs[0].shape[1], outputs[0].shape[2])
        var kept = Array(0..<(sight.tiling?.hasSheet == true ? grid.width * grid.height : outputs.count * rows))
        if let tiling = sight.tiling, tiling.rule == .canvas {
            kept = tiling.kept(of: picture, in: grid, side: Int(Double(rows).squareRoot()))
        }
        let features = kept.flatMap { all[$0 * width..<($0 + 1) * width] }
        return Sight.Encoded(features: features, count: kept.count, grid: grid)
    }

    /// Sets the pictures of the prompt that is read next, and forgets the tokens from the first that differs.
    func show(_ new: [Sight.Shown]) {
        let changed = shown.filter { !new.contains($0) } + new.filter { !shown.contains($0) }
        rewind(to: changed.map(\.span.lowerBound).min() ?? .max)
        shown = new
    }
}
