"""Arrays that behave as CuPy 14's source says that its own do, where that is not as NumPy's."""

import operator
import types

import numpy as np

# The only ones that this stand-in takes bfloat16 for.
_BFLOAT16_METHODS = {"astype", "copy", "reshape", "view", "swapaxes", "broadcast_to"}
_METHODS = "any argmax astype copy cumprod cumsum dot fill max min reshape sum swapaxes take transpose view"
UFUNCS = (
    "abs add arctan2 cos divide equal exp expm1 floor floor_divide fmax fmod less less_equal log log1p "
    "maximum minimum multiply negative not_equal power remainder rint sin sqrt square subtract tanh"
)
FUNCTIONS = (
    "arange argsort argwhere ascontiguousarray broadcast_to clip concatenate flip full matmul ones "
    "searchsorted split where zeros"
)


class Array:
    __array_priority__ = 100
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, machine, values):
        self.machine, self.values, self.card = machine, values, machine.current
        machine.memory.note(values)

    shape = property(lambda self: self.values.shape)
    dtype = property(lambda self: self.values.dtype)
    ndim = property(lambda self: self.values.ndim)
    size = property(lambda self: self.values.size)
    nbytes = property(lambda self: self.values.nbytes)
    flags = property(lambda self: types.SimpleNamespace(c_contiguous=self.values.flags.c_contiguous))
    data = property(lambda self: types.SimpleNamespace(ptr=self.values.ctypes.data if self.size else 0))
    T = property(lambda self: Array(self.machine, self.values.T))

    def __len__(self):
        return len(self.values)

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def get(self):
        self.machine.require_usable(self)
        self.machine.bytes_read.append(self.nbytes)
        return np.array(self.values, order="C")

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def _wrapped(self, index):
        """A position out of range is no error."""
        parts = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(part, Array) for part in parts):
            return index
        return tuple(
            unwrap(self.machine, part) % size
            if isinstance(part, Array) and size
            else unwrap(self.machine, part)
            for part, size in zip(parts, self.shape, strict=False)
        )

    def __getitem__(self, index):
        return call(self.machine, "reshape", lambda values: values[self._wrapped(index)], self)

    def __setitem__(self, index, values):
        """Of several writes to one position, any may stay. Here it is the first."""
        self.machine.require_usable(self)
        index, values = self._wrapped(index), unwrap(self.machine, values)
        chosen = np.arange(self.size).reshape(self.shape)[index]
        places, first = np.unique(chosen, return_index=True)
        self.values.flat[places] = np.broadcast_to(values, chosen.shape).reshape(-1)[first]


def unwrap(machine, item):
    if isinstance(item, np.ndarray):
        raise TypeError(f"Unsupported type {type(item)}")
    if isinstance(item, list | tuple):
        return type(item)(unwrap(machine, part) for part in item)
    if not isinstance(item, Array):
        return item
    machine.require_usable(item)
    return item.values


def call(machine, name, function, *arguments, **options):
    assert not machine.capturing, f"{name} was called during a capture"
    given = [one for one in arguments if isinstance(one, Array)]
    if name not in _BFLOAT16_METHODS and any(one.dtype.kind == "V" for one in given):
        raise TypeError(f"{name} is not known to work in bfloat16")
    with np.errstate(all="ignore"):
        result = function(
            *unwrap(machine, arguments), **{key: unwrap(machine, one) for key, one in options.items()}
        )
    if isinstance(result, list):
        return [Array(machine, part) for part in result]
    return None if result is None else Array(machine, np.asarray(result))


def _floor_of_quotient(x, y, **options):
    return np.floor(x / y) if np.result_type(x, y).kind == "f" else np.floor_divide(x, y)


_UNLIKE_NUMPY = {
    "floor_divide": _floor_of_quotient,
    "remainder": lambda x, y: x - _floor_of_quotient(x, y) * y if x.dtype.kind == "f" else x % y,
}


def ufunc(machine, name):
    def function(*operands, out=None):
        return call(
            machine,
            name,
            _UNLIKE_NUMPY.get(name, getattr(np, name)),
            *operands,
            **{"out": out} if out is not None else {},
        )

    def at(target, positions, values):
        if name != "add" or (target.dtype.itemsize < 4 and target.dtype != "float16"):
            raise TypeError(
                "cupy.add.at only supports int32, int64, float16, float32, float64, uint32, uint64"
            )
        call(machine, name, np.add.at, target, positions, values)

    function.at = at
    return function


def _method(name):
    def method(self, *arguments, **options):
        if name == "take":
            options["mode"] = "wrap"
        return call(self.machine, name, getattr(np.ndarray, name), self, *arguments, **options)

    return method


def _operator(function, reflected=False):
    def method(self, *other):
        return call(
            self.machine, function.__name__, function, *(*other, self) if reflected else (self, *other)
        )

    return method


for _name in _METHODS.split():
    setattr(Array, _name, _method(_name))
for _name in ("add", "sub", "mul", "truediv", "mod", "matmul", "and", "or", "xor", "lshift", "rshift"):
    setattr(Array, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
    setattr(Array, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(Array, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg"):
    setattr(Array, f"__{_name}__", _operator(getattr(operator, _name)))
