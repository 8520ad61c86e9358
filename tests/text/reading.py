"""What the tests of the readers share."""

from dlmsteer.tasks.rewrite.passages import Splitter, shown
from dlmsteer.text.formats import structure


def read(text, format=None):
    return [shown(each.pieces) for each in Splitter(format=format).passages(text)]


def markup(text, format="markdown"):
    return [item for _, item in structure(text, format)]


def rest(text, format):
    splitter = Splitter(format=format)
    return splitter.rest(text, splitter.passages(text))


def unread(text, format=None):
    return [text[start:end] for start, end in rest(text, format).unread]


def asides(text, format=None):
    return [text[start:end] for start, end in rest(text, format).asides]
