#if canImport(CoreML)
import AVFoundation
import Foundation

/// The average of a file's channels, at `rate` Hz, or for 0 at the file's own.
public func readAudio(_ url: URL, rate: Int) throws -> [Float] {
    try read(url, rate: rate) { [averaged($0)] }.first ?? []
}

/// The same for each channel by itself.
public func readChannels(_ url: URL, rate: Int) throws -> [[Float]] { try read(url, rate: rate) { $0 } }

private func read(_ url: URL, rate: Int, mix: ([[Float]]) -> [[Float]]) throws -> [[Float]] {
    let file = try AVAudioFile(forReading: url, commonFormat: .pcmFormatFloat32, interleaved: false)
    let block = try makeBuffer(file.processingFormat, frames: 65536)
    var found = mix(Array(repeating: [], count: Int(file.processingFormat.channelCount)))
    while file.framePosition < file.length {
        try file.read(into: block)
        if block.frameLength == 0 {
            break
        }
        for (channel, samples) in mix(channels(of: block)).enumerated() {
            found[channel] += samples
        }
    }
    let recorded = file.processingFormat.sampleRate
    if recorded == Double(rate) || rate == 0 {
        return found
    }
    return try found.map { $0.isEmpty ? $0 : try resample($0, from: recorded, to: Double(rate)) }
}

private func resample(_ samples: [Float], from recorded: Double, to rate: Double) throws -> [Float] {
    guard let given = AVAudioFormat(standardFormatWithSampleRate: recorded, channels: 1),
        let wanted = AVAudioFormat(standardFormatWithSampleRate: rate, channels: 1),
        let converter = AVAudioConverter(from: given, to: wanted)
    else {
        throw ModelError("Audio at \(recorded) Hz cannot be resampled.")
    }
    let whole = try makeBuffer(given, frames: samples.count)
    whole.floatChannelData?[0].update(from: samples, count: samples.count)
    whole.frameLength = AVAudioFrameCount(samples.count)
    // The converter goes on reading the buffer after the block has returned it.
    defer { withExtendedLifetime(whole) {} }
    let feed = Feed(whole)
    let block = try makeBuffer(wanted, frames: 65536)
    var resampled: [Float] = []
    while true {
        var failure: NSError?
        block.frameLength = 0
        let status = converter.convert(to: block, error: &failure) { _, supply in
            let next = feed.take()
            supply.pointee = next == nil ? .endOfStream : .haveData
            return next
        }
        if status == .error {
            throw ModelError(failure?.localizedDescription ?? "The audio cannot be resampled.")
        }
        resampled += channels(of: block).first ?? []
        if status == .endOfStream || block.frameLength == 0 {
            return resampled
        }
    }
}

/// Hands a buffer to the converter once. The converter calls for it before `convert` returns.
private final class Feed: @unchecked Sendable {
    private var buffer: AVAudioPCMBuffer?

    init(_ buffer: AVAudioPCMBuffer) {
        self.buffer = buffer
    }

    func take() -> AVAudioPCMBuffer? {
        let taken = buffer
        buffer = nil
        return taken
    }
}

private func makeBuffer(_ format: AVAudioFormat, frames: Int) throws -> AVAudioPCMBuffer {
    guard let capacity = AVAudioFrameCount(exactly: frames),
        let buffer = AVAudioPCMBuffer(pcmFormat: format, frameCapacity: capacity)
    else {
        throw ModelError("The recording is too long.")
    }
    return buffer
}

private func channels(of buffer: AVAudioPCMBuffer) -> [[Float]] {
    guard let data = buffer.floatChannelData else {
        return []
    }
    return (0..<Int(buffer.format.channelCount)).map {
        Array(UnsafeBufferPointer(start: data[$0], count: Int(buffer.frameLength)))
    }
}
#endif
