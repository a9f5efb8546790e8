import Testing

@testable import MilLower

#if !(os(macOS) && arch(x86_64))  // Which lacks Float16, and is why the library does without it.
@Test func everyHalfIsReadAndRoundedAsFloat16Is() {
    for bits in UInt16.min...UInt16.max where !Float16(bitPattern: bits).isNaN {
        let half = Float16(bitPattern: bits)
        let between = (Float(half) + Float(half.nextUp)) / 2
        #expect(float(ofHalf: bits) == Float(half))
        for value in [Float(half), between, between.nextUp, between.nextDown] where !value.isNaN {
            #expect(halfBits(value) == Float16(value).bitPattern)
        }
    }
    #expect(float(ofHalf: halfBits(.nan)).isNaN)
}
#endif

@Test func paddedAndTransposedElementsAreCopiedInOrder() {
    let memory: [Int32] = [1, 2, 3, 0, 4, 5, 6, 0]
    func read(shape: [Int], strides: [Int]) -> [Int] {
        memory.withUnsafeBytes { Tensor(copying: $0.baseAddress!, of: .int32, shape: shape, strides: strides) }.integers
    }
    #expect(read(shape: [1, 2, 3], strides: [8, 4, 1]) == [1, 2, 3, 4, 5, 6])
    #expect(read(shape: [3, 2], strides: [1, 4]) == [1, 4, 2, 5, 3, 6])
}

@Test func aPixelBufferIsBlueFirstAndItsRowsArePadded() throws {
    let picture = try Picture(width: 1, height: 2, pixels: [1, 2, 3, 4, 5, 6])
    var buffer = [UInt8](repeating: 0, count: 12)
    buffer.withUnsafeMutableBytes { picture.write(to: $0.baseAddress!, bytesPerRow: 6) }
    #expect(buffer == [3, 2, 1, 255, 255, 255, 6, 5, 4, 255, 255, 255])
    let read = try buffer.withUnsafeBytes {
        try Picture(rows: $0.baseAddress!, bytesPerRow: 6, width: 1, height: 2, isGrey: false)
    }
    #expect(read == picture)
}
