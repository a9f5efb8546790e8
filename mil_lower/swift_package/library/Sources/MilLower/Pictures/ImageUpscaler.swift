/// Enlarges a picture of any size, in tiles of the size that the package takes.
public final class ImageUpscaler: ModelTask {
    private struct Enlarged: Decodable {
        let name: String
        let scale: Int
        /// A picture is first mirrored at its right and its bottom, up to the next multiple of this.
        let multiple: Int
    }

    /// Pixels at a tile's inner edges that only give the others their surroundings.
    private static let margin = 16

    private let looking: Looking<Enlarged>

    public init(_ model: Model) throws { looking = try Looking(model) }

    public func upscale(_ picture: Picture) async throws -> Picture {
        let photo = try picture.with(channels: looking.input.shape.count == 2 ? 1 : 3)
        let (scale, multiple, channels) = (looking.meaning.scale, looking.meaning.multiple, photo.channels)
        let padded = ((photo.width / multiple + 1) * multiple, (photo.height / multiple + 1) * multiple)
        let tile = looking.size(for: try photo.mirrored(left: 0, top: 0, size: padded))
        let (width, height) = (photo.width * scale, photo.height * scale)
        var whole = [UInt8](repeating: 0, count: width * height * channels)
        for (left, firstColumn) in tiles(along: padded.0, of: tile.width) {
            for (top, firstRow) in tiles(along: padded.1, of: tile.height) {
                let outputs = try await looking.look(at: photo.mirrored(left: left, top: top, size: tile))
                guard case .picture(let made) = outputs[looking.meaning.name], made.channels == channels else {
                    throw ModelError("The model gives no picture '\(looking.meaning.name)'.")
                }
                let (x, y) = (left * scale, top * scale)
                let columns = (firstColumn * scale..<x + made.width).clamped(to: 0..<width)
                for row in (firstRow * scale..<y + made.height).clamped(to: 0..<height) where !columns.isEmpty {
                    let source = ((row - y) * made.width + columns.lowerBound - x) * channels
                    let (target, count) = ((row * width + columns.lowerBound) * channels, columns.count * channels)
                    whole[target..<target + count] = made.pixels[source..<source + count]
                }
            }
        }
        return try Picture(width: width, height: height, channels: channels, pixels: whole)
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        PictureBrief(try await upscale(Picture(contentsOf: arguments.file())))
    }

    /// Where each starts, and from where on it is kept. The model's windows lie alike in all.
    private func tiles(along length: Int, of tile: Int) -> [(start: Int, kept: Int)] {
        let (margin, last) = (min(ImageUpscaler.margin, tile / 4), max(length - tile, 0))
        let aligned = (tile - 2 * margin) / looking.meaning.multiple * looking.meaning.multiple
        let starts = stride(from: 0, to: last, by: aligned > 0 ? aligned : tile - 2 * margin) + [last]
        return starts.map { ($0, $0 == 0 ? 0 : $0 + margin) }
    }
}

extension Picture {
    /// A part of the plane that this picture and its mirror images fill.
    fileprivate func mirrored(left: Int, top: Int, size: Dimensions) throws -> Picture {
        var made: [UInt8] = []
        for y in top..<top + size.height {
            for x in left..<left + size.width {
                let at = (reflected(y, into: height) * width + reflected(x, into: width)) * channels
                made += pixels[at..<at + channels]
            }
        }
        return try Picture(width: size.width, height: size.height, channels: channels, pixels: made)
    }
}
