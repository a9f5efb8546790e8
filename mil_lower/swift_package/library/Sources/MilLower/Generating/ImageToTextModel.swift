/// An encoder-decoder that writes about a picture, such as TrOCR or BLIP.
public final class ImageToTextModel: ModelTask {
    public let model: Model
    private let stage: Generate

    public init(_ model: Model) throws { (self.model, stage) = (model, try model.interpreter.stage) }

    /// The text, piece by piece. It goes on from `text`, such as "a photo of", or from a token for a task.
    public func stream(
        _ picture: Picture, text: String = "", maxTokens: Int? = nil, sampling: Sampling = .greedy
    ) -> AsyncThrowingStream<String, Error> {
        model.stream { [self] emit in
            let given = text.isEmpty ? [] : try model.tokenizer.encode(text, addSpecialTokens: false)
            let isTask = given.first.flatMap { model.description.tokenizer?.special.contains($0) } ?? false
            let ids = (isTask ? [] : stage.start) + given
            _ = try model.interpreter.run(["pixel_values": .picture(picture)])
            if case let first = try model.tokenizer.decode(given, skipSpecialTokens: true), !first.isEmpty {
                emit(first)
            }
            try model.write(after: ids, emit: emit) {
                try model.generate(
                    after: ids, source: [], rules: stage.rules, maxTokens: maxTokens, sampling: sampling, receive: $0)
            }
        }
    }

    public func answer(to arguments: Arguments) async throws -> any Encodable & Sendable {
        let (pictures, text) = try arguments.picturesAndText()
        guard pictures.count == 1 else { throw ModelError("This package reads one picture: give it --inputs FILE.") }
        let pieces = stream(pictures[0], text: text, maxTokens: arguments.maxTokens)
        return [Generated(generatedText: try await pieces.reduce("", +))]
    }
}
