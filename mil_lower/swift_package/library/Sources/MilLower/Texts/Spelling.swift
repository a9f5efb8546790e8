import Foundation

/// How a vocabulary spells a text. swift-transformers does not tell where a token came from, so that is found by
/// matching the tokens' letters with the text's.
struct Spelling: Decodable, Sendable {
    /// Each character of a token stands for a byte.
    let isByteLevel: Bool
    /// Of a token that continues a word, such as BERT's ##.
    let prefix: String?
    /// Of a token that ends a word.
    let suffix: String?
    /// The token for what the vocabulary cannot spell.
    let unknown: Int?
    /// A token's place includes the space before its word.
    let takesSpace: Bool

    /// A part of a character, in the form that is left whatever a tokenizer has made of its case and its accents.
    private struct Letter {
        let scalar: Unicode.Scalar
        /// The scalars of the text, or the tokens, that it belongs to.
        let owners: ClosedRange<Int>

        static func all(of scalar: Unicode.Scalar, owners: ClosedRange<Int>) -> [Letter] {
            let plain = scalar.isASCII ? String(scalar) : String(scalar).decomposedStringWithCompatibilityMapping
            return plain.lowercased().unicodeScalars.map { Letter(scalar: $0.isSpace ? " " : $0, owners: owners) }
        }
    }

    /// Gives each token its word, its start and its end.
    func locate(_ tokens: [Token], spelled spellings: [String], in text: String) -> [Token] {
        let scalars = Array(text.unicodeScalars)
        let written = scalars.indices.flatMap { Letter.all(of: scalars[$0], owners: $0...$0) }
        let pieces = zip(tokens, spellings).map { $0.id == unknown ? [] : bytes(of: $1) }
        let isBlank = pieces.map { String(decoding: $0, as: UTF8.self).unicodeScalars.allSatisfy(\.isSpace) }
        var places = [Range<Int>?](repeating: nil, count: tokens.count)
        for (letter, source) in matches(letters(of: pieces), written) where takesSpace || letter.scalar != " " {
            let at = source.owners.lowerBound
            for token in letter.owners where !isBlank[token] {
                places[token] = (places[token]?.lowerBound ?? at)..<at + 1
            }
        }
        placeUnknown(tokens.indices.filter { tokens[$0].id == unknown }, among: &places, in: scalars)

        var (located, end, word) = (tokens, 0, -1)
        for index in tokens.indices {
            // What is left is a space, which lies after the token before it.
            let next = places[index...].lazy.compactMap { $0 }.first?.lowerBound ?? scalars.count
            let after = min(end + pieces[index].count, max(next, end))
            let place = places[index] ?? (takesSpace || pieces[index].first != 32 ? end : after)..<after
            word += index == 0 || startsWord(spellings[index - 1...index], place.lowerBound, end, scalars) ? 1 : 0
            (located[index].word, located[index].start, located[index].end) = (word, place.lowerBound, place.upperBound)
            end = place.upperBound
        }
        return located
    }

    private func bytes(of spelling: String) -> [UInt8] {
        if isByteLevel { return spelling.unicodeScalars.flatMap { Spelling.bytes[$0].map { [$0] } ?? Array($0.utf8) } }
        if spelling.hasPrefix("<0x"), let byte = UInt8(spelling.dropFirst(3).dropLast(), radix: 16) { return [byte] }
        var bytes = Array(spelling.unicodeScalars.flatMap { ($0 == "▁" ? " " : $0).utf8 })
        if let prefix {
            bytes = bytes.starts(with: prefix.utf8) ? Array(bytes.dropFirst(prefix.utf8.count)) : [32] + bytes
        }
        if let suffix, spelling.hasSuffix(suffix) { bytes.removeLast(suffix.utf8.count) }
        return bytes
    }

    /// The bytes of one character may lie in several tokens.
    private func letters(of pieces: [[UInt8]]) -> [Letter] {
        let owners = pieces.indices.flatMap { repeatElement($0, count: pieces[$0].count) }
        var at = 0
        return String(decoding: pieces.joined(), as: UTF8.self).unicodeScalars.flatMap { scalar in
            let first = min(at, owners.count - 1)
            at += scalar.utf8.count
            return Letter.all(of: scalar, owners: owners[first]...owners[min(at, owners.count) - 1])
        }
    }

    /// The most pairs of equal letters that keep the order of both.
    private func matches(_ spelled: [Letter], _ written: [Letter]) -> [(Letter, Letter)] {
        var (ones, others) = (spelled.map(Optional.some), written.map(Optional.some))
        for change in written.map(\.scalar).difference(from: spelled.map(\.scalar)) {
            switch change {
            case .remove(let offset, _, _): ones[offset] = nil
            case .insert(let offset, _, _): others[offset] = nil
            }
        }
        return Array(zip(ones.compactMap { $0 }, others.compactMap { $0 }))
    }

    /// Unknown tokens share the text that their neighbours leave: a word each if that works out, or else a character.
    private func placeUnknown(_ unknown: [Int], among places: inout [Range<Int>?], in scalars: [Unicode.Scalar]) {
        for first in unknown where places[first] == nil {
            let next = places[first...].firstIndex { $0 != nil } ?? places.count
            let start = places[..<first].last { $0 != nil }??.upperBound ?? 0
            let end = max(next < places.count ? places[next]?.lowerBound ?? 0 : scalars.count, start)
            let (run, words) = (
                unknown.filter { (first..<next).contains($0) }, (start..<end).split { scalars[$0].isSpace }
            )
            let visible = words.joined().filter { !scalars[$0].properties.isDefaultIgnorableCodePoint }
            let parts = words.count >= run.count ? words : visible.map { $0..<$0 + 1 }
            for (token, part) in zip(run, parts) { places[token] = part }
            // With no text left, it is a part of the character before it, as the slash is of ½.
            if parts.isEmpty && start > 0 { places[first] = start - 1..<start }
        }
    }

    private func startsWord(_ two: ArraySlice<String>, _ start: Int, _ before: Int, _ scalars: [Unicode.Scalar]) -> Bool
    {
        let (previous, spelling) = (two[two.startIndex], two[two.startIndex + 1])
        if let prefix { return !spelling.utf8.starts(with: prefix.utf8) }
        if let suffix { return previous.hasSuffix(suffix) }
        guard isByteLevel else { return spelling.unicodeScalars.first == "▁" }
        // Byte-level tokenizers split at a space, and between letters, digits and other signs.
        func kind(_ scalar: Unicode.Scalar) -> Int {
            scalar.isSpace ? 0 : scalar.properties.isAlphabetic ? 1 : scalar.properties.numericType == nil ? 2 : 3
        }
        if spelling.hasPrefix("Ġ") { return true }
        guard previous != "Ġ", start >= before, before > 0, start < scalars.count else { return false }
        return start > before || kind(scalars[start]) != kind(scalars[before - 1])
    }

    /// GPT-2's table: a byte that can be printed stands for itself, and the others follow from 256.
    static let bytes: [Unicode.Scalar: UInt8] = {
        let hidden = [UInt8](0...32) + [UInt8](127...160) + [173]
        return (0...255).reduce(into: [:]) { table, byte in
            table[Unicode.Scalar(hidden.firstIndex(of: byte).map { 256 + $0 } ?? Int(byte))!] = byte
        }
    }()
}

extension Unicode.Scalar {
    fileprivate var isSpace: Bool { properties.isWhitespace }
}
