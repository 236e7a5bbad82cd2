"""Calls that read the same in oarlock and in Paddle, as (function of the library and inputs, input shapes).

Inputs lie between 0.2 and 2 in size. `tests/data/paddle-results.safetensors` holds Paddle's results.
"""

import numpy as np

M, V, T, IMAGE = (3, 4), (5,), (2, 3, 4), (2, 4, 7, 6)
CASES = {}


def case(name, function, *shapes):
    assert name not in CASES
    CASES[name] = (function, shapes)


def calling(path, *arguments, prepare=lambda x: x, **options):
    """The function at `path`, given the inputs and then the arguments. Arrays become tensors."""

    def function(p, *inputs):
        def given(item):
            is_array = isinstance(item, np.ndarray)
            return (
                p.to_tensor(item, inputs[0].dtype if item.dtype.kind == "f" else None) if is_array else item
            )

        target = p.nn.functional if path.startswith("F.") else p
        keywords = {name: given(item) for name, item in options.items()}
        return getattr(target, path.removeprefix("F."))(
            prepare(inputs[0]), *inputs[1:], *map(given, arguments), **keywords
        )

    return function


def call(path, shapes, *arguments, **options):
    name = path.removeprefix("F.")
    number = sum(other.rpartition("-")[0] == name for other in CASES)
    case(f"{name}-{number}", calling(path, *arguments, **options), *shapes)


def ints(*values):
    return np.array(values)


