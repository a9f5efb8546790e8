"""The Swift that frames a picture as the package records. Apple's filters differ a little from Pillow's."""

from __future__ import annotations

from typing import Any

from mil_lower.workflow.picture import Picture

_QUALITIES = {"nearest": "none", "box": "low", "bilinear": "medium", "hamming": "medium"}


def vision_option(picture: Picture, image: Any) -> str | None:
    """The `VNImageCropAndScaleOption` that does the same, if there is one. `image` is the feature's type."""
    if min(picture.share or [1]) < 1 or picture.filter == "nearest" or _follows_picture(picture, image):
        return None
    return {"crop": ".centerCrop", "stretch": ".scaleFill", "keep": ".scaleFill"}.get(picture.fit)


def framing_function(name: str, picture: Picture, image: Any) -> list[str]:
    across, down = picture.scaled_size((image.width, image.height))
    size = [f"let (width, height) = ({image.width}.0, {image.height}.0)"]
    if _follows_picture(picture, image):
        size, drawn = _own_size(picture, image), "width, height"
    elif picture.fit in ("crop", "pad"):
        size.append(f"let scale = {'max' if picture.fit == 'crop' else 'min'}({across} / w, {down} / h)")
        drawn = "(w * scale).rounded(), (h * scale).rounded()"
    else:
        drawn = "w, h" if picture.fit == "unscaled" else f"{across}.0, {down}.0"
    origin = "x: ((width - across) / 2).rounded(.up), y: ((height - down) / 2).rounded(.down)"
    red, green, blue = (f"{level / 255:.4g}" for level in picture.fill)
    body = [
        "let upright = CIImage(contentsOf: url, options: [.applyOrientationProperty: true])!",
        "let photo = CIContext().createCGImage(upright, from: upright.extent)!",
        *(["let (w, h) = (Double(photo.width), Double(photo.height))"] if len(size) > 1 or drawn == "w, h" else []),
        *size,
        f"let (across, down) = ({drawn})",
        "let context = CGContext(",
        "    data: nil, width: Int(width), height: Int(height), bitsPerComponent: 8, bytesPerRow: 0,",
        "    space: CGColorSpace(name: CGColorSpace.sRGB)!, bitmapInfo: CGImageAlphaInfo.noneSkipLast.rawValue)!",
        f"context.setFillColor(red: {red}, green: {green}, blue: {blue}, alpha: 1)",
        "context.fill(CGRect(x: 0, y: 0, width: width, height: height))",
        f"context.interpolationQuality = .{_QUALITIES.get(picture.filter, 'high')}",
        f"let origin = CGPoint({origin if picture.anchor == 'centre' else 'x: 0, y: height - down'})",
        "context.draw(photo, in: CGRect(origin: origin, size: CGSize(width: across, height: down)))",
        "return context.makeImage()!",
    ]
    return [
        f"// The model needs this: {picture}.",
        f"func {name}(_ url: URL) -> CGImage {{",
        *(f"    {line}" for line in body),
        "}",
    ]


def _follows_picture(picture: Picture, image: Any) -> bool:
    return picture.fit == "keep" and image.WhichOneof("SizeFlexibility") is not None


def _own_size(picture: Picture, image: Any) -> list[str]:
    """As `Picture.input_size`, to within a pixel."""
    ranges, listed = image.imageSizeRange, image.enumeratedSizes.sizes
    widths = sorted({size.width for size in listed}) or [ranges.widthRange.lowerBound, ranges.widthRange.upperBound]
    heights = sorted({size.height for size in listed}) or [ranges.heightRange.lowerBound, ranges.heightRange.upperBound]
    scales = [f"{picture.shortest} / min(w, h)" if picture.shortest else "1", f"{widths[-1]} / w", f"{heights[-1]} / h"]
    scales += [f"{picture.longest} / max(w, h)"] if picture.longest else []
    lines = [f"let scale = min({', '.join(scales)})"]
    for name, side, allowed in (("width", "w * scale", widths), ("height", "h * scale", heights)):
        if listed:
            lines.append(f"let {name} = {list(map(float, allowed))}.min {{ abs($0 - {side}) < abs($1 - {side}) }}!")
        else:
            lines.append(
                f"let {name} = Double(max(Int({side} + 0.001) / {picture.multiple} * {picture.multiple}, {allowed[0]}))"
            )
    return lines
