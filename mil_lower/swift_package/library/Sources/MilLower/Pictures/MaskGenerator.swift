/// Gives masks for taps and a box, as SAM does. Encode a picture once, and each prompt costs only the decoder.
public final class MaskGenerator: ModelTask {
    /// A place in the picture's pixels, from its top left.
    public struct Point: Sendable {
        public let (x, y): (Double, Double)
        /// False for a place that the mask should leave out.
        public let isOnObject: Bool

        public init(x: Double, y: Double, isOnObject: Bool = true) {
            (self.x, self.y, self.isOnObject) = (x, y, isOnObject)
        }
    }

    public struct EncodedPicture: Sendable {
        fileprivate let (outputs, size): ([String: Value], Dimensions)
        fileprivate let (place, canvas): (Framing.Placement, Canvas)
    }

    public struct Mask: Sendable {
        /// Grey, of the picture's size, with 255 on the object and 0 elsewhere.
        public let picture: Picture
        /// The model's estimate of how well it fits.
        public let score: Double
    }

    private struct Outputs: Decodable {
        let (name, scores): (String, String)
    }

    private struct Slots: Decodable {
        let (name, labels, box): (String, String, String)
    }

    private let looking: Looking<Outputs>
    private let slots: Slots

    public init(_ model: Model) throws {
        (looking, slots) = (try Looking(model), try model.description.details(Second.self).secondInput)
    }

    public func encode(_ picture: Picture) async throws -> EncodedPicture {
        guard let framing = looking.input.framing else { throw ModelError("The model takes no picture.") }
        let size = framing.size(for: picture, in: looking.input)
        return EncodedPicture(
            outputs: try await looking.look(at: picture), size: size, place: framing.place(picture, in: size),
            canvas: Canvas(for: picture, framing: framing, size: size))
    }

    /// A few guesses at what is meant, such as a part and the whole. `box` is its left, top, right and bottom.
    public func masks(in encoded: EncodedPicture, points: [Point] = [], box: [Double]? = nil) async throws -> [Mask] {
        let (model, place, photo) = (looking.model, encoded.place, encoded.canvas.size)
        let (width, height, input) = (
            Double(photo.width), Double(photo.height), try model.description.input(named: slots.labels)
        )
        guard points.count <= input.longest, !points.isEmpty || box != nil else {
            throw ModelError("Give a box or some points, of which the model takes \(input.longest).")
        }
        guard points.allSatisfy({ (0...width).contains($0.x) && (0...height).contains($0.y) }) else {
            throw ModelError("A point is outside the picture, which is \(photo.width)x\(photo.height).")
        }
        func moved(_ x: Double, _ y: Double) -> [Float] {
            [Float(place.left + x * place.width / width), Float(place.top + y * place.height / height)]
        }
        var corners = [Float](repeating: 0, count: 4)
        if let box {
            guard box.count == 4, max(box[0], 0) < min(box[2], width), max(box[1], 0) < min(box[3], height) else {
                throw ModelError("\(box) is not the left, top, right and bottom of a box in the picture.")
            }
            corners = moved(max(box[0], 0), max(box[1], 0)) + moved(min(box[2], width), min(box[3], height))
        }
        let (labels, shape) = input.padded(points.map { $0.isOnObject ? 1 : 0 }, with: -1)
        let places = points.flatMap { moved($0.x, $0.y) } + repeatElement(0, count: 2 * (labels.count - points.count))
        let prompt = [
            slots.name: Tensor(places, shape: shape + [2]), slots.labels: Tensor(integers: labels, shape: shape),
            slots.box: Tensor(corners, shape: [1, 4]),
        ]
        let inputs = encoded.outputs.merging(prompt.mapValues(Value.tensor)) { _, new in new }
        let outputs = try await model.perform { try model.interpreter.run(inputs) }
        let planes = Plane.all(in: try outputs.tensor(looking.meaning.name))
        return try zip(planes, outputs.tensor(looking.meaning.scores).floats).map { plane, score in
            let whole = looking.input.framing?.fit == .pad ? Canvas(encoded.size).show(plane) : plane
            let pixels = encoded.canvas.show(whole).values.map { $0 > 0 ? UInt8.max : 0 }
            return Mask(
                picture: try Picture(width: photo.width, height: photo.height, channels: 1, pixels: pixels),
                score: Double(score))
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        struct Answer: Encodable {
            let (masks, scores): ([MaskBrief], [Double])
        }
        guard arguments.boxes.count <= 1 else { throw ModelError("The model takes one box at a time.") }
        let encoded = try await encode(Picture(contentsOf: arguments.file()))
        let found = try await masks(in: encoded, points: arguments.points, box: arguments.boxes.first)
        return Answer(masks: found.map { MaskBrief($0.picture) }, scores: found.map(\.score))
    }
}
