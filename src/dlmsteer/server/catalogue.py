"""The attributes that a server offers. Clients choose by name, and a name never reaches the disk or the Hub."""

from collections.abc import Mapping, Sequence

from dlmsteer import Attribute, InputError, Model, Steering, load_attribute
from dlmsteer.defaults import BUILTINS
from dlmsteer.names import choose, fold
from dlmsteer.options.specs import parse_spec


class Catalogue:
    def __init__(self, attributes: Mapping[str, Attribute], *, allow_toxic: bool = False) -> None:
        self.attributes, self.allow_toxic = dict(attributes), allow_toxic

    @classmethod
    def load(cls, named: Sequence[str], model: Model, *, allow_toxic: bool = False) -> "Catalogue":
        """Each of `named` is NAME=FILE or a built-in's name. With none, all built-ins are offered."""
        attributes: dict[str, Attribute] = {}
        for item in named or BUILTINS:
            name, _, file = (part.strip() for part in item.partition("="))
            if not (name and (file or fold(name) in BUILTINS)):
                raise InputError(f"Cannot read --attribute {item!r}. Write NAME=FILE, or a built-in's name.")
            if fold(name) in map(fold, attributes):
                raise InputError(f"Two attributes are called {name!r}. Rename one.")
            attributes[name] = attribute = load_attribute(file or name, model)
            check_fits(attribute, model)
        return cls(attributes, allow_toxic=allow_toxic)

    def __getitem__(self, name: str) -> Attribute:
        return self.attributes[choose(name, self.attributes, "attribute")]

    def classes(self, attribute: Attribute) -> list[str]:
        return [label for label in attribute.classes if self.allow_toxic or fold(label) != "toxic"]

    def steering(self, texts: Sequence[str]) -> tuple[Steering, ...]:
        specs = [parse_spec(text, paths=False) for text in dict.fromkeys(texts)]
        return tuple(self.permitted(self[spec.name], spec.applied(self[spec.name][spec.label])) for spec in specs)

    def permitted(self, attribute: Attribute, steering: Steering) -> Steering:
        # To steer away from the other classes is to steer toward the toxic one.
        toward_toxic = "toxic" in map(fold, attribute.classes) and (fold(steering.label) == "toxic") != steering.away
        if toward_toxic and not self.allow_toxic:
            raise InputError("This server does not steer toward toxic text. Its operator can pass --allow-toxic.")
        return steering


def check_fits(attribute: Attribute, model: Model) -> None:
    """Refuse an attribute that was made for another model."""
    model.generate([], steer=attribute[attribute.classes[0]])
