"""What each instruction of a function reads: chains such as `self.config["gamma"]`.

Python works on a stack, which a tracer cannot see. But a chain that starts at a variable can be
read off the code, and followed when its first instruction runs.
"""

import dis
import re
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

_EDITING = {"append", "appendleft", "extend", "insert", "update", "setdefault", "pop", "clear"}


class Variable(NamedTuple):
    name: str
    is_global: bool = False


class Link(NamedTuple):
    key: Any  # a constant, or the Variable that holds it
    is_item: bool = False
    given: Any = ...  # the key with which the method `get` is called


class Use(Enum):
    """What becomes of the value at the end of a chain."""

    ANY = auto()  # it stays on the stack, and anything may be done with it
    ITERATED = auto()  # its items go into variables
    VALUES = auto()  # its last link is `values`, which is called and iterated
    PAIRED = auto()  # the same with `items`
    MEASURED = auto()  # by `len`, `type` or `isinstance`
    NONE = auto()  # it is replaced, compared with None, or put into a variable


class Chain(NamedTuple):
    root: Variable | None  # None stands for a value that was computed
    links: tuple[Link, ...] = ()
    use: Use = Use.ANY


class Token(NamedTuple):
    """An instruction, under a name that does not depend on the version of Python."""

    kind: str
    value: Any = None
    offsets: tuple[int, ...] = ()  # at which the tracer hears of it


_KINDS = {
    "skip": "EXTENDED_ARG NOP CACHE RESUME PRECALL PUSH_NULL NOT_TAKEN MAKE_CELL COPY_FREE_VARS "
    "LOAD_FAST_AND_CLEAR DELETE_FAST",
    "variable": "LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_DEREF LOAD_GLOBAL",
    "cell": "LOAD_CLOSURE",
    "assign": "STORE_FAST STORE_DEREF STORE_GLOBAL",
    "delete": "DELETE_DEREF DELETE_GLOBAL",
    "constant": "LOAD_CONST LOAD_SMALL_INT",
    "attribute": "LOAD_ATTR LOAD_METHOD LOAD_SUPER_ATTR IMPORT_FROM",
    "set attribute": "STORE_ATTR DELETE_ATTR",
    "item": "BINARY_SUBSCR",
    "set item": "STORE_SUBSCR DELETE_SUBSCR",
    "call": "CALL CALL_FUNCTION CALL_METHOD",
    "iterate": "GET_ITER",
    "unpack": "UNPACK_SEQUENCE UNPACK_EX",
    "next": "FOR_ITER",
    "import": "IMPORT_NAME",
    "match": "MATCH_CLASS",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_HEARD = ("chain", "unpack an item", "import", "match", "unknown")
_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree}


def _tokens(code: CodeType) -> list[Token]:
    tokens, prefixes = [], list[int]()
    for each in dis.get_instructions(code):
        name, value, offsets = each.opname, each.argval, (*prefixes, each.offset)
        # The allow list: an instruction that names something must be one that is known here.
        kind = _KIND_OF.get(name, "unknown" if each.opcode in _NAMING else "other")
        prefixes = [*prefixes, each.offset] if name == "EXTENDED_ARG" else []
        if each.is_jump_target:
            tokens.append(Token("other"))  # what is on the stack may have come by another way
        if len(actions := re.findall("(LOAD|STORE)_FAST", name)) == 2:  # two in one, since 3.13
            # A variable that is assigned and then read has its value only one instruction later.
            offsets = (each.offset + 2,) if actions == ["STORE", "LOAD"] else offsets
            for action, variable in zip(actions, value, strict=True):
                kind = "variable" if action == "LOAD" else "assign"
                tokens.append(Token(kind, Variable(variable), offsets))
        elif kind in ("variable", "cell", "assign", "delete"):
            tokens.append(Token(kind, Variable(value, name.endswith("GLOBAL")), offsets))
        elif name in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            tokens += [Token("other"), Token(kind, value, offsets)]
        elif name == "BINARY_OP" and each.argrepr == "[]":
            tokens.append(Token("item"))
        elif kind != "skip":
            tokens.append(Token("is None" if name.endswith("_NONE") else kind, value, offsets))
    return [*tokens, *[Token("other")] * 4]


def _joined(tokens: list[Token]) -> list[Token]:
    """One "chain" token in place of a variable and the links that follow it."""
    joined: list[Token] = []
    for token in tokens:
        kind, link, count = token.kind, None, 1
        if kind in ("attribute", "set attribute"):
            link = Link(token.value)
        elif kind in ("item", "set item") and (key := _key_of(joined[-1])) is not ...:
            link, count = Link(key, is_item=True), 2
        use = Use.NONE if kind.startswith("set") or kind in ("cell", "delete") else Use.ANY
        if link and len(joined) >= count and _is_open(joined[-count]):
            root, links, _ = joined[-count].value
            chain = joined[-count]._replace(value=Chain(root, (*links, link), use))
            joined[-count:] = [chain]
        elif link and not link.is_item:
            joined.append(Token("chain", Chain(None, (link,), use), token.offsets))
        elif kind in ("variable", "cell", "delete"):
            joined.append(Token("chain", Chain(token.value, (), use), token.offsets))
        else:
            joined.append(token)
    return joined


