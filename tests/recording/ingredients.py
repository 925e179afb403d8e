"""The pieces of Python from which `programs` builds functions, and edits between their calls.

In a piece, `@` stands for the holder or the inner expression, and `$` for a new value.
"""

# A program reads best on one line.
# ruff: noqa: E501

PRELUDE = """
import array, collections, contextlib, contextvars, copy, dataclasses, enum, functools, heapq
import itertools, json, logging, math, operator, queue, threading, types, typing, weakref
from concurrent.futures import ThreadPoolExecutor
import numpy as np, torch, torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import utils as objective_utils

KEY, GET, FIRST, alive = "v", operator.attrgetter("v"), operator.itemgetter(0), []
class Plain:
    def __init__(self, v): self.v = v
    def get(self): return self.v
    def set(self, v): self.v = v
class Slots:
    __slots__ = ("v",)
    def __init__(self, v): self.v = v
class Child(Plain):
    def get(self): return super().get()
class Property:
    def __init__(self, v): self._v = v
    v = property(lambda self: self._v, lambda self, v: setattr(self, "_v", v))
class InC:
    def __init__(self, v): self._v = v
    v = property(operator.attrgetter("_v"))
class Cached:
    def __init__(self, v): self.source = v
    @functools.cached_property
    def v(self): return self.source
class Field:
    def __init__(self): self.values = weakref.WeakKeyDictionary()
    def __get__(self, owner, kind): return self.values[owner]
    def __set__(self, owner, v): self.values[owner] = v
class Described(Plain): v = Field()
class Forwarding:
    def __init__(self, v): self.inner = Plain(v)
    def __getattr__(self, name): return getattr(self.__dict__["inner"], name)
class Intercepting(Plain):
    def __getattribute__(self, name): return object.__getattribute__(self, name)
class AttrDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__
class OwnDict(dict):
    def __init__(self, **items): super().__init__(**items); self.__dict__ = self
class Missing(dict):
    def __missing__(self, key): return self.default
class Listing(list): pass
class Tagged(float): pass
class Mapping(collections.abc.Mapping):
    def __init__(self, v): self.content = {"v": v}
    def __getitem__(self, key): return self.content[key]
    def __iter__(self): return iter(self.content)
    def __len__(self): return len(self.content)
class Context(Plain):
    def __enter__(self): return self.v
    def __exit__(self, *error): pass
@dataclasses.dataclass
class Data:
    v: object
Named = collections.namedtuple("Named", "v")
def having(owner, v, name="v"): setattr(owner, name, v); return owner
def kept(v): alive.append(v); return v
def a_class(v, meta=type): return meta("Kind", (), {"v": staticmethod(v) if callable(v) else v})
def closing(v): return lambda: v
def defaulting(v): return lambda v=v: v
def variable(v): each = contextvars.ContextVar("v"); each.set(v); return each
def objects(v): each = np.empty(1, object); each[0] = v; return each
def queued(v): each = queue.SimpleQueue(); each.put(v); return each
def peek(each): v = each.get_nowait(); each.put(v); return v
def matched(each):
    match each:
        case Data(v) | Plain(v=v) | {"v": v} | [v]: return v
def entered(each):
    with each as v: return v
def unpacked(each): (v,) = each; return v
def looped(each):
    for (v,) in [each]: return v
def nested(rows):
    for (v,) in rows: return v
def yielding(get): yield get()
def delegating(get): return (yield from yielding(get))
def trying(get):
    try: raise KeyError(get())
    except KeyError as error: return error.args[0]
def finishing(get):
    try: pass
    finally: return get()
@contextlib.contextmanager
def managing(get): yield get()
def threaded(get):
    with ThreadPoolExecutor(1) as pool: return pool.submit(get).result()
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, get): ctx.get = get; return x.clone()
    @staticmethod
    def backward(ctx, gradient): return gradient * ctx.get(), None
def in_backward(get):
    w = torch.ones(2, requires_grad=True)
    return torch.autograd.grad(Scale.apply(w, get).sum(), w)[0]
def in_hook(get):
    w = torch.ones(2, requires_grad=True)
    (y := w * 1).register_hook(lambda gradient: gradient * get())
    y.sum().backward()
    return w.grad
"""

