/// What the tasks that read a picture have in common.
struct Looking<Meaning: Decodable & Sendable>: Sendable {
    let (model, input, meaning): (Model, ModelDescription.Input, Meaning)

    init(_ model: Model) throws {
        let ends = try model.description.details(Ends<ModelDescription.End, Meaning>.self)
        (self.model, input, meaning) = (model, try model.description.input(named: ends.input.name), ends.output)
    }

    /// The model's outputs.
    func look(at picture: Picture, with others: [String: Value] = [:]) async throws -> [String: Value] {
        let inputs = others.merging([input.name: .picture(picture)]) { _, new in new }
        return try await model.perform { try model.interpreter.run(inputs) }
    }

    /// Of the input, for this picture.
    func size(for picture: Picture) -> Dimensions {
        input.framing?.size(for: picture, in: input) ?? (input.shape[1].most, input.shape[0].most)
    }

    /// For the maps that the model gives of this picture.
    func canvas(for picture: Picture) -> Canvas {
        Canvas(for: picture, framing: input.framing, size: size(for: picture))
    }
}

/// Tells what a picture shows.
public final class ImageClassifier: ModelTask {
    private let looking: Looking<ClassScores>

    public init(_ model: Model) throws { looking = try Looking(model) }

    /// The likeliest classes, or with nil all of them.
    public func classify(_ picture: Picture, topK: Int? = 5) async throws -> [Classification] {
        let scores = try await looking.look(at: picture).tensor(looking.model.description.firstOutput).floats
        return looking.meaning.ranked(looking.meaning.probabilities(scores), topK: topK)
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        try await classify(Picture(contentsOf: arguments.file()))
    }
}

/// Gives one vector for a picture.
public final class ImageEmbedder: ModelTask {
    private let looking: Looking<ModelDescription.End>

    public init(_ model: Model) throws { looking = try Looking(model) }

    public func embed(_ picture: Picture) async throws -> [Float] {
        try await looking.look(at: picture).tensor(looking.meaning.name).floats
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        try await embed(Picture(contentsOf: arguments.file()))
    }
}

/// Gives a vector for each patch of a picture.
public final class ImageFeatureExtractor: ModelTask {
    private let looking: Looking<ModelDescription.End>

    public init(_ model: Model) throws { looking = try Looking(model) }

    /// With `pool`, the model's own vector for the whole picture, if it has one.
    public func features(of picture: Picture, pool: Bool = false) async throws -> Tensor {
        try await looking.look(at: picture).tensor(pool ? "pooler_output" : looking.meaning.name)
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        Value.tensor(try await features(of: Picture(contentsOf: arguments.file())))
    }
}

/// Makes a picture from a picture.
public final class ImageToImageModel: ModelTask {
    private let looking: Looking<ModelDescription.End>

    public init(_ model: Model) throws { looking = try Looking(model) }

    public func transform(_ picture: Picture) async throws -> Picture {
        guard case .picture(let made) = try await looking.look(at: picture)[looking.meaning.name] else {
            throw ModelError("The model gives no picture '\(looking.meaning.name)'.")
        }
        return made
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        PictureBrief(try await transform(Picture(contentsOf: arguments.file())))
    }
}

/// What `predict` prints of a picture.
struct PictureBrief: Encodable {
    let (image, width, height): (String, Int, Int)

    init(_ made: Picture) { (image, width, height) = (made.channels == 1 ? "L" : "RGB", made.width, made.height) }
}
