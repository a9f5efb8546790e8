import Foundation
import Testing

@testable import MilLower

/// A model of ten tokens, in which each is followed by the next. It has a tokenizer with one digit for each.
private final class Counter: Engine, TextTokenizer, @unchecked Sendable {
    var calls: [String] = []
    var beforeCall: () -> Void = {}

    func call(_ function: String, inputs: [String: Value]) throws -> [String: Value] {
        beforeCall()
        let (ids, position) = (try inputs.tensor("input_ids").integers, try inputs.tensor("position").integers[0])
        calls.append("\(function) at \(position)")
        return ["logits": .tensor(Tensor((0..<10).map { $0 == (ids[0] + 1) % 10 ? 1 : 0 }, shape: [1, 10]))]
    }

    func resetState() {}
    func encode(_ text: String, addSpecialTokens: Bool) -> [Int] { text.compactMap(\.wholeNumberValue) }
    func encode(chat: [ChatMessage]) -> [Int] { chat.flatMap { encode($0.content, addSpecialTokens: false) } }
    func decode(_ ids: [Int], skipSpecialTokens: Bool) -> String { ids.map(String.init).joined() }
    func tokens(_ ids: [Int]) -> [String] { ids.map(String.init) }
    func id(of token: String) -> Int? { Int(token) }

    func model() throws -> LanguageModel {
        let url = try #require(Bundle.module.url(forResource: "counter", withExtension: "json"))
        return try LanguageModel(Model(ModelDescription(json: Data(contentsOf: url)), engine: self, tokenizer: self))
    }
}

@Test func aChatsNextTurnComputesOnlyItsNewTokens() async throws {
    let counter = Counter()
    let model = try counter.model()
    #expect(try await model.stream(chat: [ChatMessage(.user, "123456")], maxTokens: 2).reduce("", +) == "78")
    #expect(counter.calls == ["prefill at 0", "prefill at 4", "decode at 5", "decode at 6"])
    counter.calls = []
    let chat = [ChatMessage(.user, "123456"), ChatMessage(.assistant, "78"), ChatMessage(.user, "2")]
    #expect(try await model.stream(chat: chat, maxTokens: 1).reduce("", +) == "3")
    #expect(counter.calls == ["prefill at 7", "decode at 8"])
}

@Test func writingStopsAtTheEndOfTheContext() async throws {
    #expect(try await Counter().model().stream("0123456789").reduce("", +) == "0123456")
}

@Test func aCancelledStreamMakesNoFurtherCallAndTheNextOneWorks() async throws {
    let (counter, cancelled) = (Counter(), DispatchSemaphore(value: 0))
    let model = try counter.model()
    let (calling, signal) = AsyncStream<Void>.makeStream()
    counter.beforeCall = {
        guard counter.calls.isEmpty else { return }
        signal.finish()
        cancelled.wait()
    }
    let reader = Task { try await model.stream("1").reduce("", +) }
    for await _ in calling {}
    reader.cancel()
    _ = try await reader.value
    cancelled.signal()
    #expect(try await model.stream("5", maxTokens: 1).reduce("", +) == "6")
    #expect(counter.calls == ["decode at 0", "decode at 0"])
}

@Test func aTokenOutsideTheVocabularyDoesNotReachTheEngine() throws {
    let counter = Counter()
    #expect(throws: ModelError.self) { try counter.model().decode(10) }
    #expect(counter.calls == [])
}