_ATTRIBUTE = [
    *("@.v", "@.v", "getattr(@, 'v')", "getattr(@, KEY, None)", "getattr(@, KEY + '')", "GET(@)"),
    *("(@ if KEY else None).v", "[@][0].v", "next(map(getattr, [@], ['v']))"),
]
_IN_DICT = [
    *("vars(@)['v']", "@.__dict__[KEY]", "object.__getattribute__(@, 'v')", "copy.copy(@).v"),
    *("@.__getattribute__(KEY)", "dict(**vars(@))['v']"),
]
_SET = ["@.v = $", "setattr(@, KEY, $)"]
_SET_IN_DICT = [*_SET, "vars(@)['v'] = $", "vars(@).update(v=$)", "@.__dict__ = {'v': $}"]
_KEY = [
    *("@['v']", "@[KEY]", "@[f'{KEY}']", "@.get('v')", "[*@.values()][0]", "{**@}['v']"),
    *("[v for k, v in @.items()][0]", "dict(@)['v']", "(lambda v: v)(**@)", "matched(@)"),
    *("@[next(iter(@))]", "operator.getitem(@, 'v')"),
]
_SET_KEY = ["@['v'] = $", "@.update(v=$)", "@.clear(); @[KEY] = $"]
_INDEX = [
    *("@[0]", "@[-1]", "FIRST(@)", "next(iter(@))", "[v for v in @][0]", "[*@][0]", "unpacked(@)"),
    *("(lambda v: v)(*@)", "next(zip(@))[0]", "next(itertools.chain(@))", "looped(@)"),
    "next(v for v in @)",
]
_SET_INDEX = ["@[0] = $", "@.pop(); @.append($)"]

