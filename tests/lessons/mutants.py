"""Every function that is one small edit away from a given one."""

import ast
import copy
import inspect
import textwrap

OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.Pow: ast.Mult,
    ast.Mod: ast.Add, ast.FloorDiv: ast.Mult, ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd,
    ast.And: ast.Or, ast.Or: ast.And, ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE,
    ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.In: ast.NotIn, ast.NotIn: ast.In,
}  # fmt: skip
NAMES = {
    "all": "any", "any": "all", "mean": "sum", "sum": "mean", "median": "mean", "ceil": "floor",
    "minimum": "maximum", "amax": "amin", "cummax": "cummin", "cumsum": "cumprod",
}  # fmt: skip
MOST_TURNS = 200


def edits(node):
    """What may stand in a node's place."""
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr):
        yield ast.Pass()
    if isinstance(node, ast.With):
        yield ast.If(ast.Constant(True), node.body, [])
    if type(getattr(node, "op", None)) in OPERATORS:
        yield changed(node, op=OPERATORS[type(node.op)]())
    if isinstance(node, ast.Compare) and type(node.ops[0]) in OPERATORS:
        yield changed(node, ops=[OPERATORS[type(node.ops[0])](), *node.ops[1:]])
    if isinstance(node, ast.UnaryOp):
        yield node.operand
    if isinstance(node, ast.If | ast.IfExp):
        yield from (changed(node, test=ast.Constant(always)) for always in (True, False))
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield from (ast.Constant(node.value + change) for change in (1, -1))
    if isinstance(node, ast.Name) and node.id in NAMES:
        yield changed(node, id=NAMES[node.id])
    if isinstance(node, ast.Attribute) and node.attr in NAMES:
        yield changed(node, attr=NAMES[node.attr])
    if isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute):
            yield node.func.value  # `x.clone()` becomes `x`
        elif len(node.args) == 1 and not isinstance(node.args[0], ast.Starred):
            yield node.args[0]  # `deepcopy(x)` becomes `x`
        if len(node.args) > 1:
            yield changed(node, args=[*node.args[:-2], node.args[-1], node.args[-2]])


def changed(node, **fields):
    new = copy.copy(node)
    vars(new).update(fields)
    return new


class Replace(ast.NodeTransformer):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def visit(self, node):
        if node is self.old:
            return self.new
        copied = changed(node, **{k: list(v) for k, v in ast.iter_fields(node) if type(v) is list})
        return self.generic_visit(copied)


def mutants(function):
    """Pairs of a description, which is the edited line, and a function."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    lines, seen = ast.unparse(tree).splitlines(), {ast.unparse(tree)}
    body = tree.body[0].body[bool(function.__doc__) :]
    for node in (node for statement in body for node in ast.walk(statement)):
        for new in edits(node):
            source = ast.unparse(Replace(node, new).visit(tree))
            # `strict=` only guards against lists of two lengths, which no exercise has.
            if source not in seen and "strict=False" not in source:
                seen.add(source)
                old, line = next(
                    p for p in zip(lines, source.splitlines(), strict=False) if p[0] != p[1]
                )
                yield (
                    (f"no {old.strip()}" if line.strip() == "pass" else line.strip()),
                    define(source, function),
                )


def define(source, original):
    """An endless `while` becomes a `for` that gives up."""
    tree = ast.parse(source)
    for node in [node for node in ast.walk(tree) if isinstance(node, ast.While)]:
        head = f"for _turn in range({MOST_TURNS}):\n if not ({ast.unparse(node.test)}): break"
        (loop,) = ast.parse(f"{head}\nelse: raise TimeoutError").body
        loop.body += node.body
        tree = Replace(node, loop).visit(tree)
    namespace = dict(inspect.unwrap(original).__globals__)
    exec(ast.unparse(tree), namespace)
    return namespace[original.__name__]
