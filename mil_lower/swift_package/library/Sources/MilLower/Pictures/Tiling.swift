import Foundation

/// A picture as a grid of square cells. It is the twin of mil-lower's `Tiling` in Python.
struct Tiling: Decodable, Sendable {
    enum Rule: String, Decodable {
        case cover, ratio, canvas, area, full, longest
    }

    let rule: Rule
    /// In pixels.
    let cell: Int
    let most: Int
    let least: Int
    /// "first" or "last", if one more tile shows the whole picture.
    let overview: String?
    /// The grids of a canvas.
    let choices: [[Int]]

    /// A cell is then one token, and all are encoded together.
    var hasSheet: Bool { [.area, .full, .longest].contains(rule) }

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
        case .canvas:
            func loss(_ grid: [Int]) -> (Int, Int) {
                let (width, height) = (Double(picture.width), Double(picture.height))
                let scale = min(Double(grid[0] * cell) / width, Double(grid[1] * cell) / height)
                return (-min(Int(width * scale) * Int(height * scale), Int(width * height)), grid[0] * grid[1])
            }
            let best = choices.min { loss($0) < loss($1) } ?? [1, 1]
            return (best[0], best[1])
        case .area, .full, .longest:
            let counts = tokens(picture)
            var (across, down) = (max(Int(counts[0]), 1), max(Int(counts[1]), 1))
            while across * down > slots { (across, down) = across > down ? (across - 1, down) : (across, down - 1) }
            return (across, down)
        }
    }

    func cells(of picture: Picture, in grid: Dimensions, by filter: Filter) throws -> [Picture] {
        let whole = try resized(picture, to: (grid.width * cell, grid.height * cell), by: filter)
        var found = try (0..<grid.width * grid.height).map {
            let (left, top) = ($0 % grid.width * cell, $0 / grid.width * cell)
            let rows = (top..<top + cell).lazy.map { whole.pixels[(($0 * whole.width + left) * 3)...].prefix(3 * cell) }
            return try Picture(width: cell, height: cell, pixels: Array(rows.joined()))
        }
        if let overview, found.count > 1 || rule == .canvas {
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

    /// Which of a canvas's vectors a prompt has. Each tile gives `side` by `side`, and one that ends a row.
    func kept(of picture: Picture, in grid: Dimensions, side: Int) -> [Int] {
        let (columns, rows, each) = (grid.width * side, grid.height * side, side * side + 1)
        func margin(_ all: Int, _ own: Int, _ scale: Double) -> Int {
            (all - Int((Double(own) * scale * 1e7).rounded() / 1e7)) / 2
        }
        let isWide = Double(picture.width) / Double(picture.height) > Double(columns) / Double(rows)
        let top = isWide ? margin(rows, picture.height, Double(columns) / Double(picture.width)) : 0
        let left = isWide ? 0 : margin(columns, picture.width, Double(rows) / Double(picture.height))
        var found = Array(0..<each - 1)
        for y in top..<rows - top {
            let first: Int = (1 + y / side * grid.width) * each + y % side * side
            for x in left..<columns - left { found.append(first + x / side * each + x % side) }
            found.append(each - 1)
        }
        return found
    }

    private func resized(_ picture: Picture, to size: Dimensions, by filter: Filter) throws -> Picture {
        let first = rule == .cover ? try picture.resized(to: scaled(picture), by: filter) : picture
        guard rule == .canvas else { return try first.resized(to: size, by: filter) }
        let scale = min(Double(size.width) / Double(picture.width), Double(size.height) / Double(picture.height))
        let width = min(Int((Double(picture.width) * scale).rounded(.up)), size.width)
        let height = min(Int((Double(picture.height) * scale).rounded(.up)), size.height)
        let inner = try picture.resized(to: (width, height), by: filter).pixels
        var pixels = [UInt8](repeating: 0, count: size.width * size.height * 3)
        for row in 0..<height {
            let start: Int = (((size.height - height) / 2 + row) * size.width + (size.width - width) / 2) * 3
            pixels[start..<start + 3 * width] = inner[3 * width * row..<3 * width * (row + 1)]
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

    private func tokens(_ picture: Picture) -> [Double] {
        let (sides, side, most) = ([Double(picture.width), Double(picture.height)], Double(cell), Double(most))
        let (own, longest) = (sides[0] * sides[1], max(sides[0], sides[1]))
        if rule == .longest { return sides.map { (($0 / max(longest / most, 1)).rounded(.down) / side).rounded(.up) } }
        if rule == .full { return sides.map { ((most / own).squareRoot() * $0 / side).rounded(.down) } }
        let nearest = sides.map { ($0 / side).rounded(.toNearestOrEven) }
        let area = nearest[0] * nearest[1] * side * side
        if area > most { return sides.map { ($0 / (own / most).squareRoot() / side).rounded(.down) } }
        if area < Double(least) { return sides.map { ($0 * (Double(least) / own).squareRoot() / side).rounded(.up) } }
        return nearest
    }
}