# How each is made, how it is read, and how it is written.
HOLDERS = [
    ("Plain($)", [*_ATTRIBUTE, *_IN_DICT, "@.get()", "matched(@)"], [*_SET_IN_DICT, "@.set($)"]),
    ("Child($)", ["@.get()", "Plain.get(@)", "operator.methodcaller('get')(@)"], _SET_IN_DICT),
    ("Slots($)", [*_ATTRIBUTE, "Slots.v.__get__(@)", "copy.copy(@).v"], _SET),
    ("Data($)", [*_ATTRIBUTE, *_IN_DICT, "matched(@)", "dataclasses.replace(@).v"], _SET_IN_DICT),
    ("types.SimpleNamespace(v=$)", _ATTRIBUTE + _IN_DICT, _SET),
    ("Property($)", [*_ATTRIBUTE, "Property.v.fget(@)"], [*_SET, "@._v = $"]),
    ("InC($)", _ATTRIBUTE, ["@._v = $"]),
    ("Cached($)", _ATTRIBUTE, [*_SET, "@.source = $; vars(@).pop('v', None)"]),
    ("Described($)", _ATTRIBUTE, _SET),
    ("Forwarding($)", _ATTRIBUTE, [*_SET, "@.inner.v = $"]),
    ("Intercepting($)", _ATTRIBUTE, _SET),
    ("Context($)", ["entered(@)"], _SET),
    ("AttrDict(v=$)", _ATTRIBUTE + _KEY, _SET + _SET_KEY),
    ("OwnDict(v=$)", _ATTRIBUTE + _KEY, _SET + _SET_KEY),
    ("having(Missing(), $, 'default')", ["@['v']"], ["@.default = $", "@['v'] = $"]),
    ("a_class($)", [*_ATTRIBUTE, "@().v", "vars(@)['v']", "@.__dict__[KEY]"], _SET),
    ("a_class($)()", [*_ATTRIBUTE, "type(@).v"], [*_SET, "type(@).v = $", "@.__class__ = a_class($)"]),
    ("type('Sub', (a_class($),), {})", _ATTRIBUTE, [*_SET, "@.__base__.v = $"]),
    ("type('Sub', (a_class($),), {})()", _ATTRIBUTE, ["type(@).__bases__ = (a_class($),)"]),
    ("having(type('Meta', (type,), {}), $)('Kind', (), {})", _ATTRIBUTE, [*_SET, "type(@).v = $"]),
    ("having(types.ModuleType('config'), $)", [*_ATTRIBUTE, "vars(@)['v']"], _SET),
    ("having(lambda: 0, $)", _ATTRIBUTE, _SET),
    ("having(functools.partial(abs), $)", _ATTRIBUTE, _SET),
    ("having(nn.Module(), $)", _ATTRIBUTE, _SET),
    ("having(threading.local(), $)", _ATTRIBUTE, _SET),
    ("having(torch.zeros(1), $)", _ATTRIBUTE, _SET),
    ("having(Tagged(1), $)", _ATTRIBUTE, _SET),
    ("having(Listing(), $)", _ATTRIBUTE, _SET),
    ("having(enum.Enum('Mode', 'A').A, $)", _ATTRIBUTE, _SET),
    ("having(ValueError(), $)", _ATTRIBUTE, _SET),
    ("weakref.proxy(kept(Plain($)))", _ATTRIBUTE, _SET),
    ("weakref.ref(kept(Plain($)))", ["@().v"], ["@().v = $"]),
    ("Plain($).get", ["@()", "@.__self__.v"], ["@.__self__.v = $"]),
    ("{'v': $}", _KEY, _SET_KEY),
    ("{'v': $}", _KEY, _SET_KEY),
    ("{'v': $}.get", ["@('v')"], ["@.__self__['v'] = $"]),
    ("collections.OrderedDict(v=$)", _KEY, _SET_KEY),
    ("collections.defaultdict(float, v=$)", _KEY, _SET_KEY),
    ("collections.UserDict(v=$)", _KEY, _SET_KEY),
    ("collections.ChainMap({}, {'v': $})", _KEY, ["@['v'] = $", "@.maps[1]['v'] = $"]),
    ("Mapping($)", _KEY, ["@.content['v'] = $"]),
    ("types.MappingProxyType(kept({'v': $}))", _KEY, []),
    ("[$]", [*_INDEX, "@[:1][0]", "matched(@)"], _SET_INDEX),
    ("Listing([$])", _INDEX, _SET_INDEX),
    ("collections.deque([$])", _INDEX, _SET_INDEX),
    ("[collections.deque([$])]", ["nested(@)", "[v for (v,) in @][0]"], ["@[0][0] = $"]),
    ("collections.UserList([$])", _INDEX, _SET_INDEX),
    ("objects($)", _INDEX, ["@[0] = $"]),
    ("($,)", _INDEX, []),
    ("Named($)", _ATTRIBUTE + _INDEX, []),
    ("slice($)", ["@.stop"], []),
    ("closing($)", ["@()", "@.__closure__[0].cell_contents"], ["@.__closure__[0].cell_contents = $"]),
    ("types.CellType($)", ["@.cell_contents"], ["@.cell_contents = $"]),
    ("defaulting($)", ["@()", "@.__defaults__[0]"], ["@.__defaults__ = ($,)"]),
    ("functools.partial(lambda v: v, v=$)", ["@()"], ["@.keywords['v'] = $"]),
    ("functools.partial(getattr, Plain($), 'v')", ["@()"], ["@.args[0].v = $"]),
    ("functools.cache(Plain($).get)", ["@()"], ["@.__wrapped__.__self__.v = $; @.cache_clear()"]),
    ("variable($)", ["@.get()"], ["@.set($)"]),
    ("queued($)", ["peek(@)"], ["@.get_nowait(); @.put($)"]),
    ("itertools.repeat($)", ["next(@)"], []),
]  # fmt: skip

# What lies at the end: how it is made from a number, used, and changed in place.
LEAVES = [
    ("$", ["@", "@", "math.sqrt(@)", "float(f'{@}')", "max(@, 3)", "(2 if @ > 4 else 3)"], []),
    ("$", ["@", "torch.tensor(@)", "json.loads(json.dumps(@))", "np.float32(@).item()"], []),
    ("torch.full((2,), $)", ["@", "@", "@[0].item()", "@.tolist()[0]", "float(@.numpy()[0])"],
     ["@.fill_($)", "@.data = torch.full((2,), $)", "@.numpy()[0] = $", "@.add_(1)"]),
    ("np.full(2, $)", ["torch.as_tensor(@)", "float(@[0])", "float(@.sum())", "torch.tensor(@[::-1].copy())"],
     ["@[0] = $", "@.fill($)", "torch.from_numpy(@).add_(1)"]),
    ("array.array('d', [$])", ["@[0]", "sum(@)"], ["@[0] = $"]),
    ("bytearray([int($)])", ["@[0]", "memoryview(@)[0]"], ["@[0] = int($)"]),
    ("{$}", ["max(@)", "len(@)", "(4.0 in @)"], ["@.add($)"]),
    ("[$]", ["sum(@)", "len(@)", "bool(@)", "torch.tensor(@).sum()", "heapq.nlargest(1, @)[0]"],
     ["@.append($)", "heapq.heappush(@, $)"]),
    ("Plain($)", ["float('{0.v}'.format(@))", "hasattr(@, 'w')", "len(vars(@))", "len(dir(@))"],
     ["@.v = $", "@.w = $"]),
    ("Data($)", ["(@ == Data(2.0))", "len(repr(@))", "dataclasses.astuple(@)[0]"], ["@.v = $ * 9"]),
    ("types.SimpleNamespace(v=$)", ["len(str(@))", "isinstance(@, dict)"], ["@.v = $ * 9"]),
    ("itertools.count($)", ["next(@)"], ["next(@)"]),
]  # fmt: skip

