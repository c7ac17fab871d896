"""HTML and SVG as element trees, in which a name from a bag can only ever be text."""

from xml.etree.ElementTree import Element


def tag(name: str, *children: Element | str | int, **attributes: object) -> Element:
    """`class_` stands for `class`, and other underscores for hyphens."""
    element = Element(
        name,
        {
            key.rstrip("_").replace("_", "-"): f"{value:.6g}" if isinstance(value, float) else str(value)
            for key, value in attributes.items()
        },
    )
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + str(child)
        else:
            element.text = (element.text or "") + str(child)
    return element
