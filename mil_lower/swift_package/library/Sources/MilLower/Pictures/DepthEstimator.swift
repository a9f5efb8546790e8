/// At the photo's size.
public struct DepthMap: Sendable {
    /// [height, width], in the model's own units.
    public let predictedDepth: Tensor
    /// Grey: black where those are lowest, and white where they are highest.
    public let depth: Picture
}

/// Tells how far each pixel of a picture is.
public final class DepthEstimator: ModelTask {
    private struct Depth: Decodable {
        let name: String
        let interpolation: Canvas.Interpolation
        let alignsCorners: Bool
        /// The answer is the reciprocal of the map.
        let inverts: Bool
    }

    private let looking: Looking<Depth>

    public init(_ model: Model) throws { looking = try Looking(model) }

    public func depth(of picture: Picture) async throws -> DepthMap {
        let meaning = looking.meaning
        let found = Plane.all(in: try await looking.look(at: picture).tensor(meaning.name))[0]
        let shown = looking.canvas(for: picture)
            .show(found, by: meaning.interpolation, aligningCorners: meaning.alignsCorners).values
        let values = meaning.inverts ? shown.map { 1 / min(max($0, 1e-4), 1e4) } : shown
        let (low, high) = (values.min() ?? 0, values.max() ?? 0)
        let grey = values.map { UInt8(exactly: (($0 - low) / (high - low) * 255).rounded(.down)) ?? 0 }
        return DepthMap(
            predictedDepth: Tensor(values, shape: [picture.height, picture.width]),
            depth: try Picture(width: picture.width, height: picture.height, channels: 1, pixels: grey))
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        struct Brief: Encodable {
            let (width, height): (Int, Int)
            let (min, max, mean): (Double?, Double?, Double)
        }
        let found = try await depth(of: Picture(contentsOf: arguments.file()))
        let values = found.predictedDepth.floats.map(Double.init)
        return Brief(
            width: found.depth.width, height: found.depth.height, min: values.min(), max: values.max(),
            mean: values.reduce(0, +) / Double(values.count))
    }
}