# Where the reading takes place.
PLACES = [
    *["@"] * 8,
    *("(lambda: @)()", "[@ for _ in 'a'][0]", "sum(@ for _ in 'ab')", "{0: @}[0]"),
    *("next(yielding(lambda: @))", "next(delegating(lambda: @))", "trying(lambda: @)"),
    *("finishing(lambda: @)", "entered(managing(lambda: @))", "threaded(lambda: @)"),
    *("in_backward(lambda: @)", "in_hook(lambda: @)", "next(map(lambda _: @, 'a'))"),
    *("functools.reduce(lambda a, b: @, 'ab')", "torch.no_grad()(lambda: @)()"),
    "torch.vmap(lambda a: a * @)(torch.ones(1))[0]",
]

# How the function comes by `root`: its definition, a call, the root outside it, and an assignment.
ROOTS = [
    ("root = $\n@wrap\ndef f(given):\nBODY", "f(@)", "root", "root = $"),
    ("root = $\n@wrap\ndef f(given, root):\nBODY", "f(@, root)", "root", "root = $"),
    ("@wrap\ndef f(given, *, root=$):\nBODY\nplain = getattr(f, 'function', f)", "f(@)",
     "plain.__kwdefaults__['root']", "plain.__kwdefaults__['root'] = $"),
    ("def make(root):\n  def f(given):\nBODY\n  return f\nf = wrap(plain := make($))", "f(@)",
     "plain.__closure__[0].cell_contents", "plain.__closure__[0].cell_contents = $"),
    ("class Agent:\n  @wrap\n  def f(self, given):\n    root = self.root\nBODY\n"
     "agent = Agent(); agent.root = $", "agent.f(@)", "agent.root", "agent.root = $"),
    ("class Net(nn.Module):\n  def forward(self, given):\n    root = self.box[0]\nBODY\n"
     "agent = Net(); agent.box = [$]; f = wrap(agent)", "f(@)", "agent.box[0]", "agent.box[0] = $"),
]  # fmt: skip

# What is passed: how it is made from a tensor, how the function gets a tensor back, and writes.
ARGUMENTS = [
    ("$", ["@"], ["@.add_(1)", "@[0] = 0", "@.tag = 1"]),
    ("$", ["@"], ["@.mul_(2)"]),
    ("{'v': $}", _KEY, ["@['w'] = y.detach()", "@['v'] = @['v'] + 1", "del @['v']"]),
    ("[$]", _INDEX, ["@.append(y.detach())", "@[0].zero_()"]),
    ("Named($)", ["@.v", "@[0]"], ["@.v.add_(1)"]),
    ("Data($)", _ATTRIBUTE, ["@.v = y.detach()", "@.w = 1"]),
    ("AttrDict(v=$)", ["@.v"], ["@.w = y.detach()"]),
    ("TensorDict(v=$)", ["@['v']", "@.clone().get(KEY)"], ["@['w', 'u'] = y.detach()", "@.zero_()"]),
    ("$.numpy()", ["torch.as_tensor(@)", "torch.tensor(@)", "torch.from_numpy(@)", "torch.tensor(@ * 2)",
                   "torch.as_tensor(@[:1])", "torch.as_tensor(@) * float(@[0])", "torch.Tensor(@)",
                   "torch.as_tensor(@, dtype=torch.float64)", "torch.tensor([a for a, b in [@]])",
                   "torch.tensor(np.array(@))", "torch.ones(2) * @", "torch.tensor(@.T)"],
     ["@[0] = 0", "torch.from_numpy(@).add_(1)", "@.clip(-9, 9, out=@)"]),
    ("{'v': $.numpy()}", ["{k: torch.as_tensor(v) for k, v in @.items()}['v']", "TensorDict(@)['v']",
                          "torch.tensor([a for k, (a, b) in @.items()])", "torch.tensor(sum(@.values()))"],
     ["@['w'] = @['v']"]),
    ("[$.numpy()]", ["torch.tensor([a for a, b in @])", "torch.tensor(np.stack(@))[0]"], []),
]  # fmt: skip
# Where the tensor comes from. `state` is also the function's own.
SOURCES = [*["torch.randn(2)"] * 5, "state", "rows[step % 3]", "rows[:2, 0]", "fixed", "box['v']"]

