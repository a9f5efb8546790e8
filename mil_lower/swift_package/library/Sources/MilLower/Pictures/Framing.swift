typealias Dimensions = (width: Int, height: Int)

/// How a picture of any size is fitted to an input. It is the twin of mil-lower's `Picture` in Python.
struct Framing: Decodable, Sendable {
    enum Fit: String, Decodable {
        case crop, stretch, pad, keep, unscaled
    }

    /// Where the whole picture lies, in the pixels of the input.
    typealias Placement = (left: Double, top: Double, width: Double, height: Double)

    let fit: Fit
    let filter: Filter
    /// Of the width and of the height, the middle part that is kept.
    let share: [Double]?
    let fill: [UInt8]
    let anchor: String
    let shortest: Int?
    let longest: Int?
    /// A width and a height, of which the picture is scaled to the one that changes it less.
    let target: [Int]?
    let multiple: Int
    let rounding: String?
    /// The input's width and height must be equal.
    let isSquare: Bool

    /// Of a picture that is scaled whole before it is cut.
    private static let mostPixels = Double(1 << 26)

    /// Of the sizes that the input allows, the nearest to the one that this picture should have.
    func size(for picture: Picture, in input: ModelDescription.Input) -> Dimensions {
        let (wanted, across, down) = (ownSize(of: picture), input.shape[1], input.shape[0])
        let least = max(1, ratio(across.least, wanted.width), ratio(down.least, wanted.height))
        let scale = min(least, ratio(across.most, wanted.width), ratio(down.most, wanted.height))
        let width = across.nearest(to: whole(Double(wanted.width) * scale))
        let height = down.nearest(to: whole(Double(wanted.height) * scale))
        return isSquare ? (min(width, height), min(width, height)) : (width, height)
    }

    func place(_ picture: Picture, in size: Dimensions) -> Placement {
        let (width, height) = (picture.width, picture.height)
        var across = whole(Double(size.width) / (share?[0] ?? 1))
        var down = whole(Double(size.height) / (share?[1] ?? 1))
        switch fit {
        case .crop where share == nil:
            let scale = max(ratio(across, width), ratio(down, height))
            let (wide, high) = (Double(width) * scale, Double(height) * scale)
            return ((Double(across) - wide) / 2, (Double(down) - high) / 2, wide, high)
        case .crop: (across, down) = (max(across, width * down / height), max(down, height * across / width))
        case .pad:
            let (width, height) = shortest == nil ? (width, height) : ownSize(of: picture)
            let scale = min(ratio(across, width), ratio(down, height), shortest == nil ? .infinity : 1)
            (across, down) = (max(rounded(Double(width) * scale), 1), max(rounded(Double(height) * scale), 1))
            let (left, top) = anchor == "centre" ? ((size.width - across) >> 1, (size.height - down) >> 1) : (0, 0)
            return (Double(left), Double(top), Double(across), Double(down))
        case .unscaled: (across, down) = (width, height)
        case .stretch, .keep: break
        }
        let (left, top) = (-rounded(ratio(across - size.width, 2)), -rounded(ratio(down - size.height, 2)))
        return (Double(left), Double(top), Double(across), Double(down))
    }

    func frame(_ picture: Picture, in size: Dimensions) throws -> Picture {
        let (left, top, width, height) = place(picture, in: size)
        if fit == .crop && (share == nil || width * height > Framing.mostPixels) {
            let (x, y) = (-left * Double(picture.width) / width, -top * Double(picture.height) / height)
            return try picture.resized(to: size, by: filter, margin: (max(x, 0), max(y, 0)))
        }
        return try picture.resized(to: (Int(width), Int(height)), by: filter)
            .pasted(left: Int(left), top: Int(top), on: size, fill: fill)
    }

    /// The size for an input that allows any.
    private func ownSize(of picture: Picture) -> Dimensions {
        var (short, long) = (min(picture.width, picture.height), max(picture.width, picture.height))
        var scale = 1.0
        if var side = shortest.map(Double.init) {
            if let longest, ratio(long, short) * side > Double(longest) { side = ratio(longest * short, long) }
            if whole(side) != short { (short, long) = (whole(side), Int(side * Double(long) / Double(short))) }
        } else if let target {
            let (across, down) = (ratio(target[0], picture.width), ratio(target[1], picture.height))
            scale = abs(1 - across) < abs(1 - down) ? across : down
        }
        let sides = [short, long].map { max(rounded(Double($0) * scale / Double(multiple)), 1) * multiple }
        return picture.width < picture.height ? (sides[0], sides[1]) : (sides[1], sides[0])
    }

    private func rounded(_ number: Double) -> Int {
        switch rounding ?? (fit == .pad ? "nearest" : "down") {
        case "nearest": whole(number)
        case "half-up": Int((number + 0.5).rounded(.down))
        case let other: Int(number.rounded(other == "up" ? .up : .down))
        }
    }
}

private func ratio(_ one: Int, _ other: Int) -> Double { Double(one) / Double(other) }

private func whole(_ number: Double) -> Int { Int(number.rounded(.toNearestOrEven)) }

extension ModelDescription.Size {
    fileprivate func nearest(to count: Int) -> Int {
        listed.min { abs($0 - count) < abs($1 - count) } ?? fitting(count)
    }
}