def _is_open(token: Token) -> bool:
    return token.kind == "chain" and token.value.use is Use.ANY


def _key_of(token: Token) -> Any:
    """The constant or the variable that a token is, or else an ellipsis."""
    if _is_open(token) and token.value.root and not token.value.links:
        return token.value.root
    return token.value if token.kind == "constant" else ...


def _calls(token: Token, arguments: int) -> bool:
    return token.kind == "call" and token.value == arguments


def _with_its_use(tokens: list[Token], n: int) -> Chain:
    """The chain at position `n`, as the tokens around it use it."""
    chain, (first, second, third) = tokens[n].value, tokens[n + 1 : n + 4]
    callee = _key_of(tokens[n - 1])
    builtin = callee.name if type(callee) is Variable and callee.is_global else ""
    if chain.use is Use.NONE or first.kind in ("assign", "is None"):
        return chain._replace(use=Use.NONE)
    if first.kind in ("iterate", "unpack"):
        return chain._replace(use=Use.ITERATED)
    is_view = chain.links[-1:] in ((Link("items"),), (Link("values"),))
    if is_view and chain.root and _calls(first, 0) and second.kind == "iterate":
        return chain._replace(use=Use.PAIRED if chain.links[-1].key == "items" else Use.VALUES)
    if (builtin in ("len", "type") and _calls(first, 1)) or (
        builtin == "isinstance" and _is_open(first) and first.value.root and _calls(second, 2)
    ):
        return chain._replace(use=Use.MEASURED)
    if not chain.root or (key := _key_of(first)) is ...:
        return chain

    def is_called_with_key(arguments: int) -> bool:
        has_default = _key_of(second) is not ... and _calls(third, arguments + 1)
        return has_default or _calls(second, arguments)

    if chain.links[-1:] == (Link("get"),) and is_called_with_key(1):
        return chain._replace(links=(*chain.links[:-1], Link("get", given=key)))
    if builtin in ("getattr", "hasattr") and is_called_with_key(2):
        tokens[n - 1] = tokens[n - 1]._replace(value=Chain(callee, (), Use.NONE))
        use = Use.ANY if builtin == "getattr" else Use.NONE
        return Chain(chain.root, (*chain.links, Link(key)), use)
    return chain


@lru_cache(maxsize=4096)
def reads_by_offset(code: CodeType) -> dict[int, list[Token]]:
    """The tokens that start at each instruction, and that the guards must hear of."""
    tokens = _joined([Token("other"), *_tokens(code)])
    kinds = [token.kind for token in tokens]
    for n, token in enumerate(tokens):
        if token.kind == "chain":
            tokens[n] = token._replace(value=_with_its_use(tokens, n))
        elif token.kind == "assign":
            tokens[n] = Token("chain", Chain(token.value, (), Use.NONE), token.offsets)
        elif token.kind == "unpack" and kinds[n - 1] not in ("chain", "call"):
            tokens[n] = Token("unpack an item", kinds[n - 1] != "next", token.offsets)
    table: dict[int, list[Token]] = {}
    for token in tokens:
        for offset in token.offsets if token.kind in _HEARD else ():
            table.setdefault(offset, []).append(token)
    return table


@lru_cache(maxsize=4096)
def handles_errors(code: CodeType) -> bool:
    """Whether it has a `try`. The handler that Python makes for a `with` does not count."""
    names = [each.opname for each in dis.get_instructions(code)]
    return code.co_name == "__exit__" or any(
        name == "SETUP_FINALLY" or (name == "PUSH_EXC_INFO" and after != "WITH_EXCEPT_START")
        for name, after in pairwise(names)
    )


@lru_cache(maxsize=4096)
def may_change(code: CodeType) -> tuple[set[str], set[str]]:
    """The names and keys that it assigns to, and the names of containers that it may edit."""
    assigned, edits = set(), not _EDITING.isdisjoint(code.co_names)
    for before, each in pairwise(dis.get_instructions(code)):
        if before.opname == "LOAD_CONST" and each.opname in ("STORE_SUBSCR", "DUP_TOP_TWO", "COPY"):
            assigned.add(before.argval)  # a key; the last two begin `x["key"] += 1`
        is_outer = each.opname == "STORE_DEREF" and each.argval in code.co_freevars
        if is_outer or each.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            assigned.add(each.argval)
        edits |= each.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
    assigned -= {"grad", "data"}  # a tensor's, which are followed in their own way
    return assigned, {*code.co_names, *code.co_freevars} if edits else set()
