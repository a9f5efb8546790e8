/// An array with a shape. Its elements lie in a row, with the last axis varying fastest.
public struct Tensor: Sendable {
    public enum Scalar: String, Codable, Sendable {
        case float16, float32, float64, int32

        var size: Int { self == .float16 ? 2 : self == .float64 ? 8 : 4 }
    }

    /// Memory that does not move, so that Core ML can read it where it is.
    final class Storage: @unchecked Sendable {
        let bytes: UnsafeMutableRawBufferPointer

        init(count: Int) {
            bytes = .allocate(byteCount: max(count, 1), alignment: 64)
            bytes.initializeMemory(as: UInt8.self, repeating: 0)
        }

        deinit { bytes.deallocate() }
    }

    public let scalar: Scalar
    public let shape: [Int]
    let storage: Storage

    public var count: Int { shape.reduce(1, *) }
    var strides: [Int] { shape.indices.map { shape[($0 + 1)...].reduce(1, *) } }
    var start: UnsafeMutableRawPointer { storage.bytes.baseAddress! }

    public init(zeros shape: [Int], of scalar: Scalar) {
        self.scalar = scalar
        self.shape = shape
        storage = Storage(count: shape.reduce(scalar.size, *))
    }

    public init(_ values: [Float], shape: [Int], as scalar: Scalar = .float32) {
        self.init(zeros: shape, of: scalar)
        precondition(values.count == count, "\(values.count) values do not have the shape \(shape)")
        switch scalar {
        case .float16: fill(values.map(halfBits))
        case .float32: fill(values)
        case .float64: fill(values.map(Double.init))
        case .int32: fill(values.map { Int32($0) })
        }
    }

    /// Each must fit in Int32.
    public init(integers values: [Int], shape: [Int]) {
        self.init(zeros: shape, of: .int32)
        precondition(values.count == count, "\(values.count) values do not have the shape \(shape)")
        fill(values.map { Int32($0) })
    }

    /// A copy of elements that lie `strides` apart, as those of Core ML's outputs may.
    init(copying source: UnsafeRawPointer, of scalar: Scalar, shape: [Int], strides: [Int]) {
        self.init(zeros: shape, of: scalar)
        copyElements(shape: shape, size: scalar.size, from: source, strides, to: start, self.strides)
    }

    public var floats: [Float] {
        switch scalar {
        case .float16: floatOfHalf.withUnsafeBufferPointer { table in elements(UInt16.self).map { table[Int($0)] } }
        case .float32: elements(Float.self)
        case .float64: elements(Double.self).map(Float.init)
        case .int32: elements(Int32.self).map(Float.init)
        }
    }

    public var integers: [Int] { scalar == .int32 ? elements(Int32.self).map(Int.init) : floats.map { Int($0) } }

    /// The first `count` runs along the last axis, or all.
    public func rows(_ count: Int? = nil) -> [[Float]] {
        let (values, width) = (floats, max(shape.last ?? 1, 1))
        return (0..<min(count ?? .max, values.count / width)).map { Array(values[$0 * width..<($0 + 1) * width]) }
    }

    private func elements<Element>(_ type: Element.Type) -> [Element] {
        withExtendedLifetime(storage) { Array(storage.bytes.assumingMemoryBound(to: type).prefix(count)) }
    }

    private func fill<Element: BitwiseCopyable>(_ values: [Element]) {
        values.withUnsafeBytes { storage.bytes.copyMemory(from: $0) }
    }
}

/// Strides are in elements, of `size` bytes each.
func copyElements(
    shape: [Int], size: Int, from source: UnsafeRawPointer, _ sourceStrides: [Int], to target: UnsafeMutableRawPointer,
    _ targetStrides: [Int]
) {
    // The last axes are copied in one piece, as far as they are dense on both sides.
    var (outer, run) = (shape.count, 1)
    while outer > 0, shape[outer - 1] == 1 || (sourceStrides[outer - 1], targetStrides[outer - 1]) == (run, run) {
        outer -= 1
        run *= shape[outer]
    }
    func copy(axis: Int, from read: Int, to write: Int) {
        guard axis < outer else {
            return (target + write * size).copyMemory(from: source + read * size, byteCount: run * size)
        }
        for index in 0..<shape[axis] {
            copy(axis: axis + 1, from: read + index * sourceStrides[axis], to: write + index * targetStrides[axis])
        }
    }
    copy(axis: 0, from: 0, to: 0)
}

// Swift has no Float16 on Intel Macs, so these two work on the bits.

func float(ofHalf bits: UInt16) -> Float {
    let (exponent, fraction) = (UInt32(bits >> 10) & 0x1F, UInt32(bits & 0x3FF))
    let wide = (exponent == 0x1F ? 0xFF : exponent + 112) << 23 | fraction << 13
    let size = exponent == 0 ? Float(fraction) * 0x1p-24 : Float(bitPattern: wide)
    return bits >> 15 == 0 ? size : -size
}

/// Rounds to the nearest, and ties to even.
func halfBits(_ value: Float) -> UInt16 {
    let (sign, size): (UInt16, Float) = (value.sign == .minus ? 0x8000 : 0, abs(value))
    guard size < 65520 else { return sign | (value.isNaN ? 0x7E00 : 0x7C00) }
    let exponent = size < 0x1p-14 ? -14 : Int(size.exponent)
    let steps = (size * Float(sign: .plus, exponent: 10 - exponent, significand: 1)).rounded(.toNearestOrEven)
    return sign | UInt16((exponent + 14) << 10 + Int(steps))
}

/// A lookup is several times quicker than the conversion, which matters for a vocabulary of logits.
private let floatOfHalf = (0...UInt16.max).map(float(ofHalf:))
