// swift-tools-version: 6.0

// The library by itself, for its tests. `mil-lower inspect --swift DIR` copies its sources into a model's own package.

import PackageDescription

let package = Package(
    name: "MilLower",
    platforms: [.iOS(.v16), .macOS(.v13)],
    targets: [
        .target(name: "MilLower"),
        .testTarget(name: "MilLowerTests", dependencies: ["MilLower"], resources: [.copy("counter.json")]),
    ]
)
