import Foundation

/// The arguments of `mil-lower run`.
public struct Arguments: Sendable {
    private(set) var package = ""
    private(set) var (texts, inputs, labels) = ([String](), [String](), [String]())
    private(set) var maxTokens: Int?
    private(set) var confidence: Double?
    private(set) var iou: Double?
    private(set) var language: String?
    private(set) var (translates, timestamps) = (false, false)
    private(set) var subtask: String?
    /// Left, top, right and bottom.
    private(set) var boxes: [[Double]] = []
    private(set) var points: [MaskGenerator.Point] = []
    private(set) var function: String?
    private(set) var computeUnits: ComputeUnits?

    static let usage = """
        usage: predict PACKAGE [--text TEXT] [--inputs [NAME=]FILE] [--max-tokens N] [--label LABEL]
                       [--confidence P] [--iou P] [--function NAME] [--compute-units UNITS]
                       [--language CODE] [--task transcribe|translate] [--timestamps]
                       [--subtask KIND] [--box LEFT,TOP,RIGHT,BOTTOM] [--point X,Y[,0]]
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
            func numbers(where isValid: ([Double]) -> Bool) throws -> [Double] {
                try value { text in
                    let fields = text.split(separator: ",").map { Double($0.trimmingCharacters(in: .whitespaces)) }
                    let found = fields.compactMap { $0 }
                    return found.count == fields.count && isValid(found) ? found : nil
                }
            }
            switch parts[0] {
            case "--text": texts.append(try value { $0 })
            case "--inputs": inputs.append(try value { $0 })
            case "--label": labels.append(try value { $0 })
            case "--max-tokens": maxTokens = try value { Int($0).flatMap { $0 >= 0 ? $0 : nil } }
            case "--confidence": confidence = try value { Double($0).flatMap { (0...1).contains($0) ? $0 : nil } }
            case "--iou": iou = try value { Double($0).flatMap { (0...1).contains($0) ? $0 : nil } }
            case "--language": language = try value { $0 }
            case "--task": translates = try value { ["transcribe": false, "translate": true][$0] }
            case "--timestamps": timestamps = true
            case "--subtask": subtask = try value { $0.lowercased() }
            case "--box":
                boxes.append(try numbers { $0.count == 4 && $0[0] < $0[2] && $0[1] < $0[3] })
            case "--point":
                let tap = try numbers { $0.count == 2 || ($0.count == 3 && [0, 1].contains($0[2])) }
                points.append(.init(x: tap[0], y: tap[1], isOnObject: tap.count == 2 || tap[2] == 1))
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
    func file(besideTexts: Bool = false) throws -> URL {
        guard besideTexts || texts.isEmpty, inputs.count == 1 else {
            throw ModelError("This package reads one file: give it --inputs FILE.")
        }
        return try Arguments.url(of: inputs[0])
    }

    /// Any pictures, and the one text or an empty one.
    func picturesAndText() throws -> ([Picture], String) {
        guard texts.count <= 1 else { throw ModelError("This package reads one text, not \(texts.count).") }
        return (try inputs.map { try Picture(contentsOf: Arguments.url(of: $0)) }, texts.first ?? "")
    }

    /// From an .npz file with an array for each input, or for one input an .npy file or a file for `read`.
    func values(
        for wanted: [ModelDescription.Input],
        read: (URL, String) throws -> Value = { url, _ in .picture(try Picture(contentsOf: url)) }
    ) throws -> [String: Value] {
        func input(where isMeant: (String) -> Bool, in given: String) throws -> ModelDescription.Input {
            guard let found = wanted.first(where: { isMeant($0.name) }) ?? (wanted.count == 1 ? wanted[0] : nil) else {
                throw ModelError("Name the input of \(given), as in --inputs NAME=FILE: \(wanted.map(\.name)).")
            }
            return found
        }
        var found: [String: Value] = [:]
        for given in inputs {
            let url = try Arguments.url(of: given)
            guard ["npy", "npz"].contains(url.pathExtension.lowercased()) else {
                let name = try input(where: { given.hasPrefix("\($0)=") }, in: given).name
                found[name] = try read(url, name)
                continue
            }
            for (name, array) in try SavedArray.all(in: url) {
                let meant = try input(where: { name.isEmpty ? given.hasPrefix("\($0)=") : $0 == name }, in: given)
                found[meant.name] = try array.value(for: meant)
            }
        }
        return found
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
