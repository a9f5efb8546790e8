/// A number for each place in a picture, row by row.
struct Plane: Sendable {
    /// For each result: the places that it reads, and their weights.
    typealias Taps = [[(place: Int, weight: Float)]]

    let (width, height): (Int, Int)
    var values: [Float]

    /// One for each index of the axes before the last two.
    static func all(in tensor: Tensor) -> [Plane] {
        let (floats, width, height) = (tensor.floats, tensor.shape.last ?? 1, tensor.shape.dropLast().last ?? 1)
        return stride(from: 0, to: floats.count, by: max(width * height, 1)).map {
            Plane(width: width, height: height, values: Array(floats[$0..<$0 + width * height]))
        }
    }

    /// A place outside is taken to be the nearest one inside.
    subscript(x: Int, y: Int) -> Float { values[min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1)] }

    func map(_ change: (Float) -> Float) -> Plane { Plane(width: width, height: height, values: values.map(change)) }

    /// Weighted sums along the rows, and then along the columns.
    func read(across: Taps, down: Taps) -> Plane {
        var rows = [Float](repeating: 0, count: across.count * height)
        for y in 0..<height {
            for (x, taps) in across.enumerated() {
                for (place, weight) in taps { rows[y * across.count + x] += values[y * width + place] * weight }
            }
        }
        var made = [Float](repeating: 0, count: across.count * down.count)
        for (y, taps) in down.enumerated() {
            for (place, weight) in taps {
                for x in 0..<across.count { made[y * across.count + x] += rows[place * across.count + x] * weight }
            }
        }
        return Plane(width: across.count, height: down.count, values: made)
    }
}

/// A size to bring maps to, and the part of them that is shown on it. It is the twin of `Canvas` in Python.
struct Canvas: Sendable {
    enum Interpolation: String, Decodable {
        case nearest, bilinear, bicubic
    }

    let size: Dimensions
    /// A start and an end, in 0...1 of a side.
    private var (across, down) = ((0.0, 1.0), (0.0, 1.0))

    var count: Int { size.width * size.height }

    init(_ size: Dimensions) { self.size = size }

    /// For a photo that was framed for an input of `size`. Padding is left out.
    init(for photo: Picture, framing: Framing?, size: Dimensions) {
        self.size = (photo.width, photo.height)
        guard let (left, top, width, height) = framing?.place(photo, in: size) else { return }
        across = (max(left / Double(size.width), 0), min((left + width) / Double(size.width), 1))
        down = (max(top / Double(size.height), 0), min((top + height) / Double(size.height), 1))
    }

    /// As PyTorch's `interpolate` resizes it.
    func show(_ plane: Plane, by how: Interpolation = .bilinear, aligningCorners: Bool = false) -> Plane {
        func taps(_ length: Int, _ count: Int, _ span: (Double, Double)) -> Plane.Taps {
            func place(_ share: Double) -> Double { (share * Double(length) * 1e6).rounded() / 1e6 }
            let (start, end) = (place(span.0), place(span.1))
            let (step, gap) = ((end - start) / Double(count), (end - 1 - start) / Double(max(count - 1, 1)))
            func inside(_ at: Double) -> Int { Int(min(max(at, start.rounded(.down)), end.rounded(.up) - 1)) }
            return (0..<count).map { index in
                guard how != .nearest else { return [(inside(start + Double(Float(index) * Float(step))), 1)] }
                let centre = start + (aligningCorners ? Double(index) * gap : (Double(index) + 0.5) * step - 0.5)
                return (how == .bilinear ? [0, 1] : [-1, 0, 1, 2]).map { (offset: Double) in
                    let at = centre.rounded(.down) + offset
                    return (inside(at), Float(how == .bilinear ? 1 - abs(at - centre) : cubic(abs(at - centre))))
                }
            }
        }
        return plane.read(across: taps(plane.width, size.width, across), down: taps(plane.height, size.height, down))
    }

    /// For each pixel, the index of the highest map. One that is nowhere near the highest is not resized.
    func best(of planes: [Plane]) -> [Int] {
        func cells(_ plane: Plane, _ pick: (Float, Float) -> Float) -> [Float] {
            plane.values.indices.map {
                let (y, x) = $0.quotientAndRemainder(dividingBy: plane.width)
                return pick(pick(plane[x, y], plane[x + 1, y]), pick(plane[x, y + 1], plane[x + 1, y + 1]))
            }
        }
        let floor = planes.dropFirst().reduce(cells(planes[0], min)) { zip($0, cells($1, min)).map { max($0, $1) } }
        var (highest, found) = ([Float](repeating: -.infinity, count: count), [Int](repeating: 0, count: count))
        for (index, plane) in planes.enumerated() where zip(cells(plane, max), floor).contains(where: { $0 >= $1 }) {
            for (at, value) in show(plane).values.enumerated() where value > highest[at] {
                (highest[at], found[at]) = (value, index)
            }
        }
        return found
    }
}

private func cubic(_ x: Double) -> Double {
    guard x > 1 else { return (1.25 * x - 2.25) * x * x + 1 }
    return -0.75 * (((x - 5) * x + 8) * x - 4)
}

/// What `predict` prints of a mask.
struct MaskBrief: Encodable {
    let (width, height, area): (Int, Int, Int)

    init(_ mask: Picture) { (width, height, area) = (mask.width, mask.height, mask.pixels.count { $0 != 0 }) }
}

/// The index that a row and its mirror images have at a place.
func reflected(_ place: Int, into length: Int) -> Int {
    let within = (place < 0 ? -1 - place : place) % (2 * length)
    return min(within, 2 * length - 1 - within)
}
