#if canImport(CoreML)
import CoreGraphics
import Foundation
import ImageIO

extension Picture {
    /// A picture file, upright, and on white where it is transparent.
    public init(contentsOf url: URL) throws {
        // With no limit on its size, the thumbnail is the whole picture, turned as its metadata says.
        let options = [
            kCGImageSourceCreateThumbnailFromImageAlways: true, kCGImageSourceCreateThumbnailWithTransform: true,
        ]
        guard let source = CGImageSourceCreateWithURL(url as CFURL, nil),
            let image = CGImageSourceCreateThumbnailAtIndex(
                source, CGImageSourceGetPrimaryImageIndex(source), options as CFDictionary)
        else { throw ModelError("\(url.path) is not a picture.") }
        try self.init(image)
    }

    /// In sRGB, and on white where it is transparent.
    public init(_ image: CGImage) throws {
        let layout = CGImageAlphaInfo.noneSkipFirst.rawValue | CGBitmapInfo.byteOrder32Little.rawValue
        guard let space = CGColorSpace(name: CGColorSpace.sRGB),
            let context = CGContext(
                data: nil, width: image.width, height: image.height, bitsPerComponent: 8, bytesPerRow: 0, space: space,
                bitmapInfo: layout), let rows = context.data
        else { throw ModelError("There is no memory for the picture.") }
        let whole = CGRect(x: 0, y: 0, width: image.width, height: image.height)
        context.setFillColor(gray: 1, alpha: 1)
        context.fill(whole)
        context.draw(image, in: whole)
        self = try withExtendedLifetime(context) {
            try Picture(
                rows: rows, bytesPerRow: context.bytesPerRow, width: image.width, height: image.height, isGrey: false)
        }
    }
}
#endif