_PATCH = "patch.setattr"
# Further work for the function: what it needs, its lines, and the edits that bear on it.
EXTRAS = [
    ("", "", []),
    ("", "state.mul_(0.5); y = y + state + x", ["state = torch.randn(2)", "state.add_(1)"]),
    ("", "rows[1].add_(1); y = y + x", ["rows = rows.clone()"]),
    ("", "y = y + box['v']; box['v'] = y.detach()", ["box['v'] = state", "box = {'v': fixed}"]),
    ("", "box['v'], box['w'] = box['w'], box['v']; y = y + box['v']", ["box['w'] = box['v']"]),
    ("", "y = y + (x is state) + (given is box)", []),
    ("", "y = y + torch.randn(2) * (2 if x[0] > 0 else 3)", ["torch.manual_seed(1)"]),
    ("", "y = y + np.random.rand()", []),
    ("", "w.grad = x.float().expand(2).clone(); optimizer.step()", ["w.grad = None", "w.grad = state"]),
    ("", "(w * y).sum().backward(); y = w.grad * 1",
     ["w.grad = None", "w.grad = torch.ones(2)", "w.register_hook(lambda g: g * 2)", "optimizer.step()"]),
    ("", "optimizer.zero_grad(); (w * y).sum().backward(); optimizer.step()",
     ["optimizer.param_groups[0]['lr'] = $ / 99", "optimizer.state.clear()", "w.data = torch.ones(2)"]),
    ("net = nn.Sequential(nn.Linear(1, 2), nn.Dropout(), nn.Tanh())", "y = y + net(fixed[:1]).detach()",
     ["net.eval()", "net[2] = nn.ReLU()", "net[1].p = 0.1", "net[0].bias = None", "net.double().float()",
      "net.register_forward_hook(lambda *a: a[2] * 2)", "net[2].forward = torch.sin",
      f"{_PATCH}(nn.Tanh, 'forward', lambda self, x: x * $)", f"{_PATCH}(F, 'linear', lambda *a: fixed * $)",
      f"{_PATCH}(torch, 'tanh', torch.cos)", "net.append(nn.Sigmoid())"]),
    ("", "y = y + F.mse_loss(fixed, state) + fixed.exp()",
     [f"{_PATCH}(F, 'mse_loss', F.l1_loss)", f"{_PATCH}(torch.Tensor, 'exp', torch.Tensor.sin, False)"]),
    ("", "y = y + objective_utils.distance_loss(fixed, state, 'l2')",
     [f"{_PATCH}(F, 'mse_loss', F.l1_loss)", f"{_PATCH}(objective_utils, 'distance_loss', lambda *a: $)"]),
    ("", "y = y + torch.distributions.Normal(fixed, 1.0).entropy()",
     [f"{_PATCH}(torch.distributions.Normal, 'entropy', lambda self: self.loc * $)"]),
    ("module = TensorDictModule(torch.neg, ['a'], ['b'])", "y = y + module(TensorDict(a=fixed, c=state))['b']",
     ["module.in_keys = ['c']", "module.in_keys[0] = 'c'", "module.module = torch.exp"]),
    ("def helper(): return 1", "y = y + helper()",
     ["helper.__code__ = (lambda: $).__code__", "helper = lambda: $"]),
    ("", "y = y + abs(-2)", ["abs = lambda n: $"]),
    ("log = logging.Logger('log', logging.INFO); log.addFilter(seen.append)", "log.debug('here')",
     ["log.setLevel(logging.DEBUG); log._cache.clear()"]),
    ("", "with torch.no_grad(), contextlib.suppress(IndexError): y = y + fixed[(x[0] > 0).long()[None] * 5]", []),
]  # fmt: skip
