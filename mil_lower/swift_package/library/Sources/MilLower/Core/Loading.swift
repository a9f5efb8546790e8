import Foundation

/// The functions of a package that stay loaded. Each holds its own copy of the weights, so there are at most two
/// (rule N29).
struct LoadedFunctions<Loaded> {
    /// The one that was used last comes last.
    private(set) var loaded: [(name: String, function: Loaded)] = []

    mutating func function(_ name: String, load: () throws -> Loaded) rethrows -> Loaded {
        if let index = loaded.firstIndex(where: { $0.name == name }) {
            loaded.append(loaded.remove(at: index))
        } else {
            loaded.removeFirst(max(loaded.count - 1, 0))  // First, so that there are never three.
            loaded.append((name, try load()))
        }
        return loaded[loaded.count - 1].function
    }
}

/// The compute units of all of a model's packages. Once one fails to load, any `fallback` takes their place.
final class UnitChoice<Units: Equatable> {
    private var (current, fallback): (Units, Units?)

    init(_ units: Units, fallback: Units?) { (current, self.fallback) = (units, fallback) }

    func load<Loaded>(_ attempt: (Units) throws -> Loaded) throws -> Loaded {
        do {
            return try attempt(current)
        } catch {
            guard let fallback, fallback != current else { throw error }
            NSLog("The model failed to load, so it is loaded without the Neural Engine.")
            current = fallback
            return try attempt(fallback)
        }
    }
}

/// A part in `folder`: as Xcode compiled it, or else as it was written.
func location(of part: ModelDescription.Part, in folder: URL) throws -> URL {
    let places = ["mlmodelc", "mlpackage"].map { folder.appendingPathComponent("\(part.name).\($0)") }
    guard let found = places.first(where: { FileManager.default.fileExists(atPath: $0.path) }) else {
        throw ModelError("The model is in parts, and \(folder.path) is not a folder that has \(part.name).")
    }
    return found
}

/// Compiled copies of packages, which are kept from launch to launch. Each package has a folder with one copy.
struct CompiledCopies {
    var root = FileManager.default.urls(for: .cachesDirectory, in: .userDomainMask)[0].appendingPathComponent(
        "mil-lower")

    private let sourceFile = "source.txt"

    /// `compile` returns a temporary copy. It is called only if the package or the system has changed.
    func copy(of package: URL, compile: (URL) async throws -> URL) async throws -> URL {
        let (files, source) = (FileManager.default, package.resolvingSymlinksInPath())
        let folder = root.appendingPathComponent(digest(of: source.path))
        let copy = folder.appendingPathComponent("\(try stamp(of: source)).mlmodelc", isDirectory: true)
        if !files.fileExists(atPath: copy.path) {
            let compiled = try await compile(source)
            defer { try? files.removeItem(at: compiled) }
            try files.createDirectory(at: folder, withIntermediateDirectories: true)
            try Data(source.path.utf8).write(to: folder.appendingPathComponent(sourceFile), options: .atomic)
            // A move between volumes is a copy, which must not be seen half done.
            let arriving = folder.appendingPathComponent(UUID().uuidString)
            try files.moveItem(at: compiled, to: arriving)
            defer { try? files.removeItem(at: arriving) }
            do {
                try files.moveItem(at: arriving, to: copy)
            } catch  where files.fileExists(atPath: copy.path) {
                // Another load has finished first.
            }
        }
        removeStale(beside: copy)
        return copy
    }

    private func stamp(of package: URL) throws -> String {
        var lines = [package.path, ProcessInfo.processInfo.operatingSystemVersionString]
        for path in try FileManager.default.subpathsOfDirectory(atPath: package.path).sorted() {
            let facts = try FileManager.default.attributesOfItem(atPath: package.appendingPathComponent(path).path)
            let changed = (facts[.modificationDate] as? Date)?.timeIntervalSince1970 ?? 0
            lines.append("\(path) \(facts[.size] ?? 0) \(changed)")
        }
        return digest(of: lines.joined(separator: "\n"))
    }

    /// Earlier copies of this package, and all copies of packages that are gone.
    private func removeStale(beside copy: URL) {
        func contents(_ folder: URL) -> [URL] {
            (try? FileManager.default.contentsOfDirectory(at: folder, includingPropertiesForKeys: nil)) ?? []
        }
        let earlier = contents(copy.deletingLastPathComponent()).filter {
            $0.pathExtension == "mlmodelc" && $0.lastPathComponent != copy.lastPathComponent
        }
        let orphans = contents(root).filter {
            let source = try? String(contentsOf: $0.appendingPathComponent(sourceFile), encoding: .utf8)
            return source.map { !FileManager.default.fileExists(atPath: $0) } ?? false
        }
        for stale in earlier + orphans { try? FileManager.default.removeItem(at: stale) }
    }
}