def probabilities(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


# Maths

UNARY = "sin cos atan sinh cosh erf expm1 reciprocal square sigmoid floor ceil round trunc sign"
for name in UNARY.split():
    call(name, [M])
for name in ("log1p", "log2", "log10", "rsqrt"):
    call(name, [M], prepare=abs)
for name in ("asin", "acos", "tan"):
    call(name, [M], prepare=lambda x: x / 2.5)
call("logit", [M], prepare=lambda x: abs(x) / 2.5)
call("atan2", [M, M])
call("pow", [M, (4,)], prepare=abs)
call("pow", [M], 1.7, prepare=abs)
call("remainder", [M, (4,)])
call("clip", [M], -1.0, 0.8)
call("clip", [M], max=0.5)
call("scale", [M], 2.0, 1.0, False)
call("lerp", [M, M], 0.3)
call("nan_to_num", [M])
case("powers", lambda p, x: 2**x + x**3 + x % 0.7, V)
case("add_n", lambda p, x, y: p.add_n([x, y, x]), M, M)
case("logic", lambda p, x, y: p.where(((x > 0) & ~(y > 1)) | ((x < -1) ^ (y < 0)), x, y), M, M)

# Reductions

for name in ("min", "amax", "amin", "prod", "var", "std", "logsumexp"):
    call(name, [T])
    call(name, [T], axis=[0, 2], keepdim=True)
call("var", [T], 1, False)
call("median", [T], 2)
call("median", [T], 1, True)
call("cumsum", [T])
call("cumsum", [T], -2)
call("cumprod", [T], 2)
call("norm", [T])
for degree in (1, 3, np.inf, -np.inf):
    call("norm", [T], degree, 1)
call("norm", [T], "fro", [1, 2], True)

# Shapes

case("stack", lambda p, x, y: p.stack([x, y], -2), M, M)
case("unbind", lambda p, x: p.add_n(p.unbind(x, 1)) * p.add_n(p.unstack(x * x, 1)), T)
case("chunk", lambda p, x: p.chunk(x, 2, -1)[1], T)
case("concat", lambda p, x, y: p.concat([x, y, x]), M, (2, 4))
case("meshgrid", lambda p, x, y: p.stack(p.meshgrid(x, y)), V, (3,))
case("expand_as", lambda p, x, y: p.expand_as(x, y) * y, (3, 1), T)
case(
    "shape-sums",
    lambda p, x: x.reshape([p.shape(x)[0] * p.shape(x)[1], -1]) / p.shape(x)[2].astype(x.dtype),
    T,
)
case("first", lambda p, x: x * x[:1] * x[:, -1:], T)
case("unsqueeze_", lambda p, x: (x * 2).unsqueeze_(1).flatten_(2), T)
case("Pad2D", lambda p, x: p.nn.Pad2D([1, 0, 2, 1], "replicate")(x), (2, 1, 2, 3))
case("shape", lambda p, x: x.reshape([p.shape(x)[0], -1]), T)
call("expand", [(3, 1)], [2, -1, 4])
call("tile", [M], [2, 1, 3])
call("repeat_interleave", [M], 2, 0)
call("flip", [T], [0, -1])
call("roll", [T], [1, -3], [0, 2])
call("roll", [M], 5)
call("moveaxis", [T], [0, 1], [2, 0])
call("t", [M])
call("slice", [T], [0, 2], [0, -3], [1, 9])
call("strided_slice", [T], [2], [3], [0], [-2])
call("tril", [T], 1)
call("triu", [M], -1)
call("diag", [V], 1, 0.5)
call("diag", [M], -1)
call("diagonal", [T], 1, 0, 2)

# Indexing

INDICES = {
    "slices": np.s_[1:, ::-2, :-1],
    "backwards": np.s_[-1:0:-1, 2::-1],
    "number": np.s_[-1, None, ..., 2],
    "list": np.s_[:, [2, 0, -1]],
    "pairs": np.s_[:, [[0], [2]], [1, 3]],
    "number and list": np.s_[0, :, [1, 2]],
    "apart": np.s_[[1, 0], 1:, [3, 1]],
}


def assigned(x, index, value):
    x = x * 1
    x[index] = value
    return x


for name, index in INDICES.items():
    case(f"getitem-{name}", lambda p, x, index=index: x[index], T)
    case(f"setitem-{name}", lambda p, x, y, index=index: assigned(x, index, y[index] * 2), T, T)
case("getitem-mask", lambda p, x: x[x > 0], T)
case("getitem-rows", lambda p, x: x[x[:, :, 0] > 0].mean(0), T)
case("setitem-mask", lambda p, x: assigned(x, x > 1, 0.5), T)
case("setitem-broadcast", lambda p, x, y: assigned(x, np.s_[:, 1], y), T, (4,))
case("masked_select", lambda p, x: p.masked_select(x, x < 1), M)
case("masked_fill", lambda p, x, y: p.masked_fill(x, y > 0, -3.0) * y, M, (4,))
case("in_place", lambda p, x, y: (x * 1).add_(y).scale_(2.0).tanh_(), M, M)
call("gather", [T], ints(2, 0, 2), 1)
call("gather", [M], ints([1], [0]))
call("index_select", [T], ints(3, 3, 0), -1)
call("gather_nd", [T], ints([1, 2], [0, 0], [1, 2]))
call("index_sample", [M], ints([0, 0], [3, 1], [2, 1]))
call("take_along_axis", [M], ints([3, 0, 3]), 1)
call("take_along_axis", [M], ints([2, 0], [1, 1]), 0, False)
case("put_along_axis", lambda p, x, y: p.put_along_axis(x, p.to_tensor([[1], [0], [3]]), y, 1), M, (3, 1))
case("put_adding", lambda p, x, y: p.put_along_axis(x, p.to_tensor([[1, 1]] * 3), y, 1, "add"), M, (3, 2))
case("scatter", lambda p, x, y: p.scatter(x, p.to_tensor([2, 0]), y), M, (2, 4))
case("scatter_sum", lambda p, x, y: p.scatter(x, p.to_tensor([2, 0, 2]), y, False), M, M)
case("scatter_nd_add", lambda p, x, y: p.scatter_nd_add(x, p.to_tensor([[1, 2], [1, 2]]), y), T, (2, 4))
case("scatter_nd", lambda p, y: p.scatter_nd(p.to_tensor([[1], [1], [4]]), y, [5, 4]), M)
case("index_add", lambda p, x, y: p.index_add(x, p.to_tensor([3, 3]), 1, y), M, (3, 2))
call("sort", [T], 1, True)
case("topk", lambda p, x: p.topk(x, 2)[0] * p.topk(x.detach(), 2, largest=False)[1].astype(x.dtype), T)

# Products

call("bmm", [T, (2, 4, 2)])
call("mm", [M, (4, 2)])
call("dot", [M, M])
call("outer", [V, (3,)])
call("addmm", [(3, 2), M, (4, 2)], 0.5, 2.0)
call("trace", [T], 1, 1, 2)
for equation, *shapes in [
    ("bij,bkj->bik", T, (2, 5, 4)),
    ("...i,ij", T, (4, 2)),
    ("ii->i", (3, 3)),
    ("ij,jk,kl->li", M, (4, 2), (2, 5)),
    ("ijk->k", T),
    ("i,j", V, (3,)),
    ("bhqd,bhkd->bhqk", (2, 2, 3, 4), (2, 1, 5, 4)),
]:
    case(f"einsum {equation}", lambda p, *x, equation=equation: p.einsum(equation, *x), *shapes)

# Activations

ACTIVATIONS = "relu6 leaky_relu elu celu selu gelu silu swish mish hardswish hardsigmoid hardtanh"
for name in ACTIVATIONS.split():
    call(f"F.{name}", [M], prepare=lambda x: x * 3.3)
for name in ("softmax", "softplus", "softsign", "log_sigmoid", "glu"):
    call(f"F.{name}", [M])
for name in ("softshrink", "hardshrink", "tanhshrink", "thresholded_relu"):
    call(f"F.{name}", [M])
call("F.gelu", [M], True)
call("F.softplus", [M], 2, 3)
call("F.elu", [M], 0.3)
call("F.celu", [M], 0.3)
call("F.prelu", [T, (3,)])

# Layers

for options in [
    {},
    {"stride": 2, "padding": 1},
    {"stride": [1, 2], "padding": [1, 0, 2, 1], "dilation": [2, 1]},
    {"padding": "SAME", "stride": [2, 3]},
    {"padding": [[0, 0], [0, 0], [1, 2], [0, 1]]},
]:
    call("F.conv2d", [(2, 2, 5, 4), (3, 2, 3, 2), (3,)], **options)
call("F.conv2d", [(2, 4, 4, 3), (6, 2, 2, 2)], groups=2)
call("F.conv2d", [(2, 4, 4, 3), (3, 1, 3, 3), (3,)], groups=3, padding=1, data_format="NHWC")
call("F.conv1d", [(2, 4, 7), (2, 2, 3), (2,)], 2, 2, 2, 2)
call("F.conv1d", [(2, 5, 3), (2, 3, 2)], padding=[0, 1], data_format="NLC")
for name in ("F.max_pool2d", "F.avg_pool2d"):
    call(name, [(2, 2, 5, 6)], 2)
    call(name, [(2, 1, 6, 5)], 3, 2, 1)
    call(name, [(2, 1, 6, 5)], [3, 2], 2, ceil_mode=True)
    call(name, [(2, 1, 6, 5)], 3, 2, "SAME")
    call(name, [(2, 4, 4, 2)], 2, data_format="NHWC")
call("F.avg_pool2d", [(2, 1, 6, 5)], 3, 2, 1, exclusive=False)
call("F.avg_pool2d", [(2, 1, 6, 6)], 3, 2, 1, exclusive=False, ceil_mode=True)
call("F.avg_pool2d", [(2, 1, 4, 4)], 2, divisor_override=3)
call("F.max_pool1d", [(2, 2, 7)], 3, 2, 1)
call("F.avg_pool1d", [(2, 2, 7)], 3, 2, 1)
for size in (1, [3, 4], [None, 2]):
    call("F.adaptive_avg_pool2d", [(2, 1, 7, 6)], size)
    call("F.adaptive_max_pool2d", [(2, 1, 7, 6)], size)
call("F.adaptive_avg_pool1d", [(2, 2, 5)], 3)
call("F.adaptive_max_pool1d", [(2, 2, 3)], 5)
for name, options in {"max_pool2d": (3, 2, 1, True), "adaptive_max_pool2d": (3, True)}.items():
    case(
        f"{name} positions",
        lambda p, x, name=name, options=options: sum(
            one.astype(x.dtype) for one in getattr(p.nn.functional, name)(x, *options)
        ),
        (2, 1, 5, 4),
    )


def batch_norm(training, **options):
    def function(p, x, weight, bias):
        mean, variance = (p.to_tensor([start, 1.0, 2.0], x.dtype) for start in (-1.0, 0.5))
        return p.nn.functional.batch_norm(x, mean, variance, weight, bias, training, **options)

    return function


case("batch_norm-training", batch_norm(True), (2, 3, 2, 2), (3,), (3,))
case("batch_norm-rows", batch_norm(True, epsilon=0.1), (4, 3), (3,), (3,))
case("batch_norm-last", batch_norm(True, data_format="NHWC"), (2, 2, 2, 3), (3,), (3,))
case("batch_norm-testing", batch_norm(False), (2, 3, 2, 2), (3,), (3,))
case("layer_norm", lambda p, x, w, b: p.nn.functional.layer_norm(x, [3, 4], w, b, 0.001), T, (12,), (12,))
case("group_norm", lambda p, x, w, b: p.nn.functional.group_norm(x, 2, 0.01, w, b), (2, 4, 2, 2), (4,), (4,))
case("embedding", lambda p, w: p.nn.functional.embedding(p.to_tensor([[1, 2], [0, 1]]), w, padding_idx=-1), M)
call("F.layer_norm", [T], 4)
call("F.normalize", [T])
call("F.cosine_similarity", [T, T], 2)
call("F.pad", [T], [0, 1, 2, 0, 1, 1], value=0.5)
call("F.pad", [(2, 2, 3, 3)], [1, 0, 0, 2], data_format="NHWC")
for mode in ("reflect", "replicate", "circular"):
    call("F.pad", [(2, 1, 3, 4)], [2, 1, 1, 2], mode)
call("F.dropout", [M], 0.25, training=False, mode="downscale_in_infer")
call("F.scaled_dot_product_attention", [(2, 3, 2, 4)] * 3)
call("F.scaled_dot_product_attention", [(2, 3, 2, 4)] * 3, is_causal=True)

# Losses

LABELS, WEIGHTS = ints(2, 0, 3), np.array([0.5, 1.0, 2.0, 3.0])
SOFT = np.array([[0.1, 0.2, 0.3, 0.4], [0.0, 1.0, 0.0, 0.0], [0.5, 0.0, 0.25, 0.25]])
for reduction in ("mean", "sum", "none"):
    call("F.cross_entropy", [M], LABELS, WEIGHTS, reduction=reduction)
    call("F.cross_entropy", [M], LABELS[:, None], WEIGHTS, 3, reduction)
    call("F.cross_entropy", [M], LABELS, label_smoothing=0.2, reduction=reduction)
    call("F.cross_entropy", [M], SOFT, WEIGHTS, soft_label=True, reduction=reduction)
    call("F.nll_loss", [M], LABELS, WEIGHTS, 0, reduction)
    call("F.kl_div", [M], SOFT, reduction)
    call("F.smooth_l1_loss", [M, M], reduction, 1.5)
    call("F.binary_cross_entropy", [M], SOFT, WEIGHTS, reduction, prepare=probabilities)
    call("F.binary_cross_entropy_with_logits", [M], SOFT, WEIGHTS, reduction, WEIGHTS[::-1].copy())
call("F.cross_entropy", [M], ints(2, -100, 3), WEIGHTS)
call("F.cross_entropy", [M], LABELS, WEIGHTS, label_smoothing=0.2)
call("F.cross_entropy", [M], SOFT, soft_label=True, label_smoothing=0.2)
call("F.cross_entropy", [M], LABELS, use_softmax=False, prepare=probabilities)
call("F.cross_entropy", [T], ints([0, 1, 2, 2], [1, 0, 0, 2]), axis=1, reduction="none")
call("F.softmax_with_cross_entropy", [M], LABELS[:, None])
call("F.nll_loss", [M], ints(2, -100, 3))
call("F.nll_loss", [T], ints([0, 1, 2, 2], [1, 0, 0, 2]))
call("F.kl_div", [M], SOFT, "batchmean", True)
call("F.smooth_l1_loss", [M, M], "mean", 1.5, False)
call("F.margin_ranking_loss", [V, V], np.array([1.0, -1, 1, 1, -1]), 0.2)
call("F.cosine_embedding_loss", [M, M], ints(1, -1, -1), -0.5)
call("F.triplet_margin_loss", [M, M, M], 2.0, swap=True)
call("F.sigmoid_focal_loss", [M], SOFT, gamma=1.5)
call("F.log_loss", [(3, 1)], np.array([[1.0], [0], [1]]), prepare=lambda x: abs(x) / 2.5)
call("F.label_smooth", [M], epsilon=0.2)


def free_sizes(name, shape):
    """A size stays fixed if it is 1 and so may broadcast, or if it counts results, heads or groups."""
    counted = {"unbind": [1], "embedding": [0], "group_norm": [1], "scaled_dot_product_attention": [3]}
    fixed = counted.get(name.partition("-")[0], [])
    return [size if size == 1 or axis in fixed else None for axis, size in enumerate(shape)]
