#if !canImport(CoreML)
import Foundation

/// As Core ML's. In the simulator, the last two give products the Neural Engine's reported arithmetic.
public enum ComputeUnits: String, Sendable {
    case cpuOnly = "CPU_ONLY"
    case cpuAndGPU = "CPU_AND_GPU"
    case cpuAndNeuralEngine = "CPU_AND_NE"
    case all = "ALL"
}

/// A package in mil-lower's simulator, with its tokenizer.
final class SimulatorEngine: Engine, TextTokenizer {
    private let server: Server
    /// That of its part, if it is one.
    private let number: [Int]

    init(_ url: URL, description: ModelDescription, computeUnits: ComputeUnits?) throws {
        (server, number) = (try Server(), [])
        let units = computeUnits.map { [$0.rawValue] }
        let opened = try server.ask(.init(op: "open", text: url.path, name: description.firstFunction, texts: units))
        try check(metadata: opened.reply.text, against: description.fingerprint)
    }

    private init(server: Server, part: Int) { (self.server, number) = (server, [part]) }

    /// One package of a model in parts.
    func part(_ index: Int) -> any Engine { SimulatorEngine(server: server, part: index) }

    func call(_ function: String, inputs: [String: Value]) throws -> [String: Value] {
        try server.ask(.init(op: "call", name: function, ids: number), inputs).values
    }

    func resetState() throws { _ = try server.ask(.init(op: "reset")) }

    func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int] {
        try server.ask(.init(op: "encode", text: text, flag: addSpecialTokens)).reply.ids ?? []
    }

    func encode(chat: [ChatMessage]) throws -> [Int] {
        let texts = chat.flatMap { [$0.role.rawValue, $0.content] }
        return try server.ask(.init(op: "chat", ids: chat.map(\.pictures.count), texts: texts)).reply.ids ?? []
    }

    func decode(_ ids: [Int], skipSpecialTokens: Bool) throws -> String {
        try server.ask(.init(op: "decode", ids: ids, flag: skipSpecialTokens)).reply.text ?? ""
    }

    func tokens(_ ids: [Int]) throws -> [String] { try server.ask(.init(op: "tokens", ids: ids)).reply.texts ?? [] }

    func id(of token: String) throws -> Int? { try server.ask(.init(op: "id", text: token)).reply.ids?.first }
}

/// The average of a file's channels, at `rate` Hz, or for 0 at the file's own.
public func readAudio(_ url: URL, rate: Int) throws -> [Float] {
    try Server.shared.get().ask(.init(op: "audio", text: url.path, ids: [rate])).values.tensor("audio").floats
}

/// The same for each channel by itself.
public func readChannels(_ url: URL, rate: Int) throws -> [[Float]] {
    let found = try Server.shared.get().ask(.init(op: "channels", text: url.path, ids: [rate])).values.tensor("audio")
    let (samples, count) = (found.floats, found.shape[1])
    return (0..<found.shape[0]).map { Array(samples.dropFirst($0 * count).prefix(count)) }
}

extension Picture {
    /// A picture file, upright, and on white where it is transparent.
    public init(contentsOf url: URL) throws {
        guard
            case .picture(let found) = try Server.shared.get().ask(.init(op: "picture", text: url.path)).values[
                "picture"]
        else {
            throw ModelError("\(url.path) is not a picture.")
        }
        self = found
    }
}
#endif
