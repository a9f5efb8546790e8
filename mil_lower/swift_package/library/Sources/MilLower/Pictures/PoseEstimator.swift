import Foundation

/// The keypoints of one subject, in the photo's own pixels.
public struct Pose: Encodable, Sendable, Equatable {
    /// The x and the y of each.
    public let keypoints: [[Double]]
    public let scores: [Double]
    /// The index of each among the model's keypoints.
    public let labels: [Int]
    public let names: [String]
    /// The left, top, right and bottom of the box.
    public let bbox: [Double]
}

/// Finds the keypoints of the subject in each box. It is the twin of `Keypoints` in Python, which says how.
public final class PoseEstimator: ModelTask {
    private struct Keypoints: Decodable {
        let name: String
        let labels: [String]
        let edges: [[Int]]
        let blur: Double
        let fades: Bool
    }

    private typealias Span = (start: Double, length: Double)

    private let looking: Looking<Keypoints>

    public init(_ model: Model) throws { looking = try Looking(model) }

    /// The pairs of keypoints that a drawing joins.
    public var edges: [[Int]] { looking.meaning.edges }

    /// Without `boxes`, the whole picture is one subject. Only points that score over `threshold` are kept.
    public func poses(in picture: Picture, boxes: [DetectedObject.Box]? = nil, threshold: Double? = nil) async throws
        -> [Pose]
    {
        try await poses(picture, boxes?.map { [$0.xmin, $0.ymin, $0.xmax, $0.ymax].map(Double.init) }, threshold)
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let boxes = arguments.boxes.isEmpty ? nil : arguments.boxes
        return try await poses(Picture(contentsOf: arguments.file()), boxes, arguments.confidence)
    }

    private func poses(_ picture: Picture, _ boxes: [[Double]]?, _ threshold: Double?) async throws -> [Pose] {
        let (photo, size) = (
            try picture.with(channels: looking.input.shape.count == 2 ? 1 : 3), looking.size(for: picture)
        )
        var found: [Pose] = []
        for box in boxes ?? [[0, 0, Double(photo.width), Double(photo.height)]] {
            let (width, height) = (box[2] - box[0], box[3] - box[1])
            guard width > 0, height > 0, (width + height).isFinite else {
                throw ModelError("Each box must be finite, with a width and a height above 0.")
            }
            let scale = 1.25 * max(width / Double(size.width), height / Double(size.height))
            let (wide, high) = (scale * Double(size.width), scale * Double(size.height))
            let (across, down) = ((box[0] + (width - wide) / 2, wide), (box[1] + (height - high) / 2, high))
            let outputs = try await looking.look(at: cut(photo, across, down, to: size))
            let heatmaps = Plane.all(in: try outputs.tensor(looking.meaning.name))
            let scores = heatmaps.map { Double($0.values.max() ?? 0) }
            let kept = scores.indices.filter { scores[$0] > threshold ?? -.infinity }
            let points = kept.map { peak(of: heatmaps[$0]) }.map { [across.0 + $0.x * wide, down.0 + $0.y * high] }
            let names = kept.map { looking.meaning.labels[$0] }
            found.append(
                Pose(keypoints: points, scores: kept.map { scores[$0] }, labels: kept, names: names, bbox: box))
        }
        return found
    }

    /// The spans end at the centres of the outer pixels. What lies outside the photo is black.
    private func cut(_ photo: Picture, _ across: Span, _ down: Span, to size: Dimensions) throws -> Picture {
        func taps(_ span: Span, _ count: Int, _ length: Int) -> Plane.Taps {
            (0..<count).map {
                let centre = span.start + Double($0) * (span.length / Double(max(count - 1, 1)))
                let (first, inside) = (centre.rounded(.down), 0...Double(length - 1))
                return [first, first + 1].filter {
                    inside.contains($0) && (looking.meaning.fades || inside.contains(centre))
                }
                .map { (Int($0), Float(1 - abs($0 - centre))) }
            }
        }
        let (columns, channels) = (taps(across, size.width, photo.width), photo.channels)
        var made: [UInt8] = []
        for row in taps(down, size.height, photo.height) {
            for column in columns {
                for channel in 0..<channels {
                    var sum: Float = 0
                    for (x, weight) in column {
                        let level = row.reduce(Float(0)) {
                            $0 + Float(photo.pixels[($1.place * photo.width + x) * channels + channel]) * $1.weight
                        }
                        sum += level * weight
                    }
                    made.append(UInt8(min(sum + 0.5, 255)))
                }
            }
        }
        return try Picture(width: size.width, height: size.height, channels: channels, pixels: made)
    }

    /// In 0...1 of each side.
    private func peak(of heatmap: Plane) -> (x: Double, y: Double) {
        let weights = (-5...5).map { exp(-pow(Double($0) / looking.meaning.blur, 2) / 2) }
        let (total, fades) = (weights.reduce(0, +), looking.meaning.fades)
        func taps(_ length: Int) -> Plane.Taps {
            (0..<length).map { at in
                zip(at - 5...at + 5, weights).filter { !fades || (0..<length).contains($0.0) }
                    .map { (reflected($0, into: length), Float($1 / total)) }
            }
        }
        var blurred = heatmap.read(across: taps(heatmap.width), down: taps(heatmap.height))
        if fades, let before = heatmap.values.max(), let after = blurred.values.max(), after > 0 {
            blurred = blurred.map { $0 * (before / after) }
        }
        let best = heatmap.values.firstIndex(of: heatmap.values.max() ?? 0) ?? 0
        let (y, x) = best.quotientAndRemainder(dividingBy: heatmap.width)
        func at(_ right: Int, _ down: Int) -> Double { log(Double(min(max(blurred[x + right, y + down], 0.001), 50))) }
        let (dx, dy, twice) = ((at(1, 0) - at(-1, 0)) / 2, (at(0, 1) - at(0, -1)) / 2, 2 * at(0, 0))
        let (dxx, dyy) = (at(1, 0) - twice + at(-1, 0), at(0, 1) - twice + at(0, -1))
        let dxy = (at(1, 1) - twice + at(-1, -1) - dxx - dyy) / 2
        let determinant = dxx * dyy == dxy * dxy ? Double.infinity : dxx * dyy - dxy * dxy
        let (right, down) = ((dxy * dy - dyy * dx) / determinant, (dxy * dx - dxx * dy) / determinant)
        return ((Double(x) + right) / Double(heatmap.width - 1), (Double(y) + down) / Double(heatmap.height - 1))
    }
}
