import Foundation

/// How pixels are resampled. Models are trained on Pillow's results, so these round as it does.
enum Filter: String, Decodable, Sendable {
    case nearest, box, bilinear, hamming, bicubic, lanczos
    /// Bilinear without antialiasing.
    case linear

    /// How far from a pixel's centre its weights reach.
    private var support: Double { [.box: 0.5, .bicubic: 2, .lanczos: 3][self] ?? 1 }

    private func weight(at offset: Double) -> Double {
        func sinc(_ x: Double) -> Double { x == 0 ? 1 : sin(x * .pi) / (x * .pi) }
        let x = abs(offset)
        guard x < support || offset == 0.5 else { return 0 }
        switch self {
        case .nearest, .box: return 1
        case .bilinear, .linear: return 1 - x
        case .hamming: return x == 0 ? 1 : sinc(x) * (Double(Float(0.54)) + Double(Float(0.46)) * cos(x * .pi))
        case .bicubic: return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5
        case .lanczos: return sinc(x) * sinc(x / 3)
        }
    }

    fileprivate static let fractionBits: Int32 = 22

    /// For each of `count` pixels that share `span` of a row: the first pixel that it reads, and its weights.
    fileprivate func taps(count: Int, span: ClosedRange<Float>, length: Int) -> [(first: Int, weights: [Int32])] {
        let (start, step) = (Double(span.lowerBound), Double(span.upperBound - span.lowerBound) / Double(count))
        let (one, stretch) = (Double(1 << Filter.fractionBits), self == .linear ? 1 : max(step, 1))
        guard self != .nearest else {
            let centres = sequence(first: start + step / 2) { $0 + step }.prefix(count)
            return centres.map { (min(Int($0), length - 1), [Int32(one)]) }
        }
        return (0..<count).map { pixel in
            let (centre, reach) = (start + (Double(pixel) + 0.5) * step, support * stretch)
            let read = max(Int(centre - reach + 0.5), 0)..<min(Int(centre + reach + 0.5), length)
            let weights = read.map { weight(at: (Double($0) - centre + 0.5) * (1 / stretch)) }
            let total = weights.reduce(0, +)
            return (read.lowerBound, weights.map { total == 0 ? 0 : Int32(($0 / total * one).rounded()) })
        }
    }
}

extension Picture {
    /// Grey or in colour.
    func with(channels wanted: Int) throws -> Picture {
        guard wanted != channels else { return self }
        func grey(_ at: Int) -> UInt8 {
            let (red, green, blue) = (Int(pixels[at]), Int(pixels[at + 1]), Int(pixels[at + 2]))
            return UInt8((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)
        }
        let made = (0..<width * height * wanted).map { wanted == 1 ? grey(3 * $0) : pixels[$0 / 3] }
        return try Picture(width: width, height: height, channels: wanted, pixels: made)
    }

    /// All but a margin, which is in pixels and may end within one.
    func resized(to size: Dimensions, by filter: Filter, margin: (x: Double, y: Double) = (0, 0)) throws -> Picture {
        func taps(_ count: Int, _ length: Int, _ margin: Double) -> [(first: Int, weights: [Int32])] {
            filter.taps(count: count, span: Float(margin)...Float(Double(length) - margin), length: length)
        }
        let (across, down) = (taps(size.width, width, margin.x), taps(size.height, height, margin.y))
        // Each pass rounds, so their order matters. Pillow 13 starts with the height if that shrinks far more.
        let whole =
            height - size.height > max(2 * (width - size.width), 0)
            ? resample(resample(pixels, height, width * channels, down), width, channels, across)
            : resample(resample(pixels, width, channels, across), height, size.width * channels, down)
        return try Picture(width: size.width, height: size.height, channels: channels, pixels: whole)
    }

    /// On a canvas of one colour, with its top left corner at this place. What lies outside is cut off.
    func pasted(left: Int, top: Int, on size: Dimensions, fill: [UInt8]) throws -> Picture {
        let colour = try Picture(width: 1, height: 1, pixels: fill).with(channels: channels).pixels
        var canvas = Array(repeatElement(colour, count: size.width * size.height).joined())
        let columns = (left..<left + width).clamped(to: 0..<size.width)
        for row in (top..<top + height).clamped(to: 0..<size.height) where !columns.isEmpty {
            let source = ((row - top) * width + columns.lowerBound - left) * channels
            let (target, count) = ((row * size.width + columns.lowerBound) * channels, columns.count * channels)
            canvas[target..<target + count] = pixels[source..<source + count]
        }
        return try Picture(width: size.width, height: size.height, channels: channels, pixels: canvas)
    }
}

/// Along the middle axis of bytes with the shape [any, length, inner].
private func resample(_ bytes: [UInt8], _ length: Int, _ inner: Int, _ taps: [(first: Int, weights: [Int32])])
    -> [UInt8]
{
    var made: [UInt8] = []
    made.reserveCapacity(bytes.count / length * taps.count)
    for row in stride(from: 0, to: bytes.count, by: length * inner) {
        for (first, weights) in taps {
            for start in row + first * inner..<row + (first + 1) * inner {
                var (sum, tap): (Int32, Int) = (1 << (Filter.fractionBits - 1), 0)
                while tap < weights.count {  // A debug build runs this far faster than a loop over a range.
                    sum &+= Int32(bytes[start + tap * inner]) &* weights[tap]
                    tap += 1
                }
                made.append(UInt8(clamping: sum >> Filter.fractionBits))
            }
        }
    }
    return made
}
