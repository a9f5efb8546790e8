#if !canImport(CoreML)
import Foundation

/// A `mil-lower serve` process. Each message is a line of JSON, and then the bytes of the values that it lists.
final class Server: @unchecked Sendable {
    struct Message: Codable {
        var op: String?
        var text: String?
        var name: String?
        var ids: [Int]?
        var texts: [String]?
        var flag: Bool?
        var error: String?
        var values: [Header]?
    }

    struct Header: Codable {
        var name: String
        /// A tensor's scalar type, or "uint8" for a picture.
        var dtype: String?
        var shape: [Int]?
        var number: Double?
        var text: String?
        var scores: [String: Double]?
    }

    /// One that has no package, for reading files.
    static let shared = Result { try Server() }

    private let process = Process()
    private let (requests, replies) = (Pipe(), Pipe())
    private let lock = NSLock()
    private var unread = Data()

    init() throws {
        signal(SIGPIPE, SIG_IGN)  // Otherwise writing to a process that has died would end this one.
        process.executableURL = URL(fileURLWithPath: "/usr/bin/env")
        process.arguments = [ProcessInfo.processInfo.environment["MIL_LOWER"] ?? "mil-lower", "serve"]
        (process.standardInput, process.standardOutput) = (requests, replies)
        try process.run()
    }

    deinit { try? requests.fileHandleForWriting.close() }

    func ask(_ question: Message, _ values: [String: Value] = [:]) throws -> (reply: Message, values: [String: Value]) {
        let (named, encoder, decoder) = (Array(values), JSONEncoder(), JSONDecoder())
        encoder.nonConformingFloatEncodingStrategy = .convertToString(
            positiveInfinity: "inf", negativeInfinity: "-inf", nan: "nan")
        decoder.nonConformingFloatDecodingStrategy = .convertFromString(
            positiveInfinity: "inf", negativeInfinity: "-inf", nan: "nan")
        var message = question
        message.values = named.map(Server.header)
        return try lock.withLock {
            for part in [try encoder.encode(message) + [0x0A]] + named.map({ Server.bytes(of: $0.value) }) {
                guard (try? requests.fileHandleForWriting.write(contentsOf: part)) != nil else { throw ended }
            }
            let reply = try decoder.decode(Message.self, from: line())
            if let reason = reply.error { throw ModelError(reason) }
            return (reply, try (reply.values ?? []).reduce(into: [:]) { $0[$1.name] = try value(of: $1) })
        }
    }

    private var ended: ModelError {
        ModelError(
            "`mil-lower serve` did not answer. Off Apple's systems, mil-lower must be on the PATH, or in $MIL_LOWER.")
    }

    private static func header(name: String, of value: Value) -> Header {
        switch value {
        case .tensor(let tensor): Header(name: name, dtype: tensor.scalar.rawValue, shape: tensor.shape)
        case .picture(let picture):
            Header(name: name, dtype: "uint8", shape: [picture.height, picture.width, picture.channels])
        case .number(let number): Header(name: name, number: number)
        case .text(let text): Header(name: name, text: text)
        case .scores(let scores): Header(name: name, scores: scores)
        }
    }

    private static func bytes(of value: Value) -> Data {
        switch value {
        case .tensor(let tensor):
            withExtendedLifetime(tensor) { Data(bytes: tensor.start, count: tensor.count * tensor.scalar.size) }
        case .picture(let picture): Data(picture.pixels)
        default: Data()
        }
    }

    private func value(of header: Header) throws -> Value {
        guard let shape = header.shape else {
            return header.number.map(Value.number) ?? header.scores.map(Value.scores) ?? .text(header.text ?? "")
        }
        guard let scalar = Tensor.Scalar(rawValue: header.dtype ?? "") else {
            let pixels = [UInt8](try take(shape.reduce(1, *)))
            return .picture(try Picture(width: shape[1], height: shape[0], channels: shape[2], pixels: pixels))
        }
        let tensor = Tensor(zeros: shape, of: scalar)
        try take(tensor.count * scalar.size).withUnsafeBytes { tensor.storage.bytes.copyMemory(from: $0) }
        return .tensor(tensor)
    }

    private func line() throws -> Data {
        while true {
            if let end = unread.firstIndex(of: 0x0A) { return try take(end - unread.startIndex + 1) }
            try receive()
        }
    }

    private func take(_ count: Int) throws -> Data {
        while unread.count < count { try receive() }
        defer { unread = Data(unread.dropFirst(count)) }
        return unread.prefix(count)
    }

    private func receive() throws {
        let more = replies.fileHandleForReading.availableData
        guard !more.isEmpty else { throw ended }
        unread.append(more)
    }
}
#endif
