import Foundation

public struct ModelError: LocalizedError, CustomStringConvertible {
    public let description: String
    public var errorDescription: String? { description }

    init(_ reason: String) { description = reason }
}

/// One input or output of a call.
public enum Value: Sendable {
    case tensor(Tensor)
    case picture(Picture)
    case number(Double)
    case text(String)
    /// A classifier's probabilities, by label.
    case scores([String: Double])
}

/// Pixels with 8 bits for each channel, row by row from the top.
public struct Picture: Sendable, Equatable {
    public let width: Int
    public let height: Int
    /// 3 for red, green and blue, or 1 for grey.
    public let channels: Int
    public let pixels: [UInt8]

    public init(width: Int, height: Int, channels: Int = 3, pixels: [UInt8]) throws {
        guard width > 0, height > 0, channels == 1 || channels == 3, pixels.count == width * height * channels else {
            throw ModelError("\(pixels.count) bytes are not a picture of \(width)x\(height) with \(channels) channels.")
        }
        (self.width, self.height, self.channels, self.pixels) = (width, height, channels, pixels)
    }

    /// From the rows of a pixel buffer, which is grey or else blue, green, red and alpha.
    init(rows: UnsafeRawPointer, bytesPerRow: Int, width: Int, height: Int, isGrey: Bool) throws {
        var pixels = [UInt8](repeating: 0, count: width * height * (isGrey ? 1 : 3))
        Picture.pairBytes(bytesPerRow, width, height, isGrey) {
            pixels[$0] = rows.load(fromByteOffset: $1, as: UInt8.self)
        }
        try self.init(width: width, height: height, channels: isGrey ? 1 : 3, pixels: pixels)
    }

    /// Into the rows of such a buffer.
    func write(to rows: UnsafeMutableRawPointer, bytesPerRow: Int) {
        rows.initializeMemory(as: UInt8.self, repeating: 255, count: bytesPerRow * height)
        Picture.pairBytes(bytesPerRow, width, height, channels == 1) {
            rows.storeBytes(of: pixels[$0], toByteOffset: $1, as: UInt8.self)
        }
    }

    /// Calls `visit` with each byte's index among our pixels, and its offset in the buffer.
    private static func pairBytes(
        _ bytesPerRow: Int, _ width: Int, _ height: Int, _ isGrey: Bool, visit: (Int, Int) -> Void
    ) {
        for y in 0..<height {
            for x in 0..<width {
                let (pixel, row) = (y * width + x, y * bytesPerRow)
                if isGrey {
                    visit(pixel, row + x)
                } else {
                    for channel in 0..<3 { visit(3 * pixel + channel, row + 4 * x + 2 - channel) }
                }
            }
        }
    }
}

/// What runs a package: Core ML, or mil-lower's simulator. It keeps the package's state from call to call.
public protocol Engine: AnyObject {
    /// Inputs and outputs have the package's own names.
    func call(_ function: String, inputs: [String: Value]) throws -> [String: Value]
    /// Sets the state to zeros.
    func resetState() throws
}

/// The packages of one model, called in turn. Each takes the outputs of those before it by name.
final class PartsEngine: Engine {
    private let parts: [(facts: ModelDescription.Part, engine: any Engine)]

    init(_ facts: [ModelDescription.Part], engines: [any Engine]) { parts = Array(zip(facts, engines)) }

    func call(_ function: String, inputs: [String: Value]) throws -> [String: Value] {
        var (outputs, passed) = ([String: Value](), Set<String>())
        for (facts, engine) in parts {
            guard let names = facts.inputs[function] else { continue }
            let own = names.reduce(into: [:]) { $0[$1] = outputs[$1] ?? inputs[$1] }
            outputs.merge(try engine.call(function, inputs: own)) { _, new in new }
            passed.formUnion(names)
        }
        return outputs.filter { !passed.contains($0.key) }
    }

    func resetState() throws {
        for part in parts { try part.engine.resetState() }
    }
}

extension [String: Value] {
    /// The tensor of this name.
    public func tensor(_ name: String) throws -> Tensor {
        guard case .tensor(let found) = self[name] else { throw ModelError("There is no array '\(name)'.") }
        return found
    }
}
