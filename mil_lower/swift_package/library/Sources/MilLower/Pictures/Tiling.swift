import Foundation

/// A picture as a grid of square cells. It is the twin of mil-lower's `Tiling` in Python.
struct Tiling: Decodable, Sendable {
    enum Rule: String, Decodable {
        case cover, ratio, area
    }

    let rule: Rule
    /// In pixels.
    let cell: Int
    let most: Int
    let least: Int
    /// "first" or "last", if one more tile shows the whole picture.
    let overview: String?

    /// The cells across and down. `slots` is how many the sheet has.
    func grid(of picture: Picture, slots: Int) -> Dimensions {
        switch rule {
        case .cover:
            let size = scaled(picture)
            let (long, short) = (Double(max(size.width, size.height)), Double(min(size.width, size.height)))
            let (along, isWide) = (Int((long / Double(cell)).rounded(.up)), picture.width >= picture.height)
            let length = Double(along * cell)
            let other = max((Int(isWide ? length / (long / short) : length * (short / long)) + cell - 1) / cell, 1)
            return isWide ? (along, other) : (other, along)
        case .ratio: return nearestRatio(picture)
        case .area:
            var (across, down) = nearestArea(picture)
            while across * down > slots { (across, down) = across > down ? (across - 1, down) : (across, down - 1) }
            return (across, down)
        }
    }

    func cells(of picture: Picture, in grid: Dimensions, by filter: Filter) throws -> [Picture] {
        let first = rule == .cover ? try picture.resized(to: scaled(picture), by: filter) : picture
        let whole = try first.resized(to: (grid.width * cell, grid.height * cell), by: filter)
        var found = try (0..<grid.width * grid.height).map {
            let (left, top) = ($0 % grid.width * cell, $0 / grid.width * cell)
            let rows = (top..<top + cell).lazy.map { whole.pixels[(($0 * whole.width + left) * 3)...].prefix(3 * cell) }
            return try Picture(width: cell, height: cell, pixels: Array(rows.joined()))
        }
        if let overview, found.count > 1 {
            let small = try (rule == .cover ? whole : picture).resized(to: (cell, cell), by: filter)
            found.insert(small, at: overview == "first" ? 0 : found.count)
        }
        return found
    }

    /// The cells in reading order, on black.
    func sheet(of cells: [Picture], size: Dimensions) throws -> Picture {
        var pixels = [UInt8](repeating: 0, count: size.width * size.height * 3)
        let (across, length) = (size.width / cell, 3 * cell)
        for (number, one) in cells.enumerated() {
            for row in 0..<cell {
                let start = ((number / across * cell + row) * size.width + number % across * cell) * 3
                pixels[start..<start + length] = one.pixels[row * length..<(row + 1) * length]
            }
        }
        return try Picture(width: size.width, height: size.height, pixels: pixels)
    }

    private func scaled(_ picture: Picture) -> Dimensions {
        let ratio = Double(picture.width) / Double(picture.height)
        let short = Int(ratio >= 1 ? Double(most) / ratio : Double(most) * ratio)
        let even = max(short + short % 2, 1)
        return ratio >= 1 ? (most, even) : (even, most)
    }

    private func nearestRatio(_ picture: Picture) -> Dimensions {
        var (best, leastMiss): (Dimensions, Double) = ((1, 1), .infinity)
        for count in least...most {
            for across in 1...count where count % across == 0 {
                let miss = abs(Double(picture.width) / Double(picture.height) - Double(across) / Double(count / across))
                if miss < leastMiss || (miss == leastMiss && 2 * picture.width * picture.height > count * cell * cell) {
                    (best, leastMiss) = ((across, count / across), miss)
                }
            }
        }
        return best
    }

    private func nearestArea(_ picture: Picture) -> Dimensions {
        let (sides, side) = ([Double(picture.width), Double(picture.height)], Double(cell))
        var counts = sides.map { ($0 / side).rounded(.toNearestOrEven) }
        let (own, area) = (sides[0] * sides[1], counts[0] * counts[1] * side * side)
        if area > Double(most) {
            counts = sides.map { ($0 / (own / Double(most)).squareRoot() / side).rounded(.down) }
        } else if area < Double(least) {
            counts = sides.map { ($0 * (Double(least) / own).squareRoot() / side).rounded(.up) }
        }
        return (max(Int(counts[0]), 1), max(Int(counts[1]), 1))
    }
}
