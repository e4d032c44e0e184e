"""Write docs/api.md from the docstrings of the public names. Run it with ``make docs``."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = ("", ".models", ".data", ".evaluation", ".inference", ".inference.rules")
PAGE = Path(__file__).with_name("api.md")


def markdown(docstring: str) -> str:
    blocks = []
    for block in docstring.replace("``", "`").replace("::\n\n", "").split("\n\n"):
        heading = re.match(r"(Args|Attributes|Raises):\n", block)
        if heading:
            entries = re.sub(r"\n {8,}", " ", block[heading.end() :])
            listed = re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", entries, flags=re.MULTILINE)
            block = f"{heading[1]}:\n\n{listed}"
        elif block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        blocks.append(block)
    return "\n\n".join(blocks)


def signature(thing: Any) -> str:
    found = inspect.signature(thing.__init__ if _has_own_init(thing) else thing)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"
    ]
    public = [p for p in parameters if not p.name.startswith("_")]
    text = str(found.replace(parameters=public, return_annotation=found.empty))
    return re.sub(r"<function .*?>", "...", text)


def _has_own_init(thing: Any) -> bool:
    return inspect.isclass(thing) and inspect.isfunction(thing.__init__)


def members(kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("bayesfly")]
    if any(base.__name__ == "Rule" for base in ours[1:]):
        return
    for name, member in {k: v for base in ours[::-1] for k, v in vars(base).items()}.items():
        is_property = isinstance(member, property)
        if (is_property or inspect.isfunction(member)) and member.__doc__ and name[0] != "_":
            title = name if is_property else name + signature(member)
            yield f"**`.{title}`**: {markdown(inspect.cleandoc(member.__doc__))}"


def render() -> str:
    parts = [
        "# API reference",
        "Built from the docstrings by `make docs`. Its examples run as tests.",
    ]
    described = set()
    for suffix in MODULES:
        module = importlib.import_module(f"bayesfly{suffix}")
        parts += [f"## {module.__name__}", module.__doc__ or ""]
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.ismodule(thing) or thing in described:
                continue
            described.add(thing)
            parts.append(f"### {name}")
            if name not in ("FitResult", "Prediction", "Synapses"):  # users only receive these
                parts.append(f"`{name}{signature(thing)}`")
            parts.append(markdown(inspect.getdoc(thing) or ""))
            parts += members(thing) if inspect.isclass(thing) else ()
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
