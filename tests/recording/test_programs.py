"""Generated programs give the same captured as plain, and ordinary ones keep their replay."""

# A program reads best on one line.
# ruff: noqa: E501

from collections import Counter

import pytest

from tests.recording.programs import compare, outcome


def test_a_share_of_the_generated_programs():
    outcomes = Counter(map(outcome, range(120)))
    assert outcomes.keys() <= {"replayed", "eager", "invalid"}, "\n\n".join(outcomes)
    assert outcomes["replayed"] >= 35


def run(setup, body, edit, given="torch.randn(3)", between="pass"):
    """Four calls, the edit, and four more. Returns how many were replayed."""
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    call = f"{between}; x = {given}; shown = f(x), x, seen"
    return compare(
        f"seen = []\n{setup}\n@wrap\ndef f(x):\n{lines}", [*[call] * 4, edit, *[call] * 4]
    )


NODES = """
class Node:
    def __init__(self, content):
        self.__dict__["_content"] = {k: Node(v) if type(v) is dict else v for k, v in content.items()}
    def __getattr__(self, key):
        try:
            return self._child(key)
        except Exception as error:
            raise AttributeError(key) from error
    def _child(self, key):
        value = self.__dict__["_content"].get(key)
        return value if isinstance(value, Node) else copy.copy(value)
    def __setattr__(self, key, value):
        self.__dict__["_content"][key] = value
c = Node({"loss": {"gamma": 0.9}})
"""
ARRAYS = "{'a': np.random.rand(3), 'b': np.random.rand(3)}"

# What each needs, its lines, an edit, and then perhaps its argument and what precedes each call.
ORDINARY = {
    "config": ("c = Data(Data(2.0))", "return x * c.v.v", "c.v.v = 3.0"),
    "dict with attributes": ("c = AttrDict(v=2)", "return x * c.v", "c.v = 3"),
    "argparse": ("import argparse; c = argparse.Namespace(v=2)", "return x * c.v", "c.v = 3"),
    "config of nodes": (NODES, "return x * c.loss.gamma", "c.loss.gamma = 0.5"),
    "unread count": ("c = Plain(2); c.n = 0", "return x * c.get()", "c.v = 3", "fixed", "c.n += 1"),
    "unread key": ("c = {'v': 2, 'n': 0}", "return x * c['v']", "c['v'] = 3", "fixed", "c['n'] += 1"),
    "unread key, by get": (
        "c = {'v': 2, 'n': 0}", "return x * c.get('w', 1)", "c['w'] = 3", "fixed", "c['n'] += 1"
    ),
    "unread history": ("c = Plain(2); c.all = []", "return x * c.v", "c.v = 3", "fixed", "c.all.append(1)"),
    "logger that is off": ("log = logging.getLogger('off')", "log.debug('%s', x)\nreturn -x", "pass"),
    "isinstance": ("c = Plain(2)", "return x * isinstance(c, (Plain, dict))", "c = 1"),
    "getattr": ("c = Plain(2)", "return x * (getattr(c, 'w', None) or 1)", "c.w = 3"),
    "computed name": ("c = Plain(2); t = ''", "return x * getattr(c, f'{t}v')", "c.v = 3"),
    "f-string keys": ("n = 2", "return {f'q{i}': x * i for i in range(n)}", "n = 3"),
    "sum of values": (
        "c = {'a': 1, 'b': 2}", "losses = {k: x * v for k, v in c.items()}\nreturn sum(losses.values())", "c['c'] = 3"
    ),
    "zip, enumerate, sorted": (
        "c = [1, 2]", "return [x * i * a for i, (a, _) in enumerate(zip(sorted(c), c))]", "c.append(0)"
    ),
    "arrays in a dict": ("", "return {k: torch.as_tensor(v) * 2 for k, v in x.items()}", "pass", ARRAYS),
    "arrays by key": ("", "return torch.as_tensor(x['a']) + torch.tensor(x['b'])", "pass", ARRAYS),
    "arrays unpacked": ("", "a, b = x\nreturn torch.as_tensor(a) + torch.as_tensor(b)", "pass", f"tuple({ARRAYS}.values())"),
    "arrays in a loop": ("", "a, b = (torch.as_tensor(v).float() for v in x)\nreturn a + b", "pass", f"[*{ARRAYS}.values()]"),
    "arrays by map": ("", "a, b = map(torch.as_tensor, x)\nreturn a + b", "pass", f"[*{ARRAYS}.values()]"),
    "arrays as a TensorDict": ("", "return TensorDict(x, [3])['a'] * 2", "pass", ARRAYS),
    "array as indices": ("", "return rows[x] * len(x) * x.shape[0]", "pass", "np.random.permutation(3)[:2]"),
    "numpy on numbers": ("n = 2", "return x * np.log(2 * np.pi) * np.prod([n, 2])", "n = 3"),
    "assert": ("", "assert x.shape == (3,), x.shape\nreturn -x", "pass"),
    "enum": ("M = enum.Enum('M', 'A B'); m = M.A", "return x * (m is M.A) * m.value", "m = M.B"),
    "import inside": ("", "import math\nfrom torch import exp\nreturn exp(x) * math.pi", "pass"),
    "defaultdict inside": ("", "d = collections.defaultdict(list)\nd['a'].append(x)\nreturn torch.stack(d['a'])", "pass"),
    "loop over weights": (
        "a, b = nn.Linear(3, 1), nn.Linear(3, 1)",
        "for p, q in zip(a.parameters(), b.parameters()):\n    q.data.copy_(0.1 * p.data + 0.9 * q.data)\nreturn b(x).detach()",
        "a.bias.data.add_(1)",
    ),
    "recurrent state": (
        "cell, c = nn.LSTMCell(3, 2).requires_grad_(False), Plain((torch.zeros(2), torch.zeros(2)))",
        "c.v = cell(x, c.v)\nreturn c.v", "c.v = torch.ones(2), torch.ones(2)",
    ),
    "gradient by hand": ("", "w.grad = -x[:2]\noptimizer.step(), optimizer.zero_grad()\nreturn w.data * 1", "pass"),
    "rows of one tensor": ("rows = iter(torch.randn(9, 3))", "return -x", "pass", "next(rows)"),
    "memory by storage": ("s = fixed.untyped_storage()", "return x[:2] * fixed.new_empty(0).set_(s)", "fixed += 1"),
}  # fmt: skip


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_pattern_is_replayed_and_followed(name):
    assert run(*ORDINARY[name]) >= 4


