"""HTML as a tree. Our markup closes every element, so a strict XML parser reads it, and fails on a stray `<`."""

import re
from xml.etree import ElementTree

HOSTILE = "\"'></title></style><script>document.title='run'</script><img src=x onerror=\"document.title='run'\">&lt;"


def parse(html):
    return ElementTree.fromstring(re.sub(r"^<!doctype html>", "", html))


def text(element):
    return "".join(element.itertext())


def rows(table):
    return [[text(cell) for cell in row] for row in table.iter("tr")]


def having(element, name):
    return [each for each in element.iter() if name in each.get("class", "").split()]
