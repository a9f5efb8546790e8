import Foundation

/// A loaded package, with its memories. Its work runs on one queue, a piece at a time.
public final class Model: @unchecked Sendable {
    public let description: ModelDescription
    let interpreter: Interpreter

    private let foundTokenizer: (any TextTokenizer)?
    private let queue = DispatchQueue(label: "MilLower.Model", qos: .userInitiated)

    /// With an engine and a tokenizer of your own, as a test may want.
    public init(_ description: ModelDescription, engine: any Engine, tokenizer: (any TextTokenizer)? = nil) {
        self.description = description
        interpreter = Interpreter(description, engine: engine)
        foundTokenizer = tokenizer
    }

    /// `folder` holds the model.json and any Tokenizer that mil-lower wrote for it.
    static func load(from url: URL, folder: URL, computeUnits: ComputeUnits?) async throws -> Model {
        let description = try ModelDescription(json: Data(contentsOf: folder.appendingPathComponent("model.json")))
        #if canImport(CoreML)
        let engine = try await CoreMLEngine.open(url, description: description, computeUnits: computeUnits)
        return Model(description, engine: engine, tokenizer: try await bundledTokenizer(description, in: folder))
        #else
        let engine = try SimulatorEngine(url, description: description, computeUnits: computeUnits)
        let parts = PartsEngine(description.parts, engines: description.parts.indices.map(engine.part))
        return Model(
            description, engine: description.parts.isEmpty ? engine : parts,
            tokenizer: try WordTokenizer(description, in: folder) ?? (description.tokenizer == nil ? nil : engine))
        #endif
    }

    var hasTokenizer: Bool { foundTokenizer != nil }

    public var tokenizer: any TextTokenizer {
        get throws {
            guard let foundTokenizer else {
                throw ModelError("This model has no tokenizer that swift-transformers can load. Work with token ids.")
            }
            return foundTokenizer
        }
    }

    /// Runs `work` in its turn. If the task is cancelled, the next call of the model throws.
    func perform<Result: Sendable>(_ work: @escaping @Sendable () throws -> Result) async throws -> Result {
        let cancelled = Flag()
        return try await withTaskCancellationHandler {
            try await withCheckedThrowingContinuation { continuation in
                queue.async { continuation.resume(with: Swift.Result { try self.watching(cancelled, work) }) }
            }
        } onCancel: {
            cancelled.set()
        }
    }

    /// Runs `work` in its turn, and streams what it emits. It stops when the reader stops or is cancelled.
    func stream<Item: Sendable>(
        _ work: @escaping @Sendable (_ emit: @escaping (Item) -> Void) throws -> Void
    ) -> AsyncThrowingStream<Item, Error> {
        let (stream, continuation) = AsyncThrowingStream<Item, Error>.makeStream()
        let cancelled = Flag()
        continuation.onTermination = { _ in cancelled.set() }
        queue.async {
            do {
                try self.watching(cancelled) { try work { continuation.yield($0) } }
                continuation.finish()
            } catch {
                continuation.finish(throwing: error)
            }
        }
        return stream
    }

    private func watching<Result>(_ cancelled: Flag, _ work: () throws -> Result) rethrows -> Result {
        interpreter.isCancelled = { cancelled.isSet }
        defer { interpreter.isCancelled = { false } }
        return try work()
    }
}

private final class Flag: @unchecked Sendable {
    private let lock = NSLock()
    private var value = false

    var isSet: Bool { lock.withLock { value } }

    func set() { lock.withLock { value = true } }
}

/// A class that does one task with a model.
public protocol ModelTask: AnyObject, Sendable {
    init(_ model: Model) throws

    /// What the command `predict` prints as JSON.
    func answer(to arguments: Arguments) async throws -> any Encodable & Sendable
}

/// A task for which this Swift package holds a model's description.
public protocol BundledTask: ModelTask {
    /// For each such model, its name, or else that of its first function, and the folder with its description.
    static var models: [(function: String, folder: URL)] { get }
}

extension BundledTask {
    /// `url` is of the .mlmodelc that Xcode compiles, or of the .mlpackage, which is compiled once and then kept.
    /// For a model in parts, it is of the folder that holds them. In a package of several models, `function` names the
    /// one to load.
    public static func load(
        from url: URL, computeUnits: ComputeUnits? = nil, function: String? = nil
    ) async throws -> Self {
        guard let found = models.first(where: { function == nil || $0.function == function }) else {
            throw ModelError("The package has no function '\(function ?? "")' for \(self).")
        }
        return try Self(await Model.load(from: url, folder: found.folder, computeUnits: computeUnits))
    }

    /// Of the first model, for the facts that are needed before it is loaded.
    static func bundledDescription() -> ModelDescription {
        do {
            return try ModelDescription(json: Data(contentsOf: models[0].folder.appendingPathComponent("model.json")))
        } catch {
            fatalError("The resources of this Swift package are damaged: \(error)")
        }
    }
}
