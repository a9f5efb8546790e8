import Foundation
import Testing

@testable import MilLower

@Test func theTwoFunctionsThatWereUsedLastStayLoaded() {
    final class Loaded {}
    struct Seen { weak var function: Loaded? }
    var (functions, seen, loads) = (LoadedFunctions<Loaded>(), [Seen](), [String]())
    for name in ["a", "b", "a", "c", "a", "b"] {
        _ = functions.function(name) {
            #expect(seen.compactMap(\.function).count < 2)
            let made = Loaded()
            seen.append(Seen(function: made))
            loads.append(name)
            return made
        }
    }
    #expect(loads == ["a", "b", "c", "b"])
}

@Test func onlyTheDefaultUnitsFallBackAndOnlyOnce() throws {
    var tried: [String] = []
    func attempt(_ units: String) throws -> String {
        tried.append(units)
        guard units == "gpu" else { throw ModelError("It does not load.") }
        return units
    }
    let usual = UnitChoice("engine", fallback: "gpu")
    #expect(try [usual.load(attempt), usual.load(attempt)] == ["gpu", "gpu"])
    #expect(throws: ModelError.self) { try UnitChoice("engine", fallback: nil).load(attempt) }
    #expect(tried == ["engine", "gpu", "gpu", "engine"])
}

@Test func aPackageIsCompiledOnceAndStaleCopiesAreRemoved() async throws {
    let files = FileManager.default
    let scratch = files.temporaryDirectory.appendingPathComponent(UUID().uuidString)
    defer { try? files.removeItem(at: scratch) }
    var compiles = 0
    func save(_ name: String, _ text: String) throws {
        try files.createDirectory(at: scratch.appendingPathComponent(name), withIntermediateDirectories: true)
        try Data(text.utf8).write(to: scratch.appendingPathComponent("\(name)/weights"))
    }
    func load(_ name: String) async throws -> URL {
        let copies = CompiledCopies(root: scratch.appendingPathComponent("cache"))
        return try await copies.copy(of: scratch.appendingPathComponent(name)) {
            compiles += 1
            try files.copyItem(at: $0, to: scratch.appendingPathComponent("compiled"))
            return scratch.appendingPathComponent("compiled")
        }
    }

    try save("a", "old")
    try save("b", "other")
    let (old, other) = (try await load("a"), try await load("b"))
    #expect(try await load("a") == old)
    #expect(compiles == 2)

    try save("a", "newer")
    let new = try await load("a")
    #expect(try String(contentsOf: new.appendingPathComponent("weights"), encoding: .utf8) == "newer")
    #expect([old, other].map { files.fileExists(atPath: $0.path) } == [false, true])

    try files.removeItem(at: scratch.appendingPathComponent("b"))
    _ = try await load("a")
    #expect(!files.fileExists(atPath: other.path))
    #expect(compiles == 3)
}
