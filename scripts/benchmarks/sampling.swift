import Foundation

/// An engine that does nothing. Its logits are Float16, as a package's are at their most costly to read.
final class Idle: Engine {
    private let outputs: [String: Value]

    init(logits: [Float]) { outputs = ["logits": .tensor(Tensor(logits, shape: [1, 1, logits.count], as: .float16))] }

    func call(_ function: String, inputs: [String: Value]) -> [String: Value] { outputs }
    func resetState() {}
}

/// Prints the median seconds from one token to the next, for each of the settings that sampling.py sends.
@main struct Loop: Decodable {
    let model: ModelDescription
    let settings: [Sampling]
    let logits: [Float]

    static func main() throws {
        let given: Loop = try ModelDescription.decoded(FileHandle.standardInput.readDataToEndOfFile())
        let model = try LanguageModel(Model(given.model, engine: Idle(logits: given.logits)))
        for sampling in given.settings {
            var times: [TimeInterval] = []
            try model.generate(after: [0], sampling: sampling) { _ in times.append(ProcessInfo.processInfo.systemUptime)
            }
            let gaps = zip(times.dropFirst(), times).map(-).sorted()
            print(gaps[gaps.count / 2])
        }
    }
}
