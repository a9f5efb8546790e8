import Foundation

/// What mil-lower recorded of one model: its functions and its workflow. Names are those of the source model.
public struct ModelDescription: Decodable, Sendable {
    /// The sizes that an axis of an input may have.
    public struct Size: Decodable, Sendable {
        public let least: Int
        public let most: Int
        /// If not empty, only these.
        public let listed: [Int]

        /// The smallest that holds `count`, or else the largest.
        func fitting(_ count: Int) -> Int { listed.filter { $0 >= count }.min() ?? min(max(count, least), most) }
    }

    public struct Input: Decodable, Sendable {
        public let name: String
        /// Its name in the package.
        public let feature: String
        /// None for an image.
        public let scalar: Tensor.Scalar?
        /// For an image, the height, the width, and then 3 unless it is grey.
        public internal(set) var shape: [Size]
        /// For an image, how a picture of another size is fitted to it.
        let framing: Framing?

        /// The most tokens or samples that it takes.
        var longest: Int { shape.last?.most ?? 1 }

        /// A row at the shortest length that fits. An input that needs several rows gets the same in each.
        func padded<Element>(_ row: [Element], with fill: Element, atStart: Bool = false) -> ([Element], shape: [Int]) {
            let (batch, length) = (shape.dropLast().map(\.least), shape.last?.fitting(row.count) ?? 1)
            let padding = [Element](repeating: fill, count: max(length - row.count, 0))
            let rows = repeatElement(atStart ? padding + row : row + padding, count: batch.reduce(1, *))
            return (Array(rows.joined()), batch + [row.count + padding.count])
        }
    }

    struct Function: Decodable, Sendable {
        let inputs: [Input]
        /// The source's name for each output feature that has another.
        let outputs: [String: String]
        /// An input that exists only because Core ML wants one.
        let filler: String?
        /// For a `Call` stage, the inputs that are earlier outputs of the same names.
        let takes: [String]?
    }

    /// A tensor that lasts from call to call.
    struct Memory: Decodable, Sendable {
        let shape: [Int]
        /// A call writes rows along axis 2, from its position on. Otherwise it replaces the whole.
        let appends: Bool
        /// If the host holds it, the output with what a call writes.
        let output: String?
    }

    /// One of the packages that a large model is cut into.
    struct Part: Decodable, Sendable {
        /// Of its file, without the extension.
        let name: String
        let fingerprint: String
        /// The input features of each function that it has.
        let inputs: [String: [String]]
    }

    /// The name of the input that a medium fills or of the output that makes the answer, and the kind of that.
    struct End: Decodable, Sendable {
        let name: String
        let kind: String
    }

    /// Of the package's metadata, so that another conversion is not taken for this one. None for another tool's.
    let fingerprint: String?
    let isMultifunction: Bool
    /// The default, as Python spells it.
    let computeUnits: String
    /// Empty unless the model is a folder of packages.
    let parts: [Part]
    let functions: [String: Function]
    /// The functions of the `Call` stages.
    let calls: [String]
    let generate: Generate?
    let timestamps: Timestamps?
    let stream: StreamSchedule?
    let memories: [String: Memory]
    let input: End?
    let output: End?
    let recommended: Sampling
    /// With which the chat template closes an answer.
    let chatEndTokens: [Int]
    let hasChatTemplate: Bool?
    let tokenizer: TokenizerFacts?

    private var data = Data()

    private enum CodingKeys: CodingKey {
        case fingerprint, isMultifunction, computeUnits, parts, functions, calls, generate, timestamps, memories
        case input, output, recommended, chatEndTokens, hasChatTemplate, tokenizer, stream
    }

    public init(json: Data) throws {
        self = try ModelDescription.decoded(json)
        data = json
    }

    /// The function that is called first.
    var firstFunction: String { calls.first ?? generate?.functions[1].name ?? "main" }

    /// The output that makes the answer.
    var firstOutput: String { output?.name ?? "" }

    /// Further fields of the same JSON, such as the settings of the medium under "input".
    func details<Details: Decodable>(_ type: Details.Type) throws -> Details { try ModelDescription.decoded(data) }

    func input(named name: String) throws -> Input {
        let inputs = ([firstFunction] + calls).flatMap { functions[$0]?.inputs ?? [] }
        guard let found = inputs.first(where: { $0.name == name }) else {
            throw ModelError("The model has no input '\(name)'.")
        }
        return found
    }

    static func decoded<Result: Decodable>(_ data: Data) throws -> Result {
        let decoder = JSONDecoder()
        decoder.keyDecodingStrategy = .convertFromSnakeCase
        decoder.nonConformingFloatDecodingStrategy = .convertFromString(
            positiveInfinity: "inf", negativeInfinity: "-inf", nan: "nan")
        return try decoder.decode(Result.self, from: data)
    }
}

/// The settings of a model's medium and of its first output's meaning.
struct Ends<Medium: Decodable, Meaning: Decodable>: Decodable {
    let input: Medium
    let output: Meaning
}

/// The settings of the medium after the first.
struct Second<Medium: Decodable>: Decodable {
    let secondInput: Medium
}

/// Throws unless `metadata` is what the fingerprint was made from.
func check(metadata: String?, against fingerprint: String?) throws {
    guard let fingerprint, let metadata, fingerprint != digest(of: metadata) else { return }
    throw ModelError("This Swift was written for another conversion. Write it again with `mil-lower inspect --swift`.")
}

/// CRC-32, which tells one text from another where nobody tries to hide a difference.
func digest(of text: String) -> String {
    var sum = UInt32.max
    for byte in text.utf8 {
        sum ^= UInt32(byte)
        for _ in 0..<8 { sum = sum >> 1 ^ (sum & 1) * 0xEDB8_8320 }
    }
    return String(~sum)
}
