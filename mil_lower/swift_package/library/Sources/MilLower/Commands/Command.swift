import Foundation

/// The commands that show a Swift package's use.
public enum Command {
    /// Prints the answer of `mil-lower run --json` for the same arguments.
    public static func predict(with tasks: [any BundledTask.Type]) async {
        await reportingErrors {
            let arguments = try Arguments(Array(CommandLine.arguments.dropFirst()))
            let named = tasks.first { $0.models.contains { $0.function == arguments.function } }
            if let function = arguments.function, named == nil {
                let first = tasks[0].bundledDescription()
                guard (first.calls + (first.generate?.functions.map(\.name) ?? [])).contains(function) else {
                    throw ModelError("No model of this package starts with the function '\(function)'.")
                }
            }
            let task = try await (named ?? tasks[0]).load(
                from: URL(fileURLWithPath: arguments.package), computeUnits: arguments.computeUnits,
                function: named == nil ? nil : arguments.function)
            let encoder = JSONEncoder()
            encoder.keyEncodingStrategy = .convertToSnakeCase
            encoder.outputFormatting = [.sortedKeys, .withoutEscapingSlashes]
            encoder.nonConformingFloatEncodingStrategy = .convertToString(
                positiveInfinity: "inf", negativeInfinity: "-inf", nan: "nan")
            FileHandle.standardOutput.write(try encoder.encode(await task.answer(to: arguments)) + [0x0A])
        }
    }

    /// Prints a model's text as it comes.
    public static func generate(with kind: any BundledTask.Type) async {
        await reportingErrors {
            let given = CommandLine.arguments.dropFirst()
            var words = given.filter { $0 != "--cpu" && $0 != "--chat" }
            var function: String?
            if let at = words.dropLast().firstIndex(of: "--function") {
                function = words[at + 1]
                words.removeSubrange(at...at + 1)
            }
            guard words.count == 2 else {
                throw ModelError("usage: generate [--cpu] [--chat] [--function NAME] MODEL PROMPT|AUDIO")
            }
            let task: any ModelTask = try await kind.load(
                from: URL(fileURLWithPath: words[0]), computeUnits: given.contains("--cpu") ? .cpuOnly : nil,
                function: function)
            func show(_ piece: String) { FileHandle.standardOutput.write(Data(piece.utf8)) }
            if let model = task as? LanguageModel {
                let pieces =
                    given.contains("--chat")
                    ? model.stream(chat: [ChatMessage(.user, words[1])]) : model.stream(words[1])
                for try await piece in pieces { show(piece) }
            } else if let model = task as? TextToTextModel {
                for try await piece in model.stream(words[1]) { show(piece) }
            } else if let model = task as? SpeechModel {
                let samples = try readAudio(
                    URL(fileURLWithPath: words[1]), rate: SpeechModel.Facts(model.model.description).recording.rate)
                for try await segment in model.stream(samples) { show(segment.text) }
            }
            show("\n")
        }
    }

    private static func reportingErrors(_ work: () async throws -> Void) async {
        do {
            try await work()
        } catch {
            FileHandle.standardError.write(Data("error: \(error.localizedDescription)\n".utf8))
            exit(2)
        }
    }
}
