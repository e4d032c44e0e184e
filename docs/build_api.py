"""Write docs/api.md from the docstrings of the public names. Run it with ``make docs``."""

import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe

MODULES = [
    f"bayesfly{suffix}"
    for suffix in ("", ".models", ".data", ".evaluation", ".inference", ".inference.rules")
]
PAGE = Path(__file__).with_name("api.md")
# Users do not construct these.
RECEIVED = ("Comparison", "Explanation", "FitResult", "Health", "Prediction", "Run", "Synapses")
HEADINGS = {"parameters": "Args", "attributes": "Attributes", "raises": "Raises"}


def markdown(docstring: griffe.Docstring | None, prose: bool = True) -> str:
    """Without ``prose``, only the lists of arguments and attributes."""
    blocks = []
    for section in docstring.parse("google", warnings=False) if docstring else ():
        if not prose and section.kind.value not in HEADINGS:
            continue
        if section.kind.value == "text":
            for block in section.value.replace("::\n\n", "").split("\n\n"):
                blocks.append(f"```pycon\n{block}\n```" if block.startswith(">>>") else block)
        elif section.kind.value == "admonition":
            blocks += [f"{section.title}:", textwrap.indent(section.value.description, "    ")]
        else:
            entries = (
                f"- `{getattr(entry, 'name', entry.annotation)}`: {entry.description}"
                for entry in section.value
            )
            listed = "\n".join(entry.replace("\n", " ") for entry in entries)
            blocks += [f"{HEADINGS[section.kind.value]}:", listed]
    return re.sub(r"(?<!`)``(?!`)", "`", "\n\n".join(blocks))


def signature(thing: griffe.Function | griffe.Class) -> str:
    parameters = list(thing.parameters)
    if thing.is_class and not parameters:  # a named tuple, whose fields are its arguments
        fields = (field for field in thing.attributes.values() if field.annotation)
        is_tuple = "NamedTuple" in map(str, thing.bases)
        parameters = [griffe.Parameter(f.name, default=f.value) for f in fields if is_tuple]
    parts: list[str] = []
    for parameter in parameters:
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is griffe.ParameterKind.var_positional:
            parts.append(f"*{parameter.name}")
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            parts.append(f"**{parameter.name}")
        else:
            starred = any(part.startswith("*") for part in parts)
            if parameter.kind is griffe.ParameterKind.keyword_only and not starred:
                parts.append("*")
            default = "" if parameter.default is None else f"={value(parameter.default, thing)}"
            parts.append(parameter.name + default)
    return f"({', '.join(parts)})"


def value(default: str | griffe.Expr, owner: griffe.Object) -> str:
    """A constant's value in place of its name, which a reader could not look up."""
    is_name = isinstance(default, griffe.ExprName | griffe.ExprAttribute)
    if not is_name or not default.canonical_path.startswith("bayesfly."):
        return str(default)
    named = owner.modules_collection[default.canonical_path]
    return str(named.value) if named.is_attribute else "..."


def members(kind: griffe.Class, exported: set[str]) -> Iterator[str]:
    """An entry for each member with a docstring, unless an exported base has that entry."""
    bases = [base for base in kind.mro() if base.path in exported]
    above = {older.path for base in bases for older in base.mro()}
    hidden = [base for base in kind.mro() if base.path not in exported | above]
    for base in hidden:
        if lists := markdown(base.docstring, prose=False):
            yield re.sub(r"^(\w+):$", r"\1, inherited:", lists, flags=re.MULTILINE)
    documented = {
        name: member
        for owner in [*hidden[::-1], kind]
        for name, member in owner.members.items()
        if member.docstring and not name.startswith("_")
    }
    if links := [f"[`{b.name}`](#{b.name.lower()})" for b in bases if b.path not in above]:
        yield f"It also has the members of {' and '.join(links)}."
    for name, member in documented.items():
        title = name + signature(kind[name]) if kind[name].is_function else name
        yield f"**`.{title}`**: {markdown(member.docstring)}"
    if names := [name for name in foreign(kind) if name not in documented]:
        yield f"As in PyTorch or scikit-learn: {', '.join(f'**`.{name}`**' for name in names)}."


def foreign(kind: griffe.Class) -> list[str]:
    """What overrides a member of PyTorch's or scikit-learn's, or is added by them at import."""
    bases = pkgutil.resolve_name(kind.path).__mro__
    theirs = [base for base in bases if base.__module__.startswith(("torch", "sklearn"))]
    return sorted(
        {
            name
            for base in bases
            if base.__module__.startswith("bayesfly")
            for name, member in vars(base).items()
            if not name.startswith("_")
            if type(member).__module__.startswith("sklearn")
            or any(name in vars(other) for other in theirs)
        }
    )


def render() -> str:
    package = griffe.load("bayesfly", search_paths=[PAGE.parents[1]], allow_inspection=False)
    modules = [package.modules_collection[name] for name in MODULES]
    homes = {}  # each exported thing, under the first module that exports it
    for module in modules:
        for alias in (module[str(name)] for name in module.exports):
            if not alias.is_module:
                thing = alias.final_target if alias.is_alias else alias
                homes.setdefault(thing.path, (module, thing))
    parts = [
        "# API reference",
        "Built from the docstrings by `make docs`. Its examples run as tests.",
    ]
    for module in modules:
        parts += [f"## {module.path}", markdown(module.docstring)]
        for thing in (thing for home, thing in homes.values() if home is module):
            parts.append(f"### {thing.name}")
            if thing.name not in RECEIVED:
                parts.append(f"`{thing.name}{signature(thing)}`")
            parts.append(markdown(thing.docstring))
            parts += members(thing, set(homes)) if thing.is_class else ()
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
