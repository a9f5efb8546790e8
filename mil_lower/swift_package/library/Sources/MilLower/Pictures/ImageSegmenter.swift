import Foundation

public struct ImageSegment: Sendable, Equatable {
    public let label: String
    /// None for a semantic segment.
    public let score: Double?
    /// Grey, at the photo's size: 255 inside the segment, and 0 outside.
    public let mask: Picture
}

/// Divides a picture into segments. It is the twin of `Segments` in Python, which says how.
public final class ImageSegmenter: ModelTask {
    public enum Subtask: String, Decodable, Sendable {
        case panoptic, instance, semantic
    }

    private struct Segments: Decodable {
        let name: String
        let labels: [String]
        let masks: String?
        let subtasks: [Subtask]
        let grid: [Int]?
        let trims: Bool
        let instancesCompete: Bool
    }

    private typealias Found = (label: Int, score: Double?, mask: [Bool])
    private typealias Thresholds = (score: Double, mask: Float, overlap: Double)

    private let looking: Looking<Segments>

    public init(_ model: Model) throws { looking = try Looking(model) }

    /// What this model can do. The first is the default.
    public var subtasks: [Subtask] { looking.meaning.subtasks }

    /// The thresholds are those of transformers' pipeline, and do not apply to semantic segments.
    public func segments(
        in picture: Picture, subtask: Subtask? = nil, threshold: Double = 0.9, maskThreshold: Double = 0.5,
        overlapMaskAreaThreshold: Double = 0.5
    ) async throws -> [ImageSegment] {
        guard subtasks.contains(subtask ?? subtasks[0]) else {
            throw ModelError("The subtask must be one of \(subtasks.map(\.rawValue).joined(separator: ", ")).")
        }
        guard [threshold, maskThreshold, overlapMaskAreaThreshold].allSatisfy((0...1).contains) else {
            throw ModelError("The thresholds must be in 0...1.")
        }
        let least = (threshold, Float(maskThreshold), overlapMaskAreaThreshold)
        let outputs = try await looking.look(at: picture)
        return try find(outputs, on: looking.canvas(for: picture), subtask ?? subtasks[0], least).map {
            let pixels: [UInt8] = $0.mask.map { $0 ? 255 : 0 }
            let mask = try Picture(width: picture.width, height: picture.height, channels: 1, pixels: pixels)
            return ImageSegment(label: looking.meaning.labels[$0.label], score: $0.score, mask: mask)
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        struct Brief: Encodable {
            enum Key: CodingKey { case label, score, mask }
            let segment: ImageSegment

            func encode(to encoder: any Encoder) throws {
                var fields = encoder.container(keyedBy: Key.self)
                try fields.encode(segment.label, forKey: .label)
                try fields.encode(segment.score, forKey: .score)
                try fields.encode(MaskBrief(segment.mask), forKey: .mask)
            }
        }
        let subtask = arguments.subtask.flatMap(Subtask.init)
        guard subtask?.rawValue == arguments.subtask else { throw ModelError("There is no such subtask.") }
        let picture = try Picture(contentsOf: arguments.file())
        return try await segments(in: picture, subtask: subtask, threshold: arguments.confidence ?? 0.9).map(Brief.init)
    }

    private func find(_ outputs: [String: Value], on canvas: Canvas, _ subtask: Subtask, _ least: Thresholds) throws
        -> [Found]
    {
        let (meaning, logits) = (looking.meaning, try outputs.tensor(looking.meaning.name))
        guard let name = meaning.masks else { return classes(Plane.all(in: logits), on: canvas) }
        let masks = Plane.all(in: try outputs.tensor(name))
        if logits.shape.last == meaning.labels.count {
            var taken = [Bool](repeating: false, count: canvas.count)
            return bestPairs(logits.rows().map { $0.map { Double(sigmoid($0)) } }, over: least.score).compactMap {
                pair in
                claim(canvas.show(masks[pair.query]), over: least.mask, &taken).map { (pair.label, pair.score, $0) }
            }
        }
        let scores = logits.rows().map(softmax)
        guard subtask == .semantic else {
            return subtask == .panoptic || meaning.instancesCompete
                ? panoptic(scores, masks, on: canvas, least) : instances(scores, masks, on: canvas, least)
        }
        var sums = [Plane](repeating: onGrid(masks[0]).map { _ in 0 }, count: meaning.labels.count)
        for (row, mask) in zip(scores, masks) {
            let shares = onGrid(mask).map(sigmoid).values
            for label in sums.indices {
                sums[label].values = zip(sums[label].values, shares).map { $0 + Float(row[label]) * $1 }
            }
        }
        return classes(sums, on: canvas)
    }

    private func classes(_ planes: [Plane], on canvas: Canvas) -> [Found] {
        let best = canvas.best(of: planes)
        return Set(best).sorted().map { label in (label, nil, best.map { $0 == label }) }
    }

    private func onGrid(_ mask: Plane) -> Plane {
        looking.meaning.grid.map { Canvas(($0[0], $0[1])).show(mask) } ?? mask
    }

    private func panoptic(_ scores: [[Double]], _ masks: [Plane], on canvas: Canvas, _ least: Thresholds) -> [Found] {
        let trims = looking.meaning.trims
        var pixels = Array(repeating: (highest: -Float.infinity, winner: -1, isCovered: false), count: canvas.count)
        var kept: [(query: Int, label: Int, area: Int)] = []
        for (query, row) in scores.enumerated() {
            let label = order(of: row)[0]
            guard row[label] > least.score, label < looking.meaning.labels.count else { continue }
            let mask = onGrid(masks[query])
            var area = 0
            for (at, share) in (trims ? canvas.show(mask).map(sigmoid) : canvas.show(mask.map(sigmoid))).values
                .enumerated()
            {
                let weighted = share * Float(row[label])
                let covers = (trims ? share : weighted) >= least.mask
                area += covers ? 1 : 0
                if weighted > pixels[at].highest { pixels[at] = (weighted, query, covers) }
            }
            kept.append((query, label, area))
        }
        return kept.compactMap { query, label, area in
            let won = pixels.count { $0.winner == query }
            let mask = pixels.map { $0.winner == query && ($0.isCovered || !trims) }
            let isSegment = area > 0 && mask.contains(true) && Double(won) / Double(area) > least.overlap
            return isSegment ? (label, scores[query][label], mask) : nil
        }
    }

    private func instances(_ scores: [[Double]], _ masks: [Plane], on canvas: Canvas, _ least: Thresholds) -> [Found] {
        var (found, taken) = ([Found](), [Bool](repeating: false, count: canvas.count))
        let (trims, classes) = (looking.meaning.trims, scores.map { Array($0.dropLast()) })
        let best = classes.enumerated().map { (query: $0, label: order(of: $1)[0], score: $1.max() ?? 0) }
        for pair in (trims ? best : bestPairs(classes, over: least.score)).reversed() where pair.score > least.score {
            let mask = trims ? canvas.show(onGrid(masks[pair.query])) : onGrid(masks[pair.query])
            let shares = mask.values.filter { $0 > 0 }.map { Double(sigmoid($0)) }
            let score = pair.score * shares.reduce(0, +) / (Double(shares.count) + 1e-6)
            if score >= least.score, let own = claim(trims ? mask : canvas.show(mask, by: .nearest), over: 0, &taken) {
                found.append((pair.label, score, own))
            }
        }
        return found.reversed()
    }
}

/// The pixels of a mask that are not taken yet, which then are. None if there are none.
private func claim(_ mask: Plane, over least: Float, _ taken: inout [Bool]) -> [Bool]? {
    let own = zip(mask.values, taken).map { $0 > least && !$1 }
    taken = zip(own, taken).map { $0 || $1 }
    return own.contains(true) ? own : nil
}

/// From the best down. There are at most as many as queries.
private func bestPairs(_ scores: [[Double]], over least: Double) -> [(query: Int, label: Int, score: Double)] {
    let (all, width) = (Array(scores.joined()), scores[0].count)
    return order(of: all).prefix(scores.count).filter { all[$0] > least }.map { ($0 / width, $0 % width, all[$0]) }
}

private func sigmoid(_ logit: Float) -> Float { 0.5 + 0.5 * tanh(logit / 2) }
