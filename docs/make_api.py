"""Write docs/api.md from the docstrings. Run: python -m docs.make_api"""

import inspect
import re
import textwrap
from pathlib import Path

import fastopt
from fastopt.core import docstrings

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API

This page is made from the docstrings by `python -m docs.make_api`, so `help(fastopt.Lamb)` shows the same text. It
lists the whole public interface; fastopt's submodules are internal. Every class is a `torch.optim.Optimizer`, and has
that class's other methods too.

In the formulas, θ is one parameter tensor, g is its gradient and t is the number of the step. An argument or a method
that several classes share is explained where it first appears."""


def in_reading_order():
    """By family, then the simpler classes first, and then as their files have them."""
    families = ["first_order", "trainer", "timm_registry", "matrix", "multi_task", "torchsso"]
    exported = [getattr(fastopt, name) for name in fastopt.__all__]

    def place(each):
        return (
            families.index(each.__module__.split(".")[1]),
            not inspect.isclass(each),
            len(getattr(each, "__mro__", ())),
            each.__module__,
            inspect.getsourcelines(each)[1],
        )

    return sorted(exported, key=place)


def link(name):
    return f"[{name}](#{name.lower()})"


def signature(name, target):
    whole = inspect.signature(target)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    return fenced("text", textwrap.fill(f"{name}{inspect.Signature(bare)}", 110, subsequent_indent="    "))


def fenced(language, text):
    return f"```{language}\n{text}\n```"


class Page:
    def __init__(self):
        self.blocks, self._first_owners = [INTRODUCTION], {}

    def add(self, target):
        name = target.__name__
        self.blocks += [f"## {name}", *self._described(name, name, target)]
        methods = dict(docstrings.public_methods(target)) if inspect.isclass(target) else {}
        new, references = self._split(name, "Methods", {key: method.__doc__ for key, method in methods.items()})
        self.blocks += references
        for key in new:
            self.blocks += [f"### {name}.{key}", *self._described(name, key, methods[key])]

    def _described(self, owner, name, target):
        yield signature(name, target)
        for title, body in docstrings.sections(target).items():
            if title in docstrings.LISTS:
                label, meanings = title.replace("Args", "Arguments"), docstrings.entries(body)
                new, references = self._split(owner, label, meanings) if name == owner else (meanings, [])
                rows = [f"| `{key}` | {meanings[key]} |" for key in new]
                yield from ["\n".join([f"| {label[:-1].lower()} | meaning |", "| --- | --- |", *rows])] * bool(rows)
                yield from references
            elif title in ("Formula", "Example"):
                yield fenced("pycon" if title == "Example" else "text", body)
            elif title == "Paper":
                for citation, address in re.findall(r"(.+?)\s(https://\S+)\s*", body, re.DOTALL):
                    yield f"Paper: [{' '.join(citation.split()).removesuffix('.')}]({address})."
            else:
                yield f"{title}: {body}" if title else body

    def _split(self, owner, label, texts):
        """The names that are explained here, and sentences that say where the others were."""
        by_owner = {}
        for name, text in texts.items():
            by_owner.setdefault(self._first_owners.setdefault((name, text), owner), []).append(name)
        new = by_owner.pop(owner, [])
        return new, [f"{label} as for {link(first)}: `{'`, `'.join(names)}`." for first, names in by_owner.items()]


def text():
    page, exported = Page(), in_reading_order()
    page.blocks.append(" · ".join(link(each.__name__) for each in exported))
    for each in exported:
        page.add(each)
    return "\n\n".join(page.blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