ONCE_WRONG = {
    "count on the function": ("", "f.calls = getattr(f, 'calls', 0) + 1\nreturn f.calls", "pass"),
    "entry copied": ("d = TensorDict(a=fixed, b=state)", "x['b'] = x['a']", "d['a'] = -fixed", "d"),
    "one placeholder twice": ("pair = fixed, fixed", "return x[0], x[1]", "pair = fixed, state", "pair"),
    "Counter": ("c = collections.Counter()", "x['sum'] = x['sum'] + fixed", "pass", "c"),
    "static method": ("K = a_class(lambda: 2)", "return x * K.v()", "K.v = staticmethod(lambda: 3)"),
    "class method": ("K = a_class(0); K.v = classmethod(lambda k: 2)", "return x * K.v()", "K.v = classmethod(lambda k: 3)"),
    "other bases": ("K = type('K', (a_class(2),), {})", "return x * K.v", "K.__bases__ = (a_class(3),)"),
    "module by a computed name": ("m = having(types.ModuleType('m'), 2)", "return x * getattr(m, KEY + '')", "m.v = 3"),
    "attrgetter": ("c = Plain(2)", "return x * GET(c)", "c.v = 3"),
    "match": ("c = Data(2)", "return x * matched(c)", "c.v = 3"),
    "__getattribute__": ("c = Data(2)", "return x * c.__getattribute__(KEY)", "c.v = 3"),
    "values of an object": ("c = Plain(0); c.values = lambda: [2]", "return [x * v for v in c.values()]", "c.values = lambda: [3]"),
    "adds zero to an array": ("a, n = np.zeros(3, 'f'), 0; seen = [a]", "torch.from_numpy(a).add_(x)", "n = 1", "torch.ones(3) * n"),
    "dlpack": ("n = 2.0", "return fixed * float(np.from_dlpack(x)[0])", "n = 3.0", "torch.ones(1) * n"),
    "tolist by map": ("n = 2.0", "return fixed * next(map(torch.Tensor.tolist, [x]))[0]", "n = 3.0", "torch.ones(1) * n"),
    "array unpacked by a loop": ("", "return torch.tensor([a for a, b in x])", "pass", "[np.random.rand(2)]"),
    "deque unpacked by a loop": ("c = [collections.deque([2])]", "return x * nested(c)", "c[0][0] = 3"),
    "attribute of an argument": ("t = having(torch.ones(1), 2)", "return x * x.v", "t.v = 3", "t"),
    "argument that becomes its state": ("d = dict(box)", "x['n'] = 3\nreturn fixed * box.get('n', 2)", "d = box", "d"),
    "argument that becomes its tensor": ("t = state.clone()", "return x is state", "t = state", "t"),
    "error caught after a write": (
        "m = torch.eye(2)",
        "state.add_(1)\ntry:\n    return torch.linalg.cholesky(x)\nexcept torch.linalg.LinAlgError:\n    return state * 1",
        "m = -m", "m",
    ),
    "patched loss": ("", "return F.mse_loss(x, -x)", "patch.setattr(F, 'mse_loss', F.l1_loss)"),
    "default dtype by name": ("", "return torch.ones(1)", "patch.setattr(torch, 'ones', torch.zeros)"),
    "environment": ("import os", "return x * len(os.environ.get('GAIN', ''))", "patch.setenv('GAIN', 'xx')"),
    "warning": ("import warnings", "warnings.warn('w')", "patch.setattr(warnings, 'warn', seen.append)"),
    "class made inside": ("n = 2", "class K: v = n\nreturn x * K.v", "n = 3"),
    "string of code": ("n = 2", "return x * eval('n')", "n = 3"),
    "globals": ("n = 2", "return x * globals()['n']", "n = 3"),
    "frame": ("import sys; n = 2", "return x * sys._getframe().f_globals['n']", "n = 3"),
    "function's globals": ("n = 2", "return x * having.__globals__['n']", "n = 3"),
    "order of a dict": ("c = {'a': 1, 'b': 2}", "return [x * v for v in c.values()]", "c['a'] = c.pop('a')"),
    "dead weak reference": ("c = Plain(2); r = weakref.ref(c)", "return x * (r() is None)", "c = None; __import__('gc').collect()"),
    "annotation": ("c = Data(2)", "return x * len(Data.__annotations__)", "Data.__annotations__['w'] = int"),
    "class's name": ("c = Plain(2)", "return type(c).__name__", "Plain.__name__ = 'Other'"),
    "registered subclass": ("c = Plain(2)", "return isinstance(c, Mapping)", "Mapping.register(Plain)"),
    "key that is an object": ("k = Plain(2); c = {k: 1}", "return [x * each.v for each in c]", "k.v = 3"),
    "sorted by a key": ("c = [Plain(1), Plain(2)]", "return c.index(max(c, key=GET))", "c[0].v = 3"),
    "percent format": ("c = {'v': 1}", "return '%(v)s' % c", "c['v'] = 3"),
    "formatted array": ("", "return f'{x}'", "pass", "np.random.rand(2)"),
    "array's truth": ("n = 0", "return fixed if x else -fixed", "n = 1", "np.array([n])"),
    "array compared, then passed": ("n = 0", "return fixed * bool(x > 0) + torch.as_tensor(x)", "n = 1", "np.array([n])"),
    "array read through another variable": ("n = 0", "y = x\nreturn fixed * float(y[0]) + torch.as_tensor(x)", "n = 1", "np.array([n])"),
    "array read, then in scope of a call": ("n = 0", "a = float(x.sum())\nreturn (lambda b: fixed * a)(x)", "n = 1", "np.array([n])"),
    "array read, then returned": ("n = 0", "return fixed * float(x.sum()), x", "n = 1", "np.array([n])"),
    "array read from a list": ("n = 0", "return fixed * float(sum(x)[0]), x", "n = 1", "[np.array([n])]"),
    "array as a size": ("n = 1", "return torch.ones(x)", "n = 2", "np.array(n)"),
    "view of an argument's base": ("n = 0", "return torch.as_tensor(x.base) * 1", "pass", "np.random.rand(4)[:2]"),
    "gradient of an argument": ("t = torch.ones(2); t.grad = fixed", "return x.grad * 1", "t.grad = state", "t"),
    "gradient set on an argument": ("", "x.grad = x * 2", "pass", "torch.ones(2)", "seen.append(globals().get('x', w).grad)"),
    "lock's state": ("lock = threading.Lock()", "return x * lock.locked()", "lock.acquire()"),
    "generator's state": ("g = torch.Generator()", "return x * g.initial_seed()", "g.manual_seed(1)"),
    "random state put back": ("", "with torch.random.fork_rng([]):\n    return torch.rand(1)", "pass"),
    "context variable": ("c = variable([2])", "return x * c.get()[0]", "c.get()[0] = 3"),
    "array of objects": ("c = objects(bytearray([2]))", "return x * c[0][0]", "c[0][0] = 3"),
    "property in C": ("c = InC(2)", "return x * c.v", "c._v = 3"),
    "slot's descriptor": ("c = Slots(2)", "return x * Slots.v.__get__(c)", "c.v = 3"),
    "__getattr__ in C": ("c = AttrDict(v=2)", "return x * c.v", "c.v = 3"),
    "member of an enum": ("c = Forwarding(having(enum.Enum('M', 'A').A, 2))", "return x * [c][0].v.v", "c.v.v = 3"),
    "array on its own state": ("", "state.add_(1)\nreturn torch.as_tensor(x) * 1", "pass", "state.numpy()"),
    "array read in a closure": ("", "return fixed * sum(float((x * 2)[0]) for _ in 'ab')", "pass", "np.random.rand(1)"),
    "class's dict": ("K = a_class([2])", "return x * K.__dict__[KEY][0]", "K.v[0] = 3"),
    "class's base": ("K = type('K', (a_class([2]),), {})", "return x * K.__base__.v[0]", "K.v[0] = 3"),
    "metaclass": ("K = having(type('M', (type,), {}), [2])('K', (), {})", "return x * GET(K)[0]", "K.v[0] = 3"),
}  # fmt: skip


@pytest.mark.parametrize("name", ONCE_WRONG)
def test_what_a_guard_could_miss(name):
    assert run(*ONCE_WRONG[name]) >= 0  # `compare` raises if they part; eager is a right answer
