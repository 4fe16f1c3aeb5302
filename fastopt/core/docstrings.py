"""Completing docstrings, so that `help()` explains every argument and the source explains each only once.

A docstring is some text and then sections, such as "Args:". What it leaves out comes from the class or method that it
overrides, and the meaning of an argument comes last from `_MEANINGS`. A constructor's `**options` are
spelled out in its signature, as the keywords of the bases that it passes them on to.
"""

import inspect
import re
import textwrap
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

TEXT, LISTS = "", ("Args", "Attributes")
_TITLES = ("Formula", *LISTS, "Returns", "Example", "Paper")
_Class = TypeVar("_Class", bound=type)
_Method = TypeVar("_Method")

# Of the arguments that several classes or methods share. A docstring may give its own instead.
_MEANINGS = {
    "params": "The parameters to train, or dicts that each have the `params` and the settings of one group.",
    "lr": "The learning rate, as a number or a tensor of one element.",
    "betas": "β₁ and β₂, the shares of their old values that the running averages m of g and v of g² keep at a step.",
    "eps": "ε, which is added to the root of v so that nothing is divided by zero.",
    "weight_decay": "λ, the strength of the pull of the weights toward zero.",
    "cautious_wd": (
        "Whether an element decays only where the step also moves it toward zero. If on, it is a key of each group."
    ),
    "output_layers": (
        "Names or classes of the model's output layers, in place of those that are found. `()` says that it has none."
    ),
    "split": "Whether the parts of a fused projection, such as Q, K and V, take Muon's step as separate matrices.",
    "maximize": "Whether to climb the gradient, and so maximize the loss.",
    "foreach": "Has no effect. It is accepted so that existing calls work.",
    "capturable": "Has no effect, since a CUDA graph can capture any first-order step.",
    "differentiable": "Must be false, since the step works in place.",
    "compensate": (
        "Whether each 16-bit weight keeps what rounding drops from it, at 2 bytes an element, so that small updates "
        'are not lost. The first-order classes also take `"stochastic"`, which rounds at random and needs no memory.'
    ),
    "skip_layers": "Names or classes of modules that get no curvature, nor do the modules inside them.",
    "curvature_interval": "With the value n, the curvature is measured on updates 1, 1 + n, 1 + 2n and so on.",
    "inverse_interval": "With the value n, the curvature is inverted on updates 1, 1 + n, 1 + 2n and so on.",
    "process_group": (
        "The ranks that train the same model on different data. `None` is the default group, if there is one, and "
        "`False` is this rank alone."
    ),
    "num_tasks": "The number of tasks, from 1 to 64, or a list of their names.",
    "scaler": "A `GradScaler`, for float16 training. `backward` then scales the losses itself.",
    "closure": "A function that runs the forward and backward passes. It is called first, with gradients enabled.",
    "set_to_none": "Whether to drop each `.grad`, which frees its memory, instead of filling it with zeros.",
    "param_group": "A dict with the `params` of the new group, and any settings that differ from the optimizer's.",
    "losses": (
        "A sequence or a 1-D tensor with a scalar loss for each task, or a mapping from the names or indices of some "
        "tasks to their losses. `None` stands for a task without a loss."
    ),
    "retain_graph": "Whether to keep the graph after the last task's backward pass.",
}


def documented(cls: _Class) -> _Class:
    """Complete the docstrings of a public class and of its public methods."""
    return _with_help_from(_lineage(cls), cls)


def documented_like(part: type) -> Callable[[_Class], _Class]:
    """Do as `documented` does, for a class that has the methods of one of its parts without inheriting them."""
    return lambda cls: _with_help_from(_lineage(cls) + _lineage(part), cls)


def documented_as(original: Any) -> Callable[[_Method], _Method]:
    """Give a method the docstring of one that does the same."""

    def decorate(method: _Method) -> _Method:
        method.__doc__ = original.__doc__
        return method

    return decorate


def public_methods(cls: type) -> Iterator[tuple[str, Any]]:
    """The class's public methods, without those that it has from `torch.optim.Optimizer`."""
    for name in sorted({name for base in _lineage(cls) for name in vars(base)}):
        if not name.startswith("_") and inspect.isroutine(method := getattr(cls, name)):
            yield name, method


def sections(target: Any) -> dict[str, str]:
    text, *rest = re.split(rf"^({'|'.join(_TITLES)}):\n", inspect.cleandoc(target.__doc__ or ""), flags=re.MULTILINE)
    found = zip([TEXT, *rest[::2]], [text, *rest[1::2]])
    return {title: textwrap.dedent(body).strip() for title, body in found if body}


def entries(section: str) -> dict[str, str]:
    """Each name in a list, with its meaning on one line."""
    return {name: " ".join(text.split()) for name, text in re.findall(r"^(\w+): (.*(?:\n .*)*)", section, re.MULTILINE)}


def _lineage(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]


def _with_help_from(lineage: list[type], cls: _Class) -> _Class:
    _spell_out_options([vars(base)["__init__"] for base in lineage if "__init__" in vars(base)])
    _complete(lineage, inspect.signature(cls).parameters)
    for name, method in public_methods(cls):
        versions = [vars(base)[name] for base in lineage if name in vars(base)]
        _complete([getattr(each, "__func__", each) for each in versions], inspect.signature(method).parameters)
    return cls


def _spell_out_options(constructors: Sequence[Any]) -> None:
    """Put what the later ones take in the place of the first one's `*arguments` and `**options`."""
    if not constructors:
        return
    found: dict[str, inspect.Parameter] = {}
    passes_arguments = True
    for constructor in constructors:
        parameters = inspect.signature(constructor).parameters
        for name, each in parameters.items():
            if each.kind == each.KEYWORD_ONLY or (passes_arguments and each.kind == each.POSITIONAL_OR_KEYWORD):
                found.setdefault(name, each)
        passes_arguments = "arguments" in parameters
        if "options" not in parameters:
            break
    in_order = sorted(found.values(), key=lambda each: each.kind)
    constructors[0].__signature__ = inspect.Signature(in_order, return_annotation=None)


def _complete(lineage: Sequence[Any], names: Iterable[str]) -> None:
    found = list(map(sections, lineage))
    whole = dict(ChainMap(*found))
    arguments, attributes = (ChainMap(*(entries(each.get(title, "")) for each in found)) for title in LISTS)
    meanings = _MEANINGS | dict(arguments)
    whole["Args"] = _listed({name: meanings[name] for name in names if name in meanings})
    whole["Attributes"] = _listed(dict(attributes))
    parts = [f"{title}:\n{textwrap.indent(whole[title], '    ')}" for title in _TITLES if whole.get(title)]
    lineage[0].__doc__ = "\n\n".join([whole.get(TEXT, ""), *parts]).replace("\n", "\n    ").replace("    \n", "\n")


def _listed(meanings: dict[str, str]) -> str:
    lines = (f"{name}: {meaning}" for name, meaning in meanings.items())
    return "\n".join(textwrap.fill(line, 108, subsequent_indent="    ", break_on_hyphens=False) for line in lines)
