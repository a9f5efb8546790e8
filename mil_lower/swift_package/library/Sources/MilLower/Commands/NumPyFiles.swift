import Foundation

/// An array as NumPy saves it. Complex numbers become pairs along the last axis, as a package carries them.
struct SavedArray {
    private var (shape, values) = ([Int](), [Double]())
    /// Where its bytes end in the file.
    private var end = 0

    /// The one array of `numpy.save`, under the name "", or those of `numpy.savez`.
    static func all(in url: URL) throws -> [String: SavedArray] {
        let data = try Data(contentsOf: url)
        var (found, at) = ([String: SavedArray](), 0)
        found[""] = SavedArray(data, at: 0)
        // Each entry of a zip file has 30 bytes, its name and some more, before its content.
        while data.dropFirst(at).starts(with: "PK\u{3}\u{4}".utf8), data.count > at + 30 {
            let name = data.dropFirst(at + 30).prefix(data.short(at: at + 26))
            guard let array = SavedArray(data, at: at + 30 + name.count + data.short(at: at + 28)) else {
                found = [:]
                break
            }
            found[String(decoding: name.dropLast(".npy".count), as: UTF8.self)] = array
            at = array.end
        }
        guard !found.isEmpty else {
            throw ModelError("\(url.lastPathComponent) is not plain numbers as numpy.save or numpy.savez writes them.")
        }
        return found
    }

    private init?(_ data: Data, at offset: Int) {
        guard data.count > offset + 10, data.dropFirst(offset).starts(with: [0x93] + "NUMPY".utf8 + [1]) else {
            return nil
        }
        let start = offset + 10 + data.short(at: offset + 8)
        let header = String(decoding: data.prefix(start).dropFirst(offset + 10), as: UTF8.self)
        func text(between opening: String, _ closing: Character) -> Substring {
            header.range(of: opening).map { header[$0.upperBound...].prefix { $0 != closing } } ?? ""
        }
        let kind = text(between: "'descr': '", "'")
        var shape = text(between: "'shape': (", ")").split { !$0.isNumber }.compactMap { Int($0) }
        shape = shape.isEmpty ? [1] : shape
        let count = shape.reduce(kind.hasPrefix("<c") ? 2.0 : 1.0) { $0 * Double($1) }
        func read<Element: BitwiseCopyable>(_ convert: (Element) -> Double) -> (values: [Double], end: Int)? {
            let size = MemoryLayout<Element>.size
            guard count * Double(size) <= Double(data.count - start) else { return nil }
            let values = data.withUnsafeBytes { bytes in
                (0..<Int(count)).map {
                    convert(bytes.loadUnaligned(fromByteOffset: start + $0 * size, as: Element.self))
                }
            }
            return (values, start + values.count * size)
        }
        let found: (values: [Double], end: Int)? =
            switch kind {
            case "<f2": read { Double(float(ofHalf: $0)) }
            case "<f4", "<c8": read { (x: Float) in Double(x) }
            case "<f8", "<c16": read { $0 }
            case "<i2": read { (x: Int16) in Double(x) }
            case "<i4": read { (x: Int32) in Double(x) }
            case "<i8": read { (x: Int64) in Double(x) }
            case "|i1": read { (x: Int8) in Double(x) }
            case "|u1", "|b1": read { (x: UInt8) in Double(x) }
            default: nil
            }
        guard let found, header.contains("'fortran_order': False") else { return nil }
        shape[shape.count - 1] *= kind.hasPrefix("<c") ? 2 : 1
        (self.shape, values, end) = (shape, found.values, found.end)
    }

    func value(for input: ModelDescription.Input) throws -> Value {
        guard input.scalar == .int32 else {
            return .tensor(Tensor(values.map(Float.init), shape: shape, as: input.scalar ?? .float32))
        }
        let integers = values.compactMap { Int32(exactly: $0).map(Int.init) }
        guard integers.count == values.count else {
            throw ModelError("The input '\(input.name)' is given a number that is no Int32.")
        }
        return .tensor(Tensor(integers: integers, shape: shape))
    }
}

extension Data {
    fileprivate func short(at offset: Int) -> Int { Int(self[offset]) | Int(self[offset + 1]) << 8 }
}
