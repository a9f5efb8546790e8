import Foundation

/// The arguments of `mil-lower run`.
public struct Arguments: Sendable {
    private(set) var package = ""
    private(set) var (texts, inputs, labels) = ([String](), [String](), [String]())
    private(set) var maxTokens: Int?
    private(set) var confidence: Double?
    private(set) var iou: Double?
    private(set) var function: String?
    private(set) var computeUnits: ComputeUnits?

    static let usage = """
        usage: predict PACKAGE [--text TEXT] [--inputs [NAME=]FILE] [--max-tokens N] [--label LABEL]
                       [--confidence P] [--iou P] [--function NAME] [--compute-units UNITS]
        """

    init(_ words: [String]) throws {
        let units: [String: ComputeUnits] = [
            "CPU_ONLY": .cpuOnly, "CPU_AND_GPU": .cpuAndGPU, "CPU_AND_NE": .cpuAndNeuralEngine, "ALL": .all,
        ]
        var rest = words[...]
        while let word = rest.popFirst() {
            let parts = word.split(separator: "=", maxSplits: 1, omittingEmptySubsequences: false).map(String.init)
            func value<Parsed>(_ parse: (String) -> Parsed?) throws -> Parsed {
                guard let text = parts.count > 1 ? parts[1] : rest.popFirst() else {
                    throw ModelError("\(word) needs a value.")
                }
                guard let parsed = parse(text) else { throw ModelError("\(parts[0]) cannot be '\(text)'.") }
                return parsed
            }
            switch parts[0] {
            case "--text": texts.append(try value { $0 })
            case "--inputs": inputs.append(try value { $0 })
            case "--label": labels.append(try value { $0 })
            case "--max-tokens": maxTokens = try value { Int($0).flatMap { $0 >= 0 ? $0 : nil } }
            case "--confidence": confidence = try value { Double($0).flatMap { (0...1).contains($0) ? $0 : nil } }
            case "--iou": iou = try value { Double($0).flatMap { (0...1).contains($0) ? $0 : nil } }
            case "--function": function = try value { $0 }
            case "--compute-units": computeUnits = try value { units[$0.uppercased()] }
            case "--runtime": _ = try value { $0 }  // The system decides it.
            case "--json": break
            case _ where package.isEmpty && !word.hasPrefix("-"): package = word
            default: throw ModelError("'\(word)' is not an argument of this command.\n\(Arguments.usage)")
            }
        }
        guard !package.isEmpty else { throw ModelError("Give the package.\n\(Arguments.usage)") }
    }

    /// Those of --text, and then a file's.
    func texts(atMost most: Int) throws -> [String] {
        let found =
            try texts
            + inputs.map { path in
                let data = try Data(contentsOf: Arguments.url(of: path))
                guard
                    let text = String(
                        data: data.starts(with: [0xEF, 0xBB, 0xBF]) ? data.dropFirst(3) : data, encoding: .utf8)
                else {
                    throw ModelError("\(path) is not text in UTF-8.")
                }
                return text.replacingOccurrences(of: "\r\n", with: "\n")
            }
        guard (1...most).contains(found.count) else {
            throw ModelError("This package reads \(most == 1 ? "one text" : "one text or two"), not \(found.count).")
        }
        return found
    }

    /// The one picture or recording.
    func file() throws -> URL {
        guard texts.isEmpty, inputs.count == 1 else {
            throw ModelError("This package reads one file: give it --inputs FILE.")
        }
        return try Arguments.url(of: inputs[0])
    }

    /// For each input, an .npy file or a picture.
    func values(for wanted: [ModelDescription.Input]) throws -> [String: Value] {
        try inputs.reduce(into: [:]) { found, given in
            guard
                let input = wanted.first(where: { given.hasPrefix("\($0.name)=") })
                    ?? (wanted.count == 1 ? wanted[0] : nil)
            else {
                throw ModelError(
                    "Name the input of \(given), as in --inputs NAME=FILE. There are \(wanted.map(\.name)).")
            }
            let url = try Arguments.url(of: given)
            found[input.name] =
                try input.scalar.map { .tensor(try Tensor(npy: url, as: $0)) } ?? .picture(Picture(contentsOf: url))
        }
    }

    /// Of FILE, or of NAME=FILE.
    private static func url(of given: String) throws -> URL {
        let paths = [given, String(given.drop { $0 != "=" }.dropFirst())].map {
            NSString(string: $0).expandingTildeInPath
        }
        guard let path = paths.first(where: FileManager.default.fileExists) else {
            throw ModelError("\(given): there is no such file.")
        }
        return URL(fileURLWithPath: path)
    }
}

extension Tensor {
    /// From a file of `numpy.save`. Complex numbers become pairs along the last axis, as a package carries them.
    init(npy url: URL, as scalar: Scalar) throws {
        let data = try Data(contentsOf: url)
        let damaged = ModelError(
            "\(url.lastPathComponent) is not an .npy file of plain numbers. Save each input with numpy.save.")
        guard data.count > 10, data.starts(with: [0x93] + "NUMPY".utf8 + [1]) else { throw damaged }
        let start = 10 + Int(data[8]) + Int(data[9]) << 8
        let header = String(decoding: data.prefix(start).dropFirst(10), as: UTF8.self)
        func text(between opening: String, _ closing: Character) -> Substring {
            header.range(of: opening).map { header[$0.upperBound...].prefix { $0 != closing } } ?? ""
        }
        func read<Element: BitwiseCopyable>(_ convert: (Element) -> Double) -> [Double] {
            let size = MemoryLayout<Element>.size
            return data.withUnsafeBytes { bytes in
                stride(from: start, through: bytes.count - size, by: size).map {
                    convert(bytes.loadUnaligned(fromByteOffset: $0, as: Element.self))
                }
            }
        }
        let kind = text(between: "'descr': '", "'")
        let values: [Double] =
            switch kind {
            case "<f2": read { Double(float(ofHalf: $0)) }
            case "<f4", "<c8": read { (x: Float) in Double(x) }
            case "<f8", "<c16": read { $0 }
            case "<i2": read { (x: Int16) in Double(x) }
            case "<i4": read { (x: Int32) in Double(x) }
            case "<i8": read { (x: Int64) in Double(x) }
            case "|u1", "|b1": read { (x: UInt8) in Double(x) }
            default: throw damaged
            }
        var shape = text(between: "'shape': (", ")").split { !$0.isNumber }.compactMap { Int($0) }
        shape = shape.isEmpty ? [1] : shape
        shape[shape.count - 1] *= kind.hasPrefix("<c") ? 2 : 1
        guard header.contains("'fortran_order': False"), shape.reduce(1.0, { $0 * Double($1) }) == Double(values.count)
        else { throw damaged }
        guard scalar == .int32 else {
            self.init(values.map(Float.init), shape: shape, as: scalar)
            return
        }
        let integers = values.compactMap { Int32(exactly: $0).map(Int.init) }
        guard integers.count == values.count else {
            throw ModelError("\(url.lastPathComponent) holds a number that is no Int32.")
        }
        self.init(integers: integers, shape: shape)
    }
}
