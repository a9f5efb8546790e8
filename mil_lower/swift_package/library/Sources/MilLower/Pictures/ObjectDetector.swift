public struct DetectedObject: Encodable, Sendable, Equatable {
    /// In the photo's own pixels, from its top left.
    public struct Box: Encodable, Sendable, Equatable {
        public let xmin: Int
        public let ymin: Int
        public let xmax: Int
        public let ymax: Int
    }

    public let label: String
    public let score: Double
    public let box: Box
}

/// Finds the objects in a picture.
public final class ObjectDetector: ModelTask {
    private struct Boxes: Decodable {
        let labels: [String]
        /// Of boxes that overlap, only the best is an object.
        let suppressed: Bool
        /// If each class of a box may be an object, the most that are kept. Otherwise a box has only its best class.
        let topK: Int?
    }

    private let looking: Looking<Boxes>

    public init(_ model: Model) throws { looking = try Looking(model) }

    /// The best is first. Of two boxes of one class that overlap by more than `iou`, only the better is kept.
    public func detect(_ picture: Picture, threshold: Double = 0.5, iou: Double? = nil) async throws -> [DetectedObject]
    {
        let (boxes, overlap) = (looking.meaning, iou ?? (looking.meaning.suppressed ? 0.45 : 1))
        guard (0...1).contains(threshold), (0...1).contains(overlap) else {
            throw ModelError("The threshold and the iou must be in 0...1.")
        }
        let outputs = try await looking.look(
            at: picture, with: ["confidenceThreshold": .number(threshold), "iouThreshold": .number(overlap)])
        var found: [DetectedObject] = []
        for (scores, row) in zip(try outputs.tensor("confidence").rows(), try outputs.tensor("coordinates").rows()) {
            guard let box = box(of: row.map(Double.init), in: picture) else { continue }
            let best = order(of: scores.map(Double.init)).prefix(boxes.topK == nil ? 1 : .max)
            found += best.filter { scores[$0] > Float(threshold) }.map {
                DetectedObject(label: boxes.labels[$0], score: Double(scores[$0]), box: box)
            }
        }
        return order(of: found.map(\.score)).prefix(boxes.topK ?? .max).map { found[$0] }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        try await detect(
            Picture(contentsOf: arguments.file()), threshold: arguments.confidence ?? 0.5, iou: arguments.iou)
    }

    /// From a centre and a size in 0...1 of the input. None if they are not finite.
    private func box(of row: [Double], in picture: Picture) -> DetectedObject.Box? {
        guard let framing = looking.input.framing else { return nil }
        let size = framing.size(for: picture, in: looking.input)
        let placed = framing.place(picture, in: size)
        let corners = [-0.5, 0.5].flatMap { (side: Double) -> [Double] in
            let x = ((row[0] + side * row[2]) * Double(size.width) - placed.left) / placed.width
            let y = ((row[1] + side * row[3]) * Double(size.height) - placed.top) / placed.height
            return [x * Double(picture.width), y * Double(picture.height)]
        }.compactMap { Int(exactly: $0.rounded(.towardZero)) }
        return corners.count == 4 ? .init(xmin: corners[0], ymin: corners[1], xmax: corners[2], ymax: corners[3]) : nil
    }
}
